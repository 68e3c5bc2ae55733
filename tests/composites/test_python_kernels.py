"""@wholeop.kernel."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, assert_parity, sample


@wholeop.composite("acme.scaled", version=2)
def scaled(x, weight, factor=3):
    return x * weight * factor


def run_scaled():
    return scaled(torch.ones(2, device=DEVICE), torch.ones(2, device=DEVICE)).tolist()


@pytest.mark.compiled
def test_it_gets_cpu_tensors_and_attributes_as_keywords():
    seen = []

    def forward(x, weight, *, factor):
        seen.append((x.device.type, x.shape, x.requires_grad, factor))
        return x.mul_(weight * factor)  # The operands are its own.

    def backward(gradient, x, weight, *, factor):
        return gradient * weight * factor, (gradient * x * factor).sum(0)

    with wholeop.kernel("acme.scaled")(forward), wholeop.kernel("acme.scaled_backward")(backward):
        assert_parity(scaled, sample(4, 3), sample(3))
        assert_parity(lambda x, w: scaled(x.detach(), w), sample(4, 3), sample(3))
    assert seen == [("cpu", (4, 3), False, 3)] * 2
    metrics = wholeop.metrics()
    assert metrics.kernels == {"acme.scaled": 2, "acme.scaled_backward": 2}
    assert metrics.kernel_seconds["acme.scaled"] > 0


@pytest.mark.compiled
def test_it_overrides_a_built_in_kernel_until_it_is_removed():
    def gradient():
        x = torch.ones(2, device=DEVICE, requires_grad=True)
        F.gelu(x, approximate="tanh").sum().backward()
        return x.grad.tolist()

    def untouched():
        return torch.ones(2, device=DEVICE).softmax(0).tolist()

    right, _ = gradient(), untouched()

    @wholeop.kernel("composite.gelu_backward")
    def wrong(grad_output, x, approximate):
        return grad_output * len(approximate)

    wholeop.reset_metrics()
    assert (gradient(), untouched()) == ([4, 4], [0.5, 0.5])
    assert wholeop.metrics().compiles == 1
    with wholeop.kernel("gelu_backward")(lambda grad_output, x, **_: x * 7):
        assert gradient() == [7, 7]
    assert gradient() == [4, 4]
    assert wrong(2, None, "none") == 8
    wrong.remove()
    wrong.remove()
    assert gradient() == right


def test_it_is_used_where_a_built_in_product_would_absorb_it_and_inside_a_composite():
    layer = wholeop.composite("acme.layer")(lambda x, weight: F.gelu(F.linear(x, weight, x[0])))
    with wholeop.kernel("gelu")(lambda x, approximate: torch.full_like(x, 5)):
        y = layer(torch.ones(32, 32, device=DEVICE), torch.ones(32, 32, device=DEVICE))
        assert (y.cpu() == 5).all()


def test_a_loss_that_it_takes_is_not_fused_away():
    x, target = torch.ones(32, 32, device=DEVICE), torch.zeros(32, dtype=torch.long).to(DEVICE)
    with wholeop.kernel("cross_entropy")(lambda *_, **__: torch.tensor(5.0)):
        assert F.cross_entropy(F.linear(x, x), target).item() == 5


def test_a_loss_is_fused_if_that_costs_no_kernel():
    x, target = torch.ones(32, 32, device=DEVICE), torch.zeros(32, dtype=torch.long).to(DEVICE)

    def is_fused():
        return "linear_cross_entropy" in wholeop.stablehlo(F.cross_entropy(F.linear(x, x), target))

    with wholeop.register_kernel("cross_entropy", "acme_loss", platform="acme"):
        assert is_fused()
    with wholeop.kernel("cross_entropy")(lambda *_, **__: torch.tensor(5.0)):
        assert not is_fused()
        with wholeop.kernel("linear_cross_entropy")(lambda *_, **__: torch.tensor(6.0)):
            assert is_fused()


def test_names_of_operands_and_results_go_to_those_who_ask():
    seen = {}

    def backward(gradient, x, mean, rstd, bias, *, result_names, normalized_shape):
        seen.update(names=result_names, shape=normalized_shape)
        return gradient.sum(0)

    with wholeop.kernel("layer_norm_backward")(backward):
        assert_parity(lambda x, b: F.layer_norm(x.detach(), (4,), None, b), sample(3, 4), sample(4))
    assert seen == {"names": ["grad_bias"], "shape": [4]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64, torch.complex64])
def test_dtypes_views_and_empty_tensors(dtype):
    flip = wholeop.composite("acme.flip")(lambda x, empty: (x.T.flip(0), empty))
    x = sample(3, 4).to(dtype)
    with wholeop.kernel("acme.flip")(lambda x, empty: (x.T.flip(0), empty)):
        assert_parity(lambda x: flip(x.T, x[:0]), x, differentiate=False)
    assert wholeop.metrics().kernels["acme.flip"] == 1


@pytest.mark.filterwarnings("ignore:.*has no effect on tensors on the device")
def test_it_runs_without_the_callers_modes():
    with (
        wholeop.kernel("acme.scaled")(lambda x, w, factor: torch.eye(2) @ x),
        torch.autocast("cpu"),
        torch.device(DEVICE),
    ):
        assert run_scaled() == [1, 1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"version": 1}, "the kernel is for version 1, not 2"),
        ({"accepts": lambda signature: False}, "the kernel's predicate declined it"),
        ({"accepts": lambda s: f"only 4 wide, not {s.operands[0].shape[0]}"}, "only 4 wide, not 2"),
    ],
)
def test_a_kernel_that_does_not_fit_leaves_the_decomposition(settings, reason):
    with wholeop.kernel("acme.scaled", **settings)(lambda x, weight, factor: x * 0):
        assert run_scaled() == [3, 3]
    assert wholeop.metrics().declined["acme.scaled"] == reason
    assert not wholeop.metrics().kernels


def test_the_option_leaves_it_out():
    with wholeop.kernel("acme.scaled")(lambda x, w, factor: x), wholeop.options(kernels="-acme.*"):
        assert run_scaled() == [3, 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w, factor: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (lambda x, w: x, r"raised TypeError.*\n.*\(float32\[2\], float32\[2\]\).*\(factor\)"),
        (lambda x, w, factor: x[:1], r"shape \(1,\) as result 0.*shape \(2,\)"),
        (lambda x, w, factor: x.double(), "dtype torch.float64 as result 0.*dtype torch.float32"),
        (lambda x, w, factor: None, "returned a NoneType"),
        (lambda x, w, factor: (x, x), "returned 2 results, but the composite gives 1"),
        (lambda x, w, factor: x.to("meta"), "not a dense one on the CPU"),
        (lambda x, w, factor: x.to(DEVICE), "a kernel cannot use the wholeop device"),
    ],
)
def test_a_faulty_kernel_raises_and_costs_no_weights(function, message):
    weight = torch.ones(2).to(DEVICE).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.125)
    with wholeop.kernel("acme.scaled")(function):
        scaled(torch.ones(2, device=DEVICE), weight, factor=2).square().sum().backward()
        with pytest.raises(wholeop.KernelError, match=f"'acme.scaled'.*{message}"):
            optimizer.step()
        wholeop.sync()
    assert (weight.tolist(), weight.grad) == ([1, 1], None)


def test_a_predicate_that_raises():
    with wholeop.kernel("acme.scaled", accepts=lambda signature: {}["key"])(lambda x: x):
        y = scaled(torch.ones(2, device=DEVICE), torch.ones(2, device=DEVICE))
        with pytest.raises(wholeop.KernelError, match=r"predicate.*'acme.scaled' raised KeyError"):
            y.cpu()
    assert y.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("composite.gelu_backwards", ValueError, "Did you mean 'gelu_backward'"),
        ("add", ValueError, "always plain StableHLO"),
        ("*_norm", ValueError, "not the name of one composite"),
        (len, TypeError, "needs the name of a composite"),
    ],
)
def test_bad_names(name, error, message):
    with pytest.raises(error, match=message):
        wholeop.kernel(name)
