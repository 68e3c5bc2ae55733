"""Random steps fail at each stage, and training goes on with the state that eager has."""

import contextlib
import copy
import itertools
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import wholeop
from support import DEVICE, interpreting, interrupt_at, sample
from wholeop import engine

pytestmark = pytest.mark.compiled

STAGES = ["check", "compile", "allocate", "kernel", "interrupt"]
OPTIMIZERS = {
    "adamw": lambda params: optim.AdamW(params, 0.01),
    "fused adam": lambda params: optim.Adam(params, 0.01, fused=True),
    "sgd": lambda params: optim.SGD(params, 0.05, momentum=0.9),
    "nadam": lambda params: optim.NAdam(params, 0.01),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, 3)
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        hidden = self.body(x)
        self.average = 0.5 * self.average + hidden.detach().mean(0)
        return self.head(hidden)


class Trainer:
    """The gradients are zeroed last, so that a refused batch must leave none behind."""

    def __init__(self, model, make_optimizer, device, mesh=None):
        self.model = copy.deepcopy(model).to(device)
        if mesh is not None:
            wholeop.shard(self.model.body[0].weight, mesh, ("x", None))
        self.optimizer = make_optimizer(self.model.parameters())
        self.device = device

    def loss(self, x, stage, number):
        x = x.to(self.device)
        logits = self.model(x)
        labels = (x[:, 0].sigmoid() * 3 + (4 if stage == "check" else 0)).long()
        if stage == "check":
            return F.cross_entropy(logits, labels)
        loss = F.silu(logits).square().mean()
        if stage == "allocate":
            return loss * (loss.detach().expand(2**45) + 1).sort().values[number]
        if stage in ("compile", "kernel") and self.device == "cpu":
            raise RuntimeError(stage)
        # A shape that no program has had.
        return loss * loss.expand(next(SIZES)).sum() if stage == "compile" else loss

    def step(self, x, stage, number, applies=True):
        self.loss(x, stage, number).backward()
        if stage != "interrupt":
            self.optimizer.step()
            self.optimizer.zero_grad()
        elif self.device == DEVICE:
            interrupted(self.optimizer.step, number)
        elif applies:
            self.optimizer.step()

    def state(self):
        gradients = [p.grad for p in self.model.parameters()]
        found = [self.model.state_dict(), self.optimizer.state_dict()["state"], gradients]
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.cpu().clone(), found)


SIZES = iter(range(1000, 10**6))


def interrupted(function, count):
    """Gives whether Ctrl-C came before it had returned."""
    try:
        sys.setprofile(interrupt_at(count))
        function()
        sys.setprofile(None)
    except KeyboardInterrupt:
        torch.set_grad_enabled(True)  # PyTorch's own guard can be cut short too.
        return True
    finally:
        sys.setprofile(None)
    return False


@contextlib.contextmanager
def failing(stage):
    def refuse(*_):
        raise RuntimeError(stage)

    def refuse_once(_):
        engine.observers.remove(refuse_once)
        refuse()

    with contextlib.ExitStack() as stack:
        if stage == "compile":
            engine.observers.append(refuse_once)
        if stage == "kernel":
            stack.enter_context(wholeop.kernel("composite.silu")(refuse))
        kinds = {"check": IndexError, "allocate": torch.OutOfMemoryError}
        if stage not in (None, "interrupt"):
            stack.enter_context(pytest.raises(kinds.get(stage, RuntimeError)))
        yield


@pytest.mark.parametrize(
    ("seed", "name", "how"),
    [
        (0, "adamw", "compiled"),
        (1, "adamw", "interpreted"),
        (2, "adamw", "on a mesh"),
        (3, "fused adam", "compiled"),
        (4, "sgd", "interpreted"),
        (5, "nadam", "compiled"),
        (6, "nadam", "interpreted"),
    ],
)
def test_a_failure_costs_its_own_batch(seed, name, how):
    chance = random.Random(seed)
    stages = [*STAGES, "interrupt", "interrupt", *[None] * 3]
    chance.shuffle(stages)
    model = Model()
    mesh = wholeop.Mesh({"x": 2}) if how == "on a mesh" else None
    eager = Trainer(model, OPTIMIZERS[name], "cpu")
    ours = Trainer(model, OPTIMIZERS[name], DEVICE, mesh)

    with interpreting("always" if how == "interpreted" else "never"), wholeop.options(strict=True):
        for stage in [*stages, None]:
            x, number = sample(8, 4), chance.randrange(1, 1200) if stage == "interrupt" else 0
            before = ours.model.head.bias.detach().cpu()
            with failing(stage):
                ours.step(x, stage, number)
            applies = not torch.equal(ours.model.head.bias.detach().cpu(), before)
            with contextlib.suppress(IndexError, RuntimeError):
                eager.step(x, stage, number, applies)
            torch.testing.assert_close(ours.state(), eager.state(), msg=f"{stage}: {{}}".format)
    assert not wholeop.metrics().fallbacks
    assert (wholeop.metrics().interpreted > 0) == (how == "interpreted")


@pytest.mark.parametrize("is_first", [True, False], ids=["first step", "later step"])
def test_ctrl_c_anywhere_in_a_step_applies_all_of_it_or_none(is_first):
    def trained(steps, device):
        weight = torch.ones(3).to(device).requires_grad_()
        optimizer = optim.AdamW([weight], 0.1)
        weight.grad = torch.ones(3).to(device)
        for _ in range(steps):
            optimizer.step()
        return optimizer

    def state_of(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        return [x.detach().cpu() for x in (weight, *optimizer.state.get(weight, {}).values())]

    steps = 0 if is_first else 1
    trained(2, DEVICE)
    outcomes = [state_of(trained(steps + more, "cpu")) for more in (0, 1)]
    seen = set()
    for count in itertools.count(1, 3):
        optimizer = trained(steps, DEVICE)
        if not interrupted(optimizer.step, count):
            break
        found = state_of(optimizer)
        is_applied = not torch.allclose(found[0], outcomes[0][0])
        torch.testing.assert_close(found, outcomes[is_applied])
        seen.add(is_applied)
    assert seen == {False, True}
