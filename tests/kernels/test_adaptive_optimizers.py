"""RMSprop, Adafactor, Muon and clipping, each as one composite, against PyTorch's small ops."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adafactor, Muon, RMSprop

import wholeop
from support import DEVICE, INF, NAN

pytestmark = pytest.mark.both_ways

SHAPES = [(), (70,), (33, 290), (3, 5, 7), (1, 9)]


def steps_of(optimizer, count=3, **settings):
    def run(*tensors):
        parameters = [x.clone() for x in tensors[::2]]
        made = optimizer(parameters, **settings)
        for step in range(count):
            for parameter, gradient in zip(parameters, tensors[1::2], strict=True):
                parameter.grad = gradient * (-0.5) ** step
            made.step()
            made.param_groups[0]["lr"] /= 2
        state = [x for each in made.state.values() for key, x in each.items() if key != "step"]
        assert all(each.get("step", count) == count for each in made.state.values())
        return parameters + state

    return run


def pairs(shapes):
    return [torch.randn(shape) for shape in shapes for _ in range(2)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"centered": True, "momentum": 0.9},
        {"weight_decay": 0.3, "maximize": True, "alpha": 0.4},
    ],
    ids=str,
)
def test_rmsprop(settings, check_accuracy):
    check_accuracy(steps_of(RMSprop, **settings), pairs(SHAPES), {"rmsprop"})
    assert wholeop.metrics().kernels["rmsprop"] == 3 * len(SHAPES)


@pytest.mark.parametrize(
    "settings",
    [
        {"eps": (1e-7, 1e-3)},
        {"lr": 0.9, "eps": (0.5, 2), "d": 1.5, "weight_decay": 0.3, "maximize": True},
    ],
    ids=str,
)
def test_adafactor(settings, check_accuracy):
    check_accuracy(steps_of(Adafactor, **settings), pairs(SHAPES), {"adafactor"})
    assert wholeop.metrics().kernels["adafactor"] == 3 * len(SHAPES)


@pytest.mark.parametrize(("optimizer", "name"), [(RMSprop, "rmsprop"), (Adafactor, "adafactor")])
def test_extreme_gradients(optimizer, name, check_extremes):
    tensors = pairs([(4, 5), (4, 5), (6,), (3, 2)])
    tensors[1][1, 2], tensors[3][0, 0], tensors[5][2], tensors[7][:] = NAN, INF, NAN, 0
    check_extremes(steps_of(optimizer, 2), tensors, {name})


@pytest.mark.parametrize("kernels", [{"muon"}, set()], ids=["kernel", "decomposed"])
@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}], ids=str
)
def test_muon(settings, kernels, on_device):
    tensors = pairs([(20, 70), (70, 20), (33, 33), (1, 5)])
    function = steps_of(Muon, lr=0.1, **settings)
    found, expected = on_device(function, tensors, kernels), function(*tensors)
    torch.testing.assert_close(found[4:], expected[4:])
    # Its steps round to bfloat16, and each magnifies what the one before has rounded.
    for ours, theirs, start in zip(found, expected, tensors[::2], strict=False):
        assert (ours - theirs).norm() < 2**-5 * (theirs - start).norm()


def test_muon_on_bfloat16_without_nesterov_leaves_eagers_momentum(on_device):
    tensors = [x.bfloat16() for x in pairs([(8, 8)])]
    function = steps_of(Muon, 1, nesterov=False)
    found = on_device(function, tensors, set())
    torch.testing.assert_close(found[1], function(*tensors)[1])


def clipping(limit, **settings):
    def run(*gradients):
        parameters = [torch.empty_like(each) for each in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        total = clip_grad_norm_(iter(parameters), limit, **settings)
        if not total.is_cpu:
            wholeop.sync()
        return [total, *(each.grad for each in parameters)]

    return run


@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_clipping_is_one_op(limit, dtype, check_accuracy):
    check_accuracy(clipping(limit), pairs([*SHAPES, (700, 300)]), {"clip_grad_norm"}, dtype)
    assert wholeop.metrics().composites == {"clip_grad_norm": 1}


@pytest.mark.parametrize("value", [INF, NAN, 0])
def test_clipping_extremes(value, check_extremes):
    gradients = pairs([(3,)])
    gradients[0][1] = value
    check_extremes(clipping(1), [x * bool(value) for x in gradients], {"clip_grad_norm"})


@pytest.mark.parametrize("order", [0, 1, 3.5, INF, "inf"])
def test_clipping_by_another_norm(order, on_device):
    function, gradients = clipping(0.5, norm_type=order), pairs(SHAPES)
    torch.testing.assert_close(on_device(function, gradients, set()), function(*gradients))
    assert wholeop.metrics().composites == {"clip_grad_norm": 1}


@pytest.mark.parametrize("case", ["changed gradient", "changed norm", "shared", "flat"])
def test_clipping_in_two_halves_uses_the_norm_that_it_is_given(case):
    def clip(flat):
        gradients = list(flat.clone().split(3))
        if case == "shared":
            gradients[1] = gradients[0].view(3)
        parameters = [torch.zeros_like(x) for x in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        norm = torch.nn.utils.get_total_norm([x.grad for x in parameters])
        if case.startswith("changed"):
            (norm if case == "changed norm" else gradients[0]).data.mul_(3)
        torch.nn.utils.clip_grads_with_norm_(parameters, 0.5, norm)
        return [x.cpu() for x in (norm, *gradients)]

    flat = torch.randn(9)
    torch.testing.assert_close(clip(flat.to(DEVICE)), clip(flat))
    assert wholeop.metrics().composites["clip_grad_norm"] == (case != "shared")


def test_clipping_can_still_refuse_a_nan():
    with pytest.raises(RuntimeError, match="non-finite"):
        clipping(1, error_if_nonfinite=True)(torch.tensor([NAN], device=DEVICE))
