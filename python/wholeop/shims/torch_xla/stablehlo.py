"""Stands for ``torch_xla.stablehlo``. Its modules and folders are those of ``wholeop.export``."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

import wholeop
from wholeop._export import folder
from wholeop._io import drafts

from . import _missing, _redirection

_Path = str | os.PathLike[str]


@dataclass
class StableHLOExportOptions:
    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: Mapping[str, Any] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = field(default_factory=set)
    export_node_metadata: bool = False


class StableHLOGraphModule:
    """An exported program as StableHLO, which is called as the model was."""

    def __init__(self, path: Path, has_text: bool = True) -> None:
        """It owns the folder around ``path``."""
        self._path, self._has_text = path, has_text
        self._step: Callable[..., Any] | None = None
        weakref.finalize(self, shutil.rmtree, path.parent, ignore_errors=True)

    @classmethod
    def load(cls, directory_path: _Path) -> "StableHLOGraphModule":
        step = wholeop.load(directory_path)
        loaded = cls(_scratch())
        shutil.copytree(directory_path, loaded._path)
        loaded._step = step
        return loaded

    def save(self, directory_path: _Path, options: StableHLOExportOptions | None = None) -> None:
        if options is not None and not (options.save_weights and options.export_weights):
            warnings.warn("the weights are saved: wholeop's exports hold them", stacklevel=2)
        folder.require_replaceable(Path(directory_path))
        with drafts.new_folder(Path(directory_path)) as draft:
            shutil.copytree(self._path, draft, dirs_exist_ok=True)

    def get_stablehlo_text(self, method_name: str | None = None) -> str | None:
        _require_forward(method_name)
        return (self._path / "step.mlir").read_text("utf-8") if self._has_text else None

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        _require_forward(method_name)
        return (self._path / "step.mlirbc").read_bytes()

    def evaluate(self, method_name: str, args: Sequence[Any]) -> Any:
        """The results are on the device."""
        _require_forward(method_name)
        self._step = self._step or wholeop.load(self._path)
        return _pytree.tree_map_only(Tensor, _on_device, self._step(*args))

    def __call__(self, *args: Any) -> Any:
        return self.evaluate("forward", args)


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """What the program writes to its buffers or its inputs is dropped."""
    options = options or StableHLOExportOptions()
    args = _arguments(exported_model, options)
    model = exported_model.module()

    def forward(*given: Any) -> Any:
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        copies = _pytree.tree_map_only(Tensor, Tensor.clone, given)
        with torch.no_grad(), _OnDevice():
            return torch.func.functional_call(model, buffers, copies)

    made = StableHLOGraphModule(_scratch(), options.include_human_readable_text)
    wholeop.export(forward, args, made._path, model=model)
    return made


def save_as_stablehlo(
    exported_model: ExportedProgram,
    stablehlo_dir: _Path,
    options: StableHLOExportOptions | None = None,
) -> None:
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir, options)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: _Path,
    options: StableHLOExportOptions | None = None,
) -> None:
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)


def _arguments(program: ExportedProgram, options: StableHLOExportOptions) -> tuple[Any, ...]:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected what torch.export.export gives, not {type(program).__name__}")
    if options.custom_ops_allowed_in_graph:
        raise NotImplementedError(
            "wholeop's exports hold no custom calls. Mark the op with StableHLOCompositeBuilder."
        )
    given = options.override_tracing_arguments, options.override_tracing_kwargs
    args, kwargs = (program.example_inputs or given) if given[0] is None else given
    if args is None:
        raise ValueError("the program has no example inputs. Set override_tracing_arguments.")
    if kwargs:
        raise ValueError(f"export the program with positional arguments, not {list(kwargs)}")
    if program.range_constraints:
        warnings.warn("dynamic sizes are fixed at those of the example inputs", stacklevel=3)
    return tuple(args)


class _OnDevice(TorchFunctionMode):
    """A program's graph names the device that it was traced on, and holds its constants there."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if isinstance(func, torch._ops.OpOverload):
            args, kwargs = _pytree.tree_map(_on_device, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _on_device(value: Any) -> Any:
    device = _redirection.device_at(0)
    if isinstance(value, Tensor) and value.device != device:
        return value.to(device)
    return device if isinstance(value, torch.device) else value


def _scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix="wholeop-")) / "export"


def _require_forward(method_name: str | None) -> None:
    if method_name not in (None, "forward"):
        raise KeyError(f"the only method is 'forward', not {method_name!r}")


_missing.explain(__name__)
