"""Each catalogue entry against eager PyTorch."""

import random

import pytest
import torch
from op_cases import CASES, DIFFERENTIABLE, prepare

import wholeop
from support import DEVICE, assert_parity, outputs_and_gradients, rotating, sample

SHAPE_TRIALS = 12


@pytest.mark.compiled
@pytest.mark.parametrize("name", CASES)
def test_float32(name):
    function, inputs = prepare(name)
    with wholeop.options(kernels=False):
        assert_parity(function, *inputs, differentiate=name in DIFFERENTIABLE)


@pytest.mark.compiled
@pytest.mark.parametrize("name", rotating(DIFFERENTIABLE, "float64"))
def test_float64(name):
    function, inputs = prepare(name, torch.float64)
    assert_parity(function, *inputs, rtol=1e-11, atol=1e-12)


@pytest.mark.compiled
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_bfloat16(name):
    function, inputs = prepare(name, torch.bfloat16)
    expected = outputs_and_gradients(function, inputs, "cpu", differentiate=False)
    with wholeop.options(strict=True):
        actual = outputs_and_gradients(function, inputs, DEVICE, differentiate=False)
    # Eager rounds some intermediate values to 8 bits, so its error follows the largest of them.
    for found, wanted in zip(actual, expected, strict=True):
        scale = wanted.nan_to_num().abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(found, wanted, rtol=2**-7, atol=2**-7 * scale, equal_nan=True)


@pytest.mark.compiled
@pytest.mark.parametrize("name", rotating(DIFFERENTIABLE, "composites_change_no_bit"))
def test_composites_change_no_bit(name):
    function, inputs = prepare(name)

    def run(**options):
        with wholeop.options(kernels=False, strict=True, **options):
            return outputs_and_gradients(function, inputs, DEVICE)

    whole = run()
    for other in (run(composites=False), run(decompose=True)):
        torch.testing.assert_close(other, whole, rtol=0, atol=0, equal_nan=True)


def outcome(function, inputs, device):
    try:
        return outputs_and_gradients(function, inputs, device, differentiate=False)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None


# Eager's fused attention does not check that its shapes agree, and can crash or read out of bounds,
# so it is no reference here. tests/device/test_bad_input.py has attention's bad shapes.
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name", rotating((name for name in DIFFERENTIABLE if "attention" not in name), "shapes")
)
def test_other_shapes_are_taken_or_refused_as_eager_does(name):
    rng = random.Random(name)
    for _ in range(SHAPE_TRIALS):
        function, inputs = prepare(name)
        place = rng.randrange(len(inputs))
        x = inputs[place]
        dim = rng.randrange(x.dim() or 1)
        changes = [x[None]]
        if x.numel() > 1:
            changes += [x.narrow(dim, 0, 1), x.narrow(dim, 0, 0), x.select(dim, 0)]
            changes.append(torch.cat([x, x], dim))
        inputs[place] = rng.choice(changes)
        expected = outcome(function, inputs, "cpu")
        torch.testing.assert_close(outcome(function, inputs, DEVICE), expected, equal_nan=True)


@pytest.mark.compiled
@pytest.mark.parametrize(("dtype", "ulps"), [(torch.float32, 3), (torch.float64, 4)])
def test_erf_is_accurate_everywhere(dtype, ulps):
    x = torch.cat([torch.linspace(-7, 7, 20001), torch.logspace(-30, 0, 500)]).to(dtype)
    assert_parity(torch.erf, x, differentiate=False, rtol=ulps * torch.finfo(dtype).eps, atol=0)


@pytest.mark.compiled
def test_half_types_accumulate_in_float32():
    x = torch.full((2, 1536), 1.5, dtype=torch.bfloat16)
    function = lambda x: [x.sum(1), x.mean(1), x.softmax(1), x @ x.T]  # noqa: E731
    assert_parity(function, x, differentiate=False)


@pytest.mark.compiled
def test_variance_survives_a_large_mean():
    x = (sample(4, 8) * 8).round() / 4 + 2048  # Exact in float32, and so is its mean.
    with wholeop.options(kernels=False, strict=True):
        found = torch.layer_norm(x.to(DEVICE), (8,)).cpu()
    torch.testing.assert_close(found, torch.layer_norm(x.double(), (8,)).float())


@pytest.mark.compiled
def test_a_product_over_no_elements_is_zero():
    assert_parity(lambda a, b: (a @ b).isnan(), sample(1, 3, 0), sample(1, 0, 50))
