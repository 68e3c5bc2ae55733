"""Every optimizer of torch.optim, on each of its paths, in strict mode."""

import inspect

import pytest
import torch

import wholeop
from support import DEVICE, INF, NAN, sample

STEPS = 5
SETTINGS = {
    "Adadelta": {"weight_decay": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Adagrad": {"weight_decay": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.1},
    "Adam": {"weight_decay": 0.1},
    "Adamax": {"weight_decay": 0.1},
    "AdamW": {"amsgrad": True, "maximize": True},
    "ASGD": {"weight_decay": 0.1, "t0": 0},
    "LBFGS": {"max_iter": 2},
    "Muon": {},
    "NAdam": {"weight_decay": 0.1},
    "RAdam": {"weight_decay": 0.1, "betas": (0.9, 0.99)},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {"weight_decay": 0.1, "momentum": 0.9, "nesterov": True},
}


def taking(argument):
    signatures = {name: inspect.signature(getattr(torch.optim, name)) for name in SETTINGS}
    return [name for name, signature in signatures.items() if argument in signature.parameters]


def train(device, name, lr_device=None, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    params = [sample(3, 4).to(device, dtype).requires_grad_()]
    target = sample(3, 4).to(device, dtype)
    lr = 0.1 if lr_device is None else torch.tensor(0.1, device=lr_device)
    optimizer = getattr(torch.optim, name)(params, lr=lr, **SETTINGS[name] | settings)

    def closure():
        optimizer.zero_grad()
        loss = (params[0] * target).sin().sum()
        loss.backward()
        return loss

    metrics = []
    for step in range(STEPS):
        wholeop.reset_metrics()
        if lr_device is None:
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        else:
            lr.copy_(torch.tensor(0.1 / (step + 1)))
        optimizer.step(closure)
        metrics.append(wholeop.metrics())
    state = [t for s in optimizer.state.values() for t in s.values() if torch.is_tensor(t)]
    return [tensor.detach().cpu() for tensor in params + state], metrics


def check(name, tolerances=None, **settings):
    eager = settings | {"capturable": False} if "capturable" in settings else dict(settings)
    eager["lr_device"] = "cpu" if "lr_device" in settings else None
    expected, _ = train("cpu", name, **eager)
    with wholeop.options(strict=True):
        found, metrics = train(DEVICE, name, **settings)
    torch.testing.assert_close(found, expected, **tolerances or {})
    return metrics


def test_only_the_sparse_optimizer_is_left_out():
    classes = {name for name, value in vars(torch.optim).items() if inspect.isclass(value)}
    assert classes - SETTINGS.keys() == {"Optimizer", "SparseAdam"}


@pytest.mark.compiled
@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("name", taking("foreach"))
def test_the_default_and_the_for_loop_path(name, foreach):
    assert check(name, foreach=foreach)[-1].compiles == 0


@pytest.mark.compiled
def test_the_optimizers_with_one_path():
    check("LBFGS", {"rtol": 1e-4, "atol": 1e-4})
    # Muon orthogonalizes in bfloat16.
    assert check("Muon", {"rtol": 0, "atol": 2**-7})[-1].compiles == 0


@pytest.mark.compiled
@pytest.mark.parametrize("name", taking("capturable"))
def test_capturable_with_a_rate_on_the_device_is_one_program(name):
    # This path works out its bias corrections in float32, and the CPU's in float64.
    metrics = check(name, {"rtol": 1e-4, "atol": 1e-5}, capturable=True, lr_device=DEVICE)
    assert [(step.compiles, step.executions) for step in metrics[2:]] == [(0, 1)] * 3


@pytest.mark.compiled
@pytest.mark.parametrize("rate", [{}, {"lr_device": DEVICE}], ids=str)
@pytest.mark.parametrize(
    ("name", "composite"),
    [("Adam", "adam"), ("AdamW", "adam"), ("SGD", "sgd"), ("Adagrad", "adagrad")],
)
def test_fused_is_one_composite_a_parameter(name, composite, rate):
    metrics = check(name, fused=True, **rate)
    assert [step.composites[composite] for step in metrics] == [1] * STEPS
    assert [(step.compiles, step.executions) for step in metrics[2:]] == [(0, 1)] * 3


def test_fused_adam_with_no_decay_is_adam():
    assert check("Adam", fused=True, weight_decay=0, lr_device="cpu")[-1].composites["adam"] == 1


@pytest.mark.parametrize(
    ("name", "dtype"), [("Adam", torch.float64), ("AdamW", torch.bfloat16), ("SGD", torch.bfloat16)]
)
def test_fused_in_other_dtypes(name, dtype):
    tolerance = 8 * torch.finfo(dtype).eps
    check(name, {"rtol": tolerance, "atol": tolerance}, fused=True, dtype=dtype)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("extreme", [1.0, INF, NAN])
def test_clipping(extreme, foreach):
    grads = [sample(3, 4), torch.tensor([extreme, -2.0]), sample(), sample(2).bfloat16()]

    def clipped(device):
        results = []
        for order in (2.0, 1.0, 3.5, INF, None):
            params = [torch.zeros_like(grad, device=device, requires_grad=True) for grad in grads]
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(device, copy=True)
            if order is None:
                torch.nn.utils.clip_grad_value_(params, 0.5, foreach)
            else:
                results.append(torch.nn.utils.clip_grad_norm_(params, 0.5, order, foreach=foreach))
            results += [param.grad for param in params]
        assert wholeop.metrics().executions == 0
        wholeop.sync()
        return [result.cpu() for result in results]

    expected = clipped("cpu")
    with wholeop.options(strict=True):
        torch.testing.assert_close(clipped(DEVICE), expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize(("copies", "grad_dtype"), [(2, torch.float32), (1, torch.bfloat16)])
def test_parameters_that_a_fused_update_cannot_take(kind, copies, grad_dtype):
    def run(device):
        weight = torch.nn.Parameter(torch.ones(2, device=device))
        weight.grad_dtype = grad_dtype
        weight.grad = torch.ones(2, dtype=grad_dtype, device=device)
        kind([weight] * copies, lr=0.1, weight_decay=0.25).step()
        return weight.cpu()

    torch.testing.assert_close(run(DEVICE), run("cpu"))


def test_betas_may_be_tensors():
    def run(device):
        weight = torch.nn.Parameter(torch.ones(2, device=device))
        optimizer = torch.optim.AdamW([weight], betas=(torch.tensor(0.9), torch.tensor(0.99)))
        for step in range(3):
            weight.grad = torch.full_like(weight, step - 0.5)
            optimizer.step()
        return weight.cpu()

    torch.testing.assert_close(run(DEVICE), run("cpu"))
