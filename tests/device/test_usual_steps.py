"""Adam's and SGD's usual step skips PyTorch's Python. Nothing but the time may tell."""

import cProfile
import functools
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook

import wholeop
from support import DEVICE, run_python, sample

MAKERS = {
    "adam": functools.partial(Adam, weight_decay=0.1, betas=(0.8, 0.9), eps=1e-3),
    "adamw": functools.partial(AdamW, weight_decay=0.2),
    "amsgrad": functools.partial(AdamW, amsgrad=True, maximize=True, betas=(0.5, 0.5)),
    "sgd": functools.partial(SGD, weight_decay=0.1),
    "dampened": functools.partial(SGD, momentum=0.8, dampening=0.3, maximize=True),
    "nesterov": functools.partial(SGD, momentum=0.8, nesterov=True),
}


def train(device, make, change=lambda *_: None):
    """The last parameter joins in the third step, and the first misses the fourth."""
    torch.manual_seed(0)
    params = [sample(*shape).to(device).requires_grad_() for shape in ((3, 4), (), (5,))]
    optimizer = make([{"params": params[:2]}, {"params": params[2:], "lr": 0.3}], lr=0.1)
    for step in range(6):
        optimizer.zero_grad()
        used = params[step == 3 : 2 + (step >= 2)]
        sum((x * sample(*x.shape).to(device)).sin().sum() for x in used).backward()
        change(optimizer, step)
        optimizer.step()
    state = [x for param in params for x in optimizer.state[param].values() if x is not None]
    return [x.detach().cpu() for x in params + state], [x._version for x in params]


def check(make, change=lambda *_: None):
    with wholeop.options(strict=True):
        values, versions = train(DEVICE, make, change)
    torch.testing.assert_close(values, train("cpu", make, change)[0])
    return versions


@pytest.mark.parametrize("name", MAKERS)
def test_groups_and_missing_gradients(name):
    assert check(MAKERS[name]) == [5, 6, 4]


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("name", ["adam", "nesterov"])
def test_only_steps_that_make_state_take_pytorchs_path(name):
    # Its first use wraps the optimizers' methods.
    torch.compile(torch.neg, backend="eager")(torch.ones(1))
    with cProfile.Profile() as profile:
        train(DEVICE, MAKERS[name])
    calls = [
        x.callcount for x in profile.getstats() if getattr(x.code, "co_name", "") == "_init_group"
    ]
    assert calls == [2 * 2]


def test_a_replaced_function_is_called():
    module = sys.modules["torch.optim.sgd"]
    with mock.patch.object(module, "sgd", wraps=module.sgd) as replaced:
        train(DEVICE, SGD)
    assert replaced.call_count == 6 * 2


def test_groups_may_hold_each_other():
    check(SGD, lambda optimizer, _: optimizer.param_groups[0].update(all=optimizer.param_groups))


@pytest.mark.parametrize("rate", [np.float32(0.5), np.float64(0.5), 1, torch.tensor(0.5)], ids=type)
@pytest.mark.parametrize("name", ["adamw", "dampened"])
def test_a_later_group_with_another_kind_of_rate(name, rate):
    check(MAKERS[name], lambda optimizer, _: optimizer.param_groups[1].update(lr=rate))


def test_a_count_in_float64():
    def widen(optimizer, _):
        for state in optimizer.state.values():
            state["step"] = state["step"].double()

    check(AdamW, widen)


def test_a_subclass_that_chooses_its_parameters():
    class Choosy(AdamW):
        def _init_group(self, group, *lists):
            return super()._init_group(group | {"params": group["params"][:1]}, *lists)

    check(Choosy)


def test_a_step_that_was_replaced_before_the_import_still_runs():
    script = """
import functools, torch
original, calls = torch.optim.SGD.step, []
torch.optim.SGD.step = functools.wraps(original)(lambda self: (calls.append(1), original(self))[1])
import wholeop
x = torch.ones(2, device="wholeop", requires_grad=True)
optimizer = torch.optim.SGD([x], lr=0.25)
x.sum().backward()
optimizer.step()
optimizer.step()
assert len(calls) == 2 and x.tolist() == [0.5, 0.5]
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_hooks_run_from_when_they_are_added():
    calls = []

    def add_hooks(optimizer, step):
        if step == 4:
            optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        if step == 5:
            optimizer._optimizer_step_pre_hooks.clear()
            optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    train(DEVICE, AdamW, add_hooks)
    assert calls == ["before", "after"]
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        train(DEVICE, AdamW)
    assert calls.count("global") == 6


def test_a_profile_has_pytorchs_ranges():
    with torch.profiler.profile() as profile:
        train(DEVICE, AdamW)
    names = [event.name for event in profile.events()]
    assert names.count("Optimizer.step#AdamW.step") == 6
    assert names.count("Optimizer.zero_grad#AdamW.zero_grad") == 6


def test_gradients_may_be_zeroed_in_place():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    optimizer = SGD([x])
    x.sum().backward()
    optimizer.zero_grad(set_to_none=False)
    assert x.grad.tolist() == [0, 0]
    optimizer.zero_grad()
    assert x.grad is None


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("start", [0, 2, 4])
def test_parameters_that_share_elements_get_both_updates(name, start):
    def run(device):
        torch.manual_seed(0)
        flat = sample(8).to(device)
        params = [torch.nn.Parameter(flat[:4]), torch.nn.Parameter(flat[start : start + 4])]
        optimizer = MAKERS[name](params, lr=0.1)
        for _ in range(3):
            for param in params:
                param.grad = sample(4).to(device)
            optimizer.step()
        return flat.cpu()

    with wholeop.options(strict=True):
        torch.testing.assert_close(run(DEVICE), run("cpu"))
