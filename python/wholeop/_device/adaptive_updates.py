"""Records RMSprop, Adafactor and Muon as one op for each parameter, and clipping as one for all.

Whatever a composite would not do as PyTorch does takes PyTorch's path, with its errors.
"""

import functools
import importlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wholeop import _native, _patches
from wholeop._device.own_calls import are_plain, record


def _are_alike(params: Sequence[Tensor], *others: Sequence[Tensor]) -> bool:
    """Whether each list that is not empty has a tensor of each parameter's type."""
    return (
        not torch.compiler.is_compiling()
        and _native.are_alike(params, *others)
        and 0 not in map(Tensor.numel, params)
    )


def _are_numbers(*values: Any) -> bool:
    return set(map(type, values)) <= {int, float}


class _Scalars:
    """Hyperparameters as operands, in the type that a parameter is updated in."""

    def __init__(self, **values: Any) -> None:
        self._values = values
        self._made: dict[torch.dtype, list[tuple[str, Tensor]]] = {}

    def of(self, param: Tensor) -> list[tuple[str, Tensor]]:
        dtype = torch.promote_types(param.dtype, torch.float32)
        if dtype not in self._made:
            self._made[dtype] = [(name, _scalar(x, dtype)) for name, x in self._values.items()]
        return self._made[dtype]


