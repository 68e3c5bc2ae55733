"""Takes from the op cases the uses of each composite that `wholeop ops` and `vectors` have."""

import contextlib
import json
import os
import sys
import warnings
from collections import defaultdict
from pathlib import Path

os.environ.update(WHOLEOP_INTERPRET="0", WHOLEOP_CACHE="0", XLA_COMPOSITE_KERNELS="0")
sys.path.append(str(Path(__file__).parent.parent))

import numpy as np
import safetensors.torch
import torch
from op_cases import CASES, record_case, record_update

import wholeop
from wholeop import engine
from wholeop._bringup import examples
from wholeop._bringup.subjects import Subject
from wholeop._export.adapting import Adapter
from wholeop._io import stablehlo_files
from wholeop.engine import bare, xla

# Beside the smallest, a composite gets this many uses with other attributes, of up to this size.
MORE_USES, MOST_BYTES = 3, 4096
texts, runs, modules, found = [], [], {}, defaultdict(list)


def run_and_note(self, program, arguments, results, run=xla.Engine.run):
    text = modules.setdefault(program.module, texts[-1])
    runs.append((text, [bare._tensor(np.array(x, order="C")) for x in arguments]))
    run(self, program, arguments, results)


def stirred(x):
    """A first step's state is all zeros, which would hide what an optimizer does with it."""
    return x + (0.1 + 0.1 * torch.rand(x.shape)).to(x.dtype) if x.dim() and not x.any() else x


def note_uses():
    while runs:
        text, inputs = runs.pop(0)
        subject = Subject(stablehlo_files.read(text.encode(), "a case"), Adapter())
        sites = [site for site in subject.composites() if site.name.startswith("composite.")]
        values = subject.tap(sites, inputs, None) if sites else {}
        types = subject._module.parsed.main_ops()[3]
        for site in sites:
            sides = [
                [[types[x][0], types[x][1].decode()] for x in side]
                for side in (site.operands, site.results)
            ]
            operands = [values[x] for x in site.operands]
            if "param" in subject.names_in(site).values():
                operands = [*map(stirred, operands)]
            use = [*sides, site.attributes], operands
            found[site.name.removeprefix("composite.")].append(use)


def case_of(operands):
    if any(x.numel() == 0 for x in operands[:2]):
        return "empty"
    if any(x.dtype == torch.bfloat16 for x in operands):
        return "bfloat16"
    if any(x.isnan().any() or x.isinf().any() for x in operands):
        return "not finite"
    return "scalar" if operands and all(x.dim() == 0 for x in operands) else "plain"


def chosen(uses):
    """The smallest of each case, and then plain ones that differ in more than their shapes."""
    size = lambda use: sum(x.nbytes for x in use[1])  # noqa: E731
    is_trivial = lambda use: bool(use[1]) and max(x.numel() for x in use[1]) < 12  # noqa: E731
    kept, plain = {}, 0
    for use in sorted(
        uses, key=lambda use: (case_of(use[1]) != "plain", is_trivial(use), size(use))
    ):
        case = case_of(use[1])
        key = repr([use[0][2], [dtype for _, dtype in use[0][0]]]) if case == "plain" else case
        if key not in kept and (not kept or size(use) <= MOST_BYTES):
            plain += case == "plain"
            if case != "plain" or plain <= 1 + MORE_USES:
                kept[key] = case, *use
    return kept.values()


warnings.simplefilter("ignore")
engine.observers.append(texts.append)
xla.Engine.run = run_and_note
for name in CASES:
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        # Not every op takes bfloat16.
        with contextlib.suppress(*[RuntimeError] * (dtype != torch.float32)):
            held = record_case(name, dtype)
            wholeop.sync()
        held = None
        note_uses()
record_update(lambda *_: None)
note_uses()

old = {}
with contextlib.suppress(FileNotFoundError):
    stored = safetensors.torch.load(examples.OPERANDS.read_bytes())
    old = {line: stored[str(i)] for i, line in enumerate(examples.USES.read_text().splitlines())}
lines, data = [], {}
for name in sorted(found):
    for case, use, operands in chosen(found[name]):
        line = json.dumps([name, case, *use], default=lambda dtype: {"type": dtype.decode()})
        parts = [x.contiguous().view(-1).view(torch.uint8) for x in operands if x.numel()]
        # Values differ in their last bits from one CPU to the next, so those of a known use stay.
        data[str(len(lines))] = old.get(
            line, torch.cat([torch.empty(0, dtype=torch.uint8), *parts])
        ).clone()
        lines.append(line)
examples.USES.write_text("".join(f"{line}\n" for line in lines))
examples.OPERANDS.write_bytes(safetensors.torch.save(data))
