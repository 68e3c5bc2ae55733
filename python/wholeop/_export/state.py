"""Puts device tensors in place of a model's and its optimizers' own, and then puts those back."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, Optimizer

from wholeop import _native
from wholeop._export import safeguards
from wholeop._export.slots import Slot, sharding_of

OPTIMIZER_ROLES = ("optimizer_state", "learning_rate")


class State:
    def __init__(self, model: nn.Module | None, optimizers: Mapping[str, Optimizer]) -> None:
        """An optimizer's key starts the names of its inputs."""
        self._modules = list(model.named_modules(remove_duplicate=False)) if model else []
        self.optimizers = optimizers
        self._groups = [group for each in optimizers.values() for group in each.param_groups]
        self._names: dict[Tensor, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False) if model else ():
            self._names[parameter].append(name)
        for prefix, optimizer in optimizers.items():
            listed = (p for group in optimizer.param_groups for p in group["params"])
            for index, parameter in enumerate(listed):
                self._names.setdefault(parameter, [f"{prefix}.params.{index}"])
        self._parameters: dict[Tensor, Slot] = {}
        self._shardings = {p: sharding_of(p) for p in self._names if not nn.parameter.is_lazy(p)}
        self._accumulating: set[Tensor] = set()
        self.slots: list[Slot] = []
        self.originals: dict[str, Tensor] = {}
        """The parameters and buffers, in the memory that they had."""

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever happens in the block, the model and the optimizers are then as they were."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(safeguards.schedulers_refused())
            stack.enter_context(safeguards.other_optimizers_refused(self.optimizers.values()))
            for _, module in self._modules:
                stack.enter_context(safeguards.module_restored(module))
            for group in self._groups:
                stack.enter_context(safeguards.restored(group))
            for parameter, names in self._names.items():
                self._add_parameter(parameter, *names)
                stack.enter_context(safeguards.parameter_restored(parameter))
            self._add_buffers()
            for prefix, optimizer in self.optimizers.items():
                stack.enter_context(safeguards.restored(vars(optimizer)))
                self._add_optimizer(prefix, optimizer)
            yield

    def add_new_optimizer_state(self, tape: _native.Tape) -> None:
        """After a first step. What that made starts at the value that it was first given."""
        for prefix, optimizer in self.optimizers.items():
            for parameter, state in optimizer.state.items():
                for key, first in state.first_values.items():
                    if tape.needs_backward(first._cdata):
                        raise ValueError(
                            f"wholeop.export: the optimizer starts its {key!r} from a gradient, so "
                            "its first step is unlike the rest. Take one step before exporting."
                        )
                    known = (
                        first
                        if tape.can_compute(first._cdata)
                        else torch.empty_like(first, device="meta")
                    )
                    self._add_state(prefix, parameter, state, key, known)
                state.first_values = {}

    def loose_gradients(self) -> dict[Tensor, Tensor]:
        """By parameter, those that are no part of the state."""
        loose = (p for p in self._names if p not in self._accumulating)
        return {p: p.grad for p in loose if p.grad is not None}

    def add_gradients(self) -> None:
        """Makes state of those that a micro-step has left. They start as zeros."""
        for parameter, gradient in self.loose_gradients().items():

            def get(parameter: Tensor = parameter) -> Tensor:
                return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

            def put(tensor: Tensor, parameter: Tensor = parameter) -> None:
                parameter.grad = tensor

            weights = self._parameters[parameter]
            zeros = torch.zeros_like(weights.initial, dtype=gradient.dtype)
            slot = Slot.of(f"{weights.name}.grad", "gradient", zeros, get, put)
            slot.filling = 0 if zeros.is_meta else None
            slot.split_as(parameter.shape, self._shardings[parameter])
            self.slots.append(slot)
            self._accumulating.add(parameter)

    def plain_values(self) -> Any:
        """What the optimizers hold beside tensors."""
        states = (state for each in self.optimizers.values() for state in each.state.values())
        return [
            {
                key: None if isinstance(x, Tensor) else copy.copy(x)
                for key, x in each.items()
                if key != "params"
            }
            for each in (*self._groups, *states)
        ]

    def counters(self) -> dict[str, float]:
        """The modules' plain numbers."""
        return {
            f"{path}.{key}".lstrip("."): value
            for path, module in self._modules
            for key, value in vars(module).items()
            if isinstance(value, int | float) and value == value
        }

    def holders(self, names: set[str]) -> dict[str, tuple[dict[str, Any], str]]:
        """For some of the counters."""
        return {
            name: (vars(module), key)
            for path, module in self._modules
            for key in vars(module)
            if (name := f"{path}.{key}".lstrip(".")) in names
        }

    def _add_parameter(self, parameter: Tensor, name: str, *aliases: str) -> None:
        def put(tensor: Tensor) -> None:
            parameter.data = tensor

        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"wholeop.export: the parameter {name} has no shape yet")
        self.originals[name] = parameter.detach()
        slot = Slot.of(name, "parameter", parameter, lambda: parameter.detach(), put)
        slot.aliases = list(aliases)
        self._parameters[parameter] = slot
        self.slots.append(slot)

    def _add_buffers(self) -> None:
        places: dict[Tensor, list[tuple[str, dict[str, Any], str]]] = defaultdict(list)
        for path, module in self._modules:
            for key, buffer in module._buffers.items():
                if buffer is not None:
                    places[buffer].append((f"{path}.{key}" if path else key, module._buffers, key))
        for buffer, ((name, *first), *others) in places.items():
            self.originals[name] = buffer
            holders = [tuple(first), *(other[1:] for other in others)]
            self._add(name, "buffer", buffer, holders).aliases = [other[0] for other in others]

    def _add_optimizer(self, prefix: str, optimizer: Optimizer) -> None:
        own = optimizer.state
        optimizer.state = defaultdict(_NotingDict)
        for index, group in enumerate(optimizer.param_groups):
            # These paths keep the count of steps on the device, and take the rate as a tensor.
            is_real = not any(p.is_complex() for p in group["params"])
            if isinstance(optimizer, Adam | SGD | Adagrad) and is_real:
                group.update(fused=True, foreach=False)
            elif "capturable" in group:
                group.update(capturable=True, foreach=False)
            if group.get("lr") is not None:
                is_double = any(p.dtype == torch.float64 for p in group["params"])
                dtype = torch.float64 if is_double else torch.float32
                rate = torch.tensor(float(group["lr"]), dtype=dtype, device="cpu")
                self._add(
                    f"{prefix}.param_groups.{index}.lr", "learning_rate", rate, [(group, "lr")]
                )
            for parameter in group["params"]:
                given = dict(own.get(parameter, {}))
                if isinstance(optimizer, SGD) and group["momentum"] and parameter.requires_grad:
                    given["momentum_buffer"] = _momentum(given, parameter, group)
                if isinstance(optimizer, Adagrad) and given and given["sum"].is_meta:
                    start = torch.full_like(parameter, group["initial_accumulator_value"])
                    given |= {"sum": start, "step": torch.zeros((), device="cpu")}
                for key, value in given.items():
                    state = optimizer.state[parameter]
                    if isinstance(value, Tensor):
                        self._add_state(prefix, parameter, state, key, value)
                    else:
                        state[key] = copy.deepcopy(value)

    def _add_state(
        self, prefix: str, parameter: Tensor, state: Any, key: str, value: Tensor
    ) -> None:
        weights, filling = self._parameters[parameter], None
        if weights.initial.is_meta and value.device.type == "wholeop" and value.dim() > 0:
            filling = _native.filling_of(value._cdata)
            value = torch.empty_like(value, device="meta")
        dict.__setitem__(state, key, value)
        slot = self._add(
            f"{prefix}.state.{weights.name}.{key}", "optimizer_state", value, [(state, key)]
        )
        slot.filling = filling
        slot.split_as(parameter.shape, self._shardings[parameter])

    def _add(self, name: str, role: str, value: Tensor, places: list[Any]) -> Slot:
        def put(tensor: Tensor) -> None:
            for holder, key in places:
                holder[key] = tensor

        holder, key = places[0]
        self.slots.append(Slot.of(name, role, value, lambda: holder.get(key), put))
        return self.slots[-1]


class _NotingDict(dict[str, Any]):
    """The state of one parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.first_values: dict[str, Tensor] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and key not in self:
            self.first_values[key] = value.detach().to("wholeop", copy=True)
        super().__setitem__(key, value)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


def _momentum(state: dict[str, Any], parameter: Tensor, group: dict[str, Any]) -> Any:
    """SGD starts its buffer at the gradient, which is one step from zeros if nothing damps it."""
    if state.get("momentum_buffer") is not None:
        return state["momentum_buffer"]
    if group["dampening"]:
        raise ValueError(
            "wholeop.export: with dampening, the first step of SGD is another program than the "
            "rest. Take one step before exporting."
        )
    return torch.zeros_like(parameter)
