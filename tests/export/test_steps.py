"""Which steps export, and which are refused."""

import copy
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import wholeop
from support import DEVICE, sample


def network():
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.BatchNorm1d(6), nn.Linear(6, 2))
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    return model


def stepper(model, optimizer, forward=lambda model, x: model(x)):
    def step(x):
        optimizer.zero_grad(set_to_none=False)
        loss = forward(model, x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def assert_trains_as_eager(path, model, make_optimizer, forward=lambda m, x: m(x), **tolerances):
    optimizer = make_optimizer(model.parameters())
    step, dtype = stepper(model, optimizer, forward), model[0].weight.dtype
    wholeop.export(step, sample(8, 4, dtype=dtype), path, model=model, optimizer=optimizer)
    loaded = wholeop.load(path)
    for x in sample(4, 8, 4, dtype=dtype):
        torch.testing.assert_close(loaded(x), step(x), **tolerances)
    expected, state = dict(model.state_dict()), loaded.state_dict()
    torch.testing.assert_close({name: state[name] for name in expected}, expected, **tolerances)


def in_groups(parameters):
    first, *rest = parameters
    return optim.AdamW([{"params": [first]}, {"params": rest, "lr": 0.03, "weight_decay": 0}])


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, lr=0.01, amsgrad=True, weight_decay=0.1, foreach=True),
    "groups": in_groups,
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.5),
    "adafactor": optim.Adafactor,
    # Its rounding to bfloat16 shows in a larger step.
    "muon": lambda parameters: optim.Muon([x for x in parameters if x.dim() == 2], lr=1e-4),
    "nadam": optim.NAdam,
    "adamax": optim.Adamax,
    "asgd": optim.ASGD,
    "adadelta": optim.Adadelta,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fresh_optimizers_and_running_statistics(name, tmp_path):
    assert_trains_as_eager(tmp_path, network(), OPTIMIZERS[name])


def test_float64_autocast_checkpointing_and_composites(tmp_path):
    assert_trains_as_eager(tmp_path, network().double(), optim.AdamW, rtol=1e-10, atol=1e-10)

    def mixed(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    assert_trains_as_eager(tmp_path, network(), OPTIMIZERS["sgd"], mixed, rtol=0.03, atol=0.03)
    assert "xbf16>" in (tmp_path / "step.mlir").read_text()
    saved = lambda model, x: model[2:](checkpoint(model[:2], x, use_reentrant=False))  # noqa: E731
    assert_trains_as_eager(tmp_path, network(), OPTIMIZERS["sgd"], saved)
    assert '"recompute/0/addmm#' in (tmp_path / "step.mlir").read_text()

    assert_trains_as_eager(
        tmp_path, wholeop.mark(network(), {nn.Linear: "acme.linear"}), optim.AdamW
    )
    assert 'composite "acme.linear_backward"' in (tmp_path / "step.mlir").read_text()
    assert wholeop.metrics().kernels["addmm"] > 0


def test_dropout_goes_on_as_on_the_device(tmp_path):
    model = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 2), nn.Dropout(0.1)).to(
        DEVICE
    )
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    step, x = stepper(model, optimizer), sample(8, 4).to(DEVICE)
    wholeop.export(step, (x,), tmp_path, model=model, optimizer=optimizer)
    loaded = wholeop.load(tmp_path)
    for _ in range(3):
        torch.testing.assert_close(loaded(x).cpu(), step(x).cpu())
    assert loaded.state_dict()["rng_state"].tolist() == [0, 6]


class Frozen(dict):
    update = None


def test_inference_with_structures_constants_and_a_cache(tmp_path):
    model, table = network().eval(), torch.tensor([1.0, 2.0]).to(DEVICE)

    @torch.no_grad()
    def infer(batch, scale, nothing):
        if not hasattr(model, "cache"):
            model.cache = model[2].running_var.sum()
        y = model(batch["x"]) * scale * model.cache + table.to(batch["x"].device)
        return {"y": y, "more": (y.argmax(1), batch["list"][1], 3)}

    model.frozen = Frozen(kept=1)
    batch = {"x": sample(3, 4), "list": [sample(0), sample(2)]}
    wholeop.export(infer, (batch, 2.0, None), tmp_path, model=model)
    assert (hasattr(model, "cache"), model.frozen) == (False, {"kept": 1})
    loaded, batch["x"] = wholeop.load(tmp_path), sample(3, 4)
    torch.testing.assert_close(loaded(batch, 2.0, None), infer(batch, 2.0, None))
    assert not any("replaces" in entry for entry in loaded.manifest["results"])
    with pytest.raises(ValueError, match=r"args\[1\] was exported as the constant 2.0, not 3"):
        loaded(batch, 3, None)


def test_a_module_as_the_step_and_a_kernel_that_comes_later(tmp_path):
    wholeop.export(nn.GELU(), sample(3), tmp_path)
    loaded, x = wholeop.load(tmp_path), sample(3)
    torch.testing.assert_close(loaded(x), F.gelu(x))
    with wholeop.kernel("gelu")(lambda x, approximate: -x):
        torch.testing.assert_close(loaded(x), -x)
    torch.testing.assert_close(loaded(x), F.gelu(x))


