"""Keeps a step that is being exported from changing anything of the user's."""

import contextlib
import copy
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wholeop import _native, _patches
from wholeop._export import host_numbers

# Not their subclasses, some of which refuse to be filled again.
_CONTAINERS = (list, dict, set, OrderedDict, defaultdict)


@contextlib.contextmanager
def module_restored(module: nn.Module) -> Iterator[None]:
    """Its attributes, and what its own lists, dicts, sets and CPU tensors hold."""
    held = [(x, copy.copy(x)) for x in vars(module).values() if type(x) in _CONTAINERS]
    tensors = [x for x in vars(module).values() if isinstance(x, Tensor) and x.is_cpu]
    copies = [(x, x._version, x.detach().clone()) for x in tensors if not x.is_inference()]
    try:
        with restored(vars(module)):
            yield
    finally:
        for container, contents in held:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for tensor, version, values in copies:
            if tensor._version != version:
                tensor.detach().copy_(values)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    host, device = host_numbers.random_states(), _native.random_state()
    try:
        yield
    finally:
        host_numbers.set_random_states(host)
        _native.set_random_state(*device)


def find_shared(tensors: Mapping[str, Tensor], changed: set[str]) -> tuple[str, str] | None:
    """Two that share memory which changes. As inputs, each would miss a change to the other."""
    spans = defaultdict(list)
    for name, x in tensors.items():
        if x.numel():
            last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
            start = x.storage_offset() * x.itemsize
            spans[x.untyped_storage()._cdata].append((start, start + (last + 1) * x.itemsize, name))
    for shared in spans.values():
        for (_, end, a), (start, _, b) in itertools.combinations(sorted(shared), 2):
            if start < end and changed & {a, b}:
                return a, b
    return None


def other_optimizers_refused(own: Collection[Optimizer]) -> contextlib.AbstractContextManager[Any]:
    def refuse(optimizer: Optimizer, *_: object) -> None:
        if optimizer not in own:
            raise ValueError(
                f"wholeop.export: the step uses a {type(optimizer).__name__} that was not given as "
                "optimizer=. That takes a list."
            )

    return register_optimizer_step_pre_hook(refuse)


@contextlib.contextmanager
def restored(holder: dict[str, Any]) -> Iterator[None]:
    saved = dict(holder)
    try:
        yield
    finally:
        holder.clear()
        holder.update(saved)


@contextlib.contextmanager
def parameter_restored(parameter: Tensor) -> Iterator[None]:
    if parameter.is_meta:
        with _on_the_device(parameter):
            yield
        return
    data, grad, requires_grad = parameter.data, parameter.grad, parameter.requires_grad
    parameter.grad = None
    try:
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(parameter):
            yield
    finally:
        parameter.grad = None
        parameter.data = data
        parameter.grad = grad
        parameter.requires_grad_(requires_grad)


@contextlib.contextmanager
def _on_the_device(parameter: Tensor) -> Iterator[None]:
    """``.data`` cannot leave the meta device, so the object trades all it holds with another."""
    other = torch.empty_like(parameter, device="wholeop", requires_grad=parameter.requires_grad)
    torch._C._swap_tensor_impl(parameter, other)
    try:
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if hooks := getattr(parameter, name):
                setattr(parameter, name, hooks)
        yield
    finally:
        torch._C._swap_tensor_impl(parameter, other)


def schedulers_refused() -> contextlib.AbstractContextManager[None]:
    """Before one has changed: nothing here could put it back."""

    def refuse(*_: object, **__: object) -> None:
        raise ValueError(
            "wholeop.export: the step calls a learning-rate scheduler. The rate is an input of the "
            "export, so move the scheduler out of the step."
        )

    return _patches.temporarily("torch.optim.lr_scheduler:LRScheduler*.step", refuse)
