"""Errors that name an alternative, for the modules and calls that the stand-in lacks."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

_SHARDED = "Call xs.mark_sharding on each parameter, and use a torch.optim optimizer."
_LOOP = "Write a Python loop, which is recorded whole."
_EXPORT = "Use wholeop.export for a whole step, or xm.get_stablehlo for some tensors."
_PROFILE = "Use torch.profiler, or xp.start_trace and xp.stop_trace."
_KERNEL = (
    "F.scaled_dot_product_attention has a kernel already. For your own, use @wholeop.composite "
    "and @wholeop.kernel."
)
# By the name after "torch_xla.". An entry holds for all that is beneath it.
_ALTERNATIVES = {
    "": "docs/reference/torch-xla.md lists what there is. For the rest, use PyTorch on the device.",
    "_XLAC": "Use wholeop.stablehlo to see a program, wholeop.metrics for counts, or wholeop.sync.",
    "core.xla_builder": _KERNEL,
    "core.xla_op_registry": _KERNEL,
    "core.functions": "Use xm.all_reduce and xm.all_gather, which autograd passes through.",
    "core.dynamo_bridge": 'Use torch.compile(backend="openxla").',
    "debug": "Use torch_xla.debug.metrics, `wholeop run --dump` or `wholeop report`.",
    "debug.profiler": _PROFILE,
    "distributed": _SHARDED,
    "distributed.data_parallel": "Use torch_xla.launch and MpDeviceLoader.",
    "experimental.assume_pure": "Call the function as it is.",
    "experimental.custom_kernel": _KERNEL,
    "experimental.splash_attention": _KERNEL,
    "experimental.stablehlo_custom_call": _KERNEL,
    "experimental.distributed_checkpoint": "Use torch.distributed.checkpoint as it is.",
    "experimental.fori_loop": _LOOP,
    "experimental.gradient_accumulation": _LOOP,
    "experimental.scan": _LOOP,
    "experimental.scan_layers": _LOOP,
    "experimental.gru": "Use torch.nn.GRU.",
    "experimental.pjrt": "Use torch_xla.runtime.",
    "experimental.pjrt_backend": 'Use init_process_group("xla", init_method="xla://").',
    "experimental.plugins": "Set PJRT_DEVICE to the path of the plugin.",
    "experimental.spmd_fully_sharded_data_parallel": _SHARDED,
    "experimental.xla_marker": "Use StableHLOCompositeBuilder, or @wholeop.composite.",
    "stablehlo": _EXPORT,
    "tf_saved_model_integration": _EXPORT,
    "utils.dlpack": "Copy the tensor with .cpu() first.",
    "utils.serialization": "Use xm.save and torch.load.",
}


def _lacks(name: str) -> str:
    key = name.partition(".")[2]
    while key not in _ALTERNATIVES:
        key = key.rpartition(".")[0]
    return f"wholeop's stand-in for torch_xla has no {name}. {_ALTERNATIVES[key]}"


def explain(module_name: str) -> None:
    """Gives a module errors that name an alternative, and its submodules as attributes."""

    def attribute(key: str) -> ModuleType:
        name = f"{module_name}.{key}"
        if not key.isidentifier() or importlib.util.find_spec(name) is None:
            raise AttributeError(_lacks(name))
        return importlib.import_module(name)

    variables = vars(sys.modules[module_name])
    variables["__getattr__"] = attribute
    # `from module import x` drops an AttributeError's text, but in a package it goes on to import.
    variables.setdefault("__path__", [])


class _Missing:
    """The last finder. It raises only for an import, so that ``find_spec`` still gives None."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("torch_xla.") and _is_import(sys._getframe(2)):
            raise ModuleNotFoundError(_lacks(name))
        return None


def _is_import(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_find_and_load_unlocked"


def install() -> None:
    sys.meta_path.append(_Missing())