def test_a_check_on_the_inputs_is_a_guard(tmp_path):
    wholeop.export(lambda x: x.sqrt() if (x >= 0).all() else -x, torch.ones(2), tmp_path)
    (guard,) = json.loads((tmp_path / "manifest.json").read_text())["guards"]
    assert guard["source"].startswith("test_steps.py:")
    loaded = wholeop.load(tmp_path)
    assert loaded(torch.tensor([4.0, 9])).tolist() == [2, 3]
    with pytest.raises(wholeop.GuardError):
        loaded(torch.tensor([4.0, -9]))


def branches(model, x, held):
    return model(x) if model(x).sum() > 0 else -model(x)


def counts(model, x, held):
    held["count"] = held.get("count", 0) + 1
    return model(x) * held["count"]


def carries(model, x, held):
    model.last, last = x, getattr(model, "last", x)
    return model(x + last)


def starts_from_data(model, x, held):
    if not held.get("has_started"):
        held["has_started"] = True
        model[3].bias.data.copy_(x.mean())
    return model(x)


def keeps_a_history(model, x, held):
    model.history.append(1)
    return counts(model, x, held)


AT_A_LINE = r"at .*test_steps.py:\d+ it "


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (branches, AT_A_LINE + "reads a value that depends on the weights"),
        (lambda m, x, _: m(x) * torch.rand_like(x).sum().item(), "or random numbers"),
        (lambda m, x, _: m(x) * x.mean().item(), AT_A_LINE + "reads data of its inputs"),
        (lambda m, x, _: m(x[x[:, 0] > -9].repeat(3, 1)[(x > -9).flatten()[:24]]), "reads data"),
        (lambda m, x, _: m(x) * m[2].num_batches_tracked.item(), "reads a buffer that it also"),
        (lambda m, x, _: m(x) * torch.linalg.eigvals(x[:4]).real.sum(), "falls back to the CPU"),
        (lambda m, x, held: m(x) + held["total"].add_(1), AT_A_LINE + "changes a tensor"),
        (lambda m, x, _: m(x) * torch.rand(2).to(x.device), "two calls of it differ"),
        (keeps_a_history, "two calls of it differ"),
        (starts_from_data, "its first call differs"),
        (lambda m, x, _: optim.SGD(m.parameters()).step(), "uses a SGD that was not given"),
        (carries, "an earlier call left behind"),
        (lambda m, x, held: held["scheduler"].step(), "calls a learning-rate scheduler"),
        (lambda m, x, _: m(x) + torch.ones(2), "same device"),
    ],
)
def test_a_step_that_is_no_fixed_program_is_refused(forward, message, tmp_path):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    held = {
        "total": torch.zeros(2).to(DEVICE),
        "scheduler": optim.lr_scheduler.StepLR(optimizer, 1),
    }
    before, model.history = copy.deepcopy(model.state_dict()), []
    step = stepper(model, optimizer, lambda model, x: forward(model, x, held))
    with pytest.raises((RuntimeError, ValueError), match=message):
        wholeop.export(step, sample(8, 4), tmp_path / "out", model=model, optimizer=optimizer)
    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (optimizer.state, held["scheduler"].last_epoch, model.history) == ({}, 0, [])
    wholeop.sync()
    assert held["total"].tolist() == [0, 0]


def test_gradients_that_pile_up_and_a_first_step_of_its_own_are_refused(tmp_path):
    model = network()
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def never_zeroes(x):
        model(x).sum().backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match=r"call optimizer.zero_grad\(\) in the step"):
        wholeop.export(never_zeroes, sample(8, 4), tmp_path, model=model, optimizer=optimizer)
    with pytest.raises(ValueError, match="Take one step before exporting"):
        assert_trains_as_eager(tmp_path, model, partial(optim.SGD, momentum=0.9, dampening=0.5))


def test_state_that_shares_memory_is_refused(tmp_path):
    model = network().to(DEVICE)
    optimizer, alias = optim.SGD(model.parameters()), model[3].bias.detach()
    step = stepper(model, optimizer, lambda model, x: model(x) + alias)
    with pytest.raises(RuntimeError, match="a tensor that it took from the model beforehand"):
        wholeop.export(step, sample(8, 4), tmp_path, model=model, optimizer=optimizer)
    model.register_buffer("row", model[0].weight.detach()[1])
    with pytest.raises(ValueError, match=r"0\.weight and row share memory"):
        wholeop.export(
            stepper(model, optimizer), sample(8, 4), tmp_path, model=model, optimizer=optimizer
        )


def test_a_rate_that_the_step_decays_is_state_and_a_counter_gets_a_warning(tmp_path):
    model = network()
    optimizer = optim.SGD(model.parameters(), lr=0.25)
    model.calls, group, train = 0, optimizer.param_groups[0], stepper(model, optimizer)

    def step(x):
        group["lr"] *= 0.5
        model.calls += 1
        return train(x)

    with pytest.warns(UserWarning, match="changes the number calls"):
        wholeop.export(step, sample(8, 4), tmp_path, model=model, optimizer=optimizer)
    assert (group["lr"], model.calls) == (0.25, 0)
    loaded = wholeop.load(tmp_path)
    for x in sample(3, 8, 4):
        torch.testing.assert_close(loaded(x), step(x))
    with pytest.raises(ValueError, match="must be finite"):
        loaded(x, lr=float("nan"))
