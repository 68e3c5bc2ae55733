"""Where each op of an exported step came from: its phase, module and source line."""

import sys
from collections import defaultdict
from pathlib import Path, PurePath
from types import FrameType
from typing import NamedTuple

import torch

_OURS = str(Path(__file__).parents[1])
_SKIPPED = (f"{_OURS}/", f"{Path(torch.__file__).parent}/", "<frozen")
_MOVES = ("read_view", "convert")
_RECORDING = str(Path(__file__).with_name("calls.py"))


class _Site(NamedTuple):
    phase: str
    module: str
    file: str
    line: int
    node: int
    """The number of the autograd node that runs now in a backward pass, or else was made last."""
    is_raised: bool = False


class Sites:
    def __init__(self, model: torch.nn.Module | None) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()} if model else {}
        self._sites: list[_Site] = []
        self.in_optimizer = False
        self.refuses_optimizers = False

    def __len__(self) -> int:
        return len(self._sites)

    def locate(self) -> int:
        """Called for each op that is recorded."""
        running = torch._C._current_autograd_node()
        if running is not None and not torch.is_grad_enabled():
            is_raised = running.name().startswith("Raised[")
            site = _Site("backward", *self._place(), running._sequence_nr(), is_raised)
        else:
            phase = "optimizer" if self.in_optimizer else "recompute" if running else "forward"
            site = _Site(phase, *self._place(), torch._C._autograd._get_sequence_nr() - 1)
        self._sites.append(site)
        return len(self._sites) - 1

    def forward_ops(self, calls: list[tuple[str, int, int | None]]) -> list[str]:
        located = ((name, self._sites[number]) for name, number, _ in calls if number >= 0)
        return [name for name, site in located if site.phase == "forward" and name not in _MOVES]

    def labels(
        self, calls: list[tuple[str, int, int | None]], input_names: list[str]
    ) -> list[tuple[str, str, int]]:
        """A label, a file and a line for each call."""
        forwards: defaultdict[int, list[int]] = defaultdict(list)
        for index, (name, number, _) in enumerate(calls):
            site = self._sites[number]
            if number >= 0 and site.phase != "backward" and name not in _MOVES:
                forwards[site.node].append(index)
        # Also those that nothing reads, and that the program lacks.
        places = {site.node: site for site in reversed(self._sites) if site.phase != "backward"}

        labels = []
        for index, (name, number, first_input) in enumerate(calls):
            site = self._sites[number] if number >= 0 else _Site("forward", "", "", 0, -1)
            label, place = f"{name}#{index}", site
            if site.phase == "backward":
                # An idiom's node is made after its composite, and any other before.
                node = site.node - site.is_raised
                place = places.get(node, site)
                twins = [i for i in forwards[node] if f"{calls[i][0]}_backward" == name]
                if paired := twins or ([] if site.is_raised else forwards[node]):
                    label += f" of {calls[paired[0]][0]}#{paired[0]}"
                    place = self._sites[calls[paired[0]][1]]
            module = place.module
            if site.phase == "optimizer" and first_input is not None:
                module = input_names[first_input]
            labels.append((_valid(f"{site.phase}/{module}/{label}"), place.file, place.line))
        return labels

    def _place(self) -> tuple[str, str, int]:
        """The innermost module, and the innermost line outside torch if there is one."""
        module, outside, in_torch = None, None, None
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename != _RECORDING and (module is None or not outside):
            file = frame.f_code.co_filename
            if not file.startswith(_SKIPPED):
                outside = outside or frame
            elif not file.startswith(_OURS):
                in_torch = in_torch or frame
                if module is None and frame.f_code.co_name == "_call_impl":
                    module = self._paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        found = outside or in_torch
        return module or "", _file_of(found) if found else "", found.f_lineno if found else 0


def _file_of(frame: FrameType) -> str:
    """From its package down, so that an export is the same wherever it is made."""
    package = frame.f_globals.get("__package__")
    depth = package.count(".") + 2 if package else 1
    return _valid("/".join(PurePath(frame.f_code.co_filename).parts[-depth:]))


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