def _scalar(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.reshape(()).to(dtype)
    return torch.tensor(value, dtype=dtype, device="cpu")


def _update(
    entry: str,
    param: Tensor,
    grad: Tensor,
    state: dict[str, Tensor | None],
    scalars: list[tuple[str, Tensor]],
    attributes: dict[str, Any],
) -> None:
    operands = [("param", param), ("grad", grad), *state.items(), *scalars]
    record(entry, operands, attributes, [param, *state.values()])
    torch.autograd.graph.increment_version([param, *[x for x in state.values() if x is not None]])


@_patches.around("torch.optim.rmsprop:rmsprop")
def _rmsprop(rmsprop: _patches.Original, *lists: Any, **given: Any) -> None:
    if len(lists) != 6 or given.get("differentiable") or not _are_alike(*lists[:5]):
        rmsprop(*lists, **given)
        return
    params, grads, squares, averages, buffers, steps = lists
    torch._foreach_add_(steps, 1)
    names = ("lr", "alpha", "eps", "weight_decay", "momentum")
    scalars = _Scalars(**{name: given[name] for name in names}, one_minus_alpha=1 - given["alpha"])
    attributes = {"maximize": bool(given.get("maximize"))}
    for i, param in enumerate(params):
        state = {
            "square_avg": squares[i],
            "grad_avg": averages[i] if given["centered"] else None,
            "momentum_buffer": buffers[i] if given["momentum"] > 0 else None,
        }
        _update("rmsprop", param, grads[i], state, scalars.of(param), attributes)


def _fits_adafactor(param: Tensor, *state: Tensor | None) -> bool:
    *stack, rows, columns = param.shape if param.dim() > 1 else (0, 0)
    shapes = [(*stack, rows, 1), (*stack, 1, columns), None] if rows else [None, None, param.shape]
    expected = [shape if shape is None else (shape, param.dtype) for shape in shapes]
    return [x if x is None else (x.shape, x.dtype) for x in state] == expected and are_plain(state)


@_patches.around("torch.optim._adafactor:adafactor")
def _adafactor(adafactor: _patches.Original, *lists: Any, **given: Any) -> None:
    names = ("beta2_decay", "eps2", "d")
    if (
        len(lists) != 6
        or not _are_alike(*lists[:2])
        or False in list(map(_fits_adafactor, lists[0], *lists[2:5]))
        or not _are_numbers(given["eps1"] or 0, *[given[name] for name in names])
        or [name for name in ("grad_scale", "found_inf") if given.get(name) is not None]
    ):
        adafactor(*lists, **given)
        return
    params, steps = lists[0], lists[5]
    torch._foreach_add_(steps, 1)
    scalars = _Scalars(lr=given["lr"], weight_decay=given["weight_decay"])
    attributes = {name: float(given[name]) for name in names}
    for param, grad, rows, columns, variance, step in zip(*lists, strict=True):
        # Without foreach, the first parameter's type decides for all.
        rounding = torch.finfo((param if given.get("foreach") else params[0]).dtype).eps
        eps = rounding if given["eps1"] is None else float(given["eps1"])
        own = scalars.of(param)
        _update(
            "adafactor",
            param,
            grad,
            {"row_var": rows, "col_var": columns, "variance": variance},
            [*own, ("step", _scalar(step, own[0][1].dtype))],
            attributes | {"eps1": eps, "maximize": bool(given["maximize"])},
        )


def _fits_muon(params: Sequence[Tensor], given: dict[str, Any]) -> bool:
    factors = given["ns_coefficients"]
    # There PyTorch divides the momentum itself by its norm.
    overwrites = not given["nesterov"] and torch.bfloat16 in [x.dtype for x in params]
    return (
        {x.dim() for x in params} == {2}
        and not (overwrites or given.get("foreach"))
        and len(factors) == 3
        and _are_numbers(*factors, given["eps"], given["momentum"])
        and given["ns_steps"] in range(100)
    )


@_patches.around("torch.optim._muon:muon")
def _muon(muon: _patches.Original, *lists: Any, **given: Any) -> None:
    if len(lists) != 3 or not _are_alike(*lists) or not _fits_muon(lists[0], given):
        muon(*lists, **given)
        return
    names = ("lr", "weight_decay", "momentum")
    scalars = _Scalars(
        **{name: given[name] for name in names}, one_minus_momentum=1 - given["momentum"]
    )
    attributes = {
        "nesterov": bool(given["nesterov"]),
        "ns_coefficients": list(map(float, given["ns_coefficients"])),
        "ns_steps": int(given["ns_steps"]),
        "eps": float(given["eps"]),
    }
    adjust = importlib.import_module("torch.optim._muon")._adjust_lr
    scale_for = functools.partial(adjust, 1.0, given["adjust_lr_fn"])
    for param, grad, buffer in zip(*lists, strict=True):
        own = attributes | {"lr_scale": scale_for(param.shape)}
        _update("muon", param, grad, {"momentum_buffer": buffer}, scalars.of(param), own)


# `clip_grad_norm_` is often imported by name, so the two halves that it calls are patched. The
# second records the whole op, after which nothing needs what the first has recorded.
_last_norm = threading.local()


def _identities(grads: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Any write changes these, even one through ``.data``."""
    return list(zip(map(id, grads), torch.ops.wholeop.value_ids(grads), strict=True))


@_patches.around("torch.nn.utils.clip_grad:_get_total_norm", "torch.nn.utils:get_total_norm")
def _total_norm(
    total_norm: _patches.Original,
    tensors: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    is_whole = isinstance(tensors, list) and not error_if_nonfinite and _are_alike(tensors)
    if (
        not is_whole
        or len({x.dtype for x in tensors}) > 1
        or True in map(torch.is_inference, tensors)
    ):
        return total_norm(tensors, norm_type, error_if_nonfinite, foreach)
    total = tensors[0].new_empty(())
    attributes = {"norm_type": float(norm_type)}
    record("clip_grad_norm", [("grads", grad) for grad in tensors], attributes, [total])
    _last_norm.made = (weakref.ref(total), _identities([total, *tensors]), attributes)
    return total


@_patches.around(
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_", "torch.nn.utils:clip_grads_with_norm_"
)
def _clip(
    clip: _patches.Original,
    parameters: Any,
    max_norm: Any,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    made = vars(_last_norm).pop("made", None)
    if made and isinstance(parameters, list) and made[0]() is total_norm:
        grads = [p.grad for p in parameters if p.grad is not None]
        if made[1] == _identities([total_norm, *grads]):
            limit = _Scalars(max_norm=float(max_norm)).of(total_norm)
            operands = [*[("grads", grad) for grad in grads], *limit]
            record("clip_grad_norm", operands, made[2], [total_norm, *grads])
            torch.autograd.graph.increment_version(grads)
            return
    clip(parameters, max_norm, total_norm, foreach)
