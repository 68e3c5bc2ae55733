"""The second tier: ops that become composites with one of PyTorch's own decompositions as body."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table

from wholeop import _native

# Eager computes these from smaller ops, in a kernel that serves any device. That is their body.
_GENERIC = """
    _euclidean_dist _trilinear binary_cross_entropy_with_logits block_diag celu deg2rad diag_embed
    diagonal_backward diagonal_scatter dist isinf mvlgamma rad2deg rot90
    rrelu_with_noise_backward soft_margin_loss
    soft_margin_loss_backward
"""

# These have a generic kernel too, but it ends in a CPU kernel for their `out=` variant.
_THROUGH_OUT = """
    complex eye.m frexp.Tensor huber_loss_backward index_fill.int_Scalar index_fill.int_Tensor
    linspace logspace logsumexp nan_to_num polar smooth_l1_loss_backward
"""

# No model reaches the CPU's attention from this device.
_LEFT_OUT = "_scaled_dot_product_flash_attention_for_cpu"

_library = torch.library.Library("wholeop_bodies", "DEF")


def overload(name: str) -> Any:
    packet, _, variant = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def _has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def _with_cpu_kernel_and_decomposition() -> Iterator[str]:
    for op in decomposition_table:
        if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
            continue
        name = op.name().removeprefix("aten::")
        if (
            torch._C._dispatch_has_kernel(op.name())
            and not (op._schema.is_mutable or op.is_view)
            and _has_kernel(name, "CPU")
            and not _has_kernel(name, "CompositeImplicitAutograd")
            and torch.Tag.nondeterministic_seeded not in op.tags
            and {str(result.type) for result in op._schema.returns} == {"Tensor"}
        ):
            yield name


def _composite_name(aten: str) -> str:
    """As a PyTorch user knows the op."""
    return re.sub(r"^_*(special_|linalg_|native_)?|_(forward|kernel)(?=_backward$|$)", "", aten)


def complete_catalogue() -> dict[str, "_native._Entry"]:
    """Adds an entry for each such op that has none in C++. Called once, before installing."""
    written = _native.catalogue()
    covered = {aten for entry in written.values() for aten in entry["aten"]}
    wanted = {*_with_cpu_kernel_and_decomposition(), *_GENERIC.split(), *_THROUGH_OUT.split()}
    taken = set(written)
    for aten in sorted(wanted - covered - set(_LEFT_OUT.split())):
        if _has_kernel(aten, "PrivateUse1"):
            continue
        packet, _, variant = aten.partition(".")
        name = _composite_name(packet)
        if name in taken:
            name = f"{name}_{variant.lower() or 'default'}"
        taken.add(name)
        _native.add_recorded_entry(name, [aten])
    # Some ops came with a later release of PyTorch.
    return {
        name: entry
        for name, entry in _native.catalogue().items()
        if all(hasattr(torch.ops.aten, aten.partition(".")[0]) for aten in entry["aten"])
    }


def _addmm_activation(*tensors: torch.Tensor, use_gelu: bool = False, **factors: Any) -> object:
    """PyTorch's decomposition would pass NaN through an alpha of 0."""
    total = torch.addmm(*tensors, **factors)
    return torch.nn.functional.gelu(total) if use_gelu else total.relu()


_CORRECTED: dict[object, Any] = {torch.ops.aten._addmm_activation.default: _addmm_activation}


@functools.cache
def define_body(aten: str) -> str:
    """Makes the decomposition an op, which the extension can call, and gives that op's name."""
    if aten.removeprefix("aten::") in _GENERIC.split():
        return ""
    op = overload(aten)
    name = re.sub(r"\W+", "_", aten)
    schema = str(op._schema)

    def body(*arguments: object, **keywords: object) -> object:
        # The user's modes, such as a default device, are not part of the op.
        with torch._C.DisableTorchFunction():
            return _CORRECTED.get(op, decomposition_table[op])(*arguments, **keywords)

    _library.define(name + schema[schema.index("(") :])
    _library.impl(name, body, "CompositeExplicitAutograd")
    return f"{_library.ns}::{name}"
