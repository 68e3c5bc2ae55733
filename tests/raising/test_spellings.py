"""Each pattern gives what the small ops that it replaces give, and nothing else is raised."""

import pytest
import torch
import torch.nn.functional as F
from spellings import NEAR_MISSES, QKV, SLOPE, SPELLINGS, X, additive, attention, gelu, llama_norm

import wholeop
from support import DEVICE, INF, assert_parity, outputs_and_gradients, sample
from wholeop import _native

CASES = [(idiom, name) for idiom, cases in SPELLINGS.items() for name in cases]
SMALL = {"mean", "var", "silu", "softmax", "silu_backward", "softmax_backward", "baddbmm"}


def prepare(idiom, name, dtype=torch.float32):
    function, *shapes = SPELLINGS[idiom][name]
    return function, [sample(*shape, dtype=dtype) for shape in shapes]


def raised():
    counts = wholeop.metrics().composites
    return {name: n for name, n in counts.items() if name.removesuffix("_backward") in SPELLINGS}


def test_every_idiom_has_cases():
    # Masks have tests of their own, beside the kernel.
    assert {*SPELLINGS, "attention_mask"} == _native.idioms()


@pytest.mark.parametrize(("idiom", "name"), CASES)
def test_a_spelling_is_one_composite_each_way(idiom, name):
    function, inputs = prepare(idiom, name)
    assert_parity(function, *inputs)
    assert raised() == {idiom: 1, f"{idiom}_backward": 1}
    assert not SMALL & wholeop.metrics().composites.keys()
    assert wholeop.metrics().kernels[f"{idiom}_backward"] == 1


@pytest.mark.parametrize(("idiom", "name"), CASES)
def test_bfloat16_is_as_close_as_eager_is(idiom, name):
    function, inputs = prepare(idiom, name, torch.bfloat16)
    exact = outputs_and_gradients(function, [x.float() for x in inputs], "cpu")
    eager = outputs_and_gradients(function, inputs, "cpu")
    actual = outputs_and_gradients(function, inputs, DEVICE)
    assert raised() == {idiom: 1, f"{idiom}_backward": 1}
    for ours, theirs, right in zip(actual, eager, exact, strict=True):
        assert ours.dtype == theirs.dtype
        bound = (theirs - right).abs().max() + 2**-7 * right.abs().max()
        assert (ours - right).abs().max() <= bound


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("idiom", SPELLINGS)
def test_without_gradients(idiom, mode):
    cases = [prepare(idiom, name) for name in SPELLINGS[idiom]]
    with mode():
        actual = [function(*(x.to(DEVICE) for x in inputs)) for function, inputs in cases]
    wholeop.sync()
    expected = [function(*inputs) for function, inputs in cases]
    torch.testing.assert_close([y.cpu() for y in actual], expected)
    assert [y.stride() for y in actual] == [y.stride() for y in expected]
    assert raised() == {idiom: len(cases)}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_small_ops(name):
    function, *shapes = NEAR_MISSES[name]
    assert_parity(function, *(sample(*shape) for shape in shapes))
    assert not raised()


def test_float64_needs_its_constants_to_every_digit():
    x = sample(*X, dtype=torch.float64)
    assert_parity(lambda x: gelu(x, slope=0.7978845608), x, rtol=1e-13, atol=1e-14)
    assert not raised()
    assert_parity(gelu, x, rtol=1e-13, atol=1e-14)
    assert raised() == {"gelu": 1, "gelu_backward": 1}


def test_a_hand_written_gelu_gradient():
    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return gelu(x)

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            t = torch.tanh(SLOPE * x * (1 + 0.044715 * x * x))
            slope = 0.5 * x * ((1 - t * t) * (SLOPE + 0.1070322243 * x * x)) + 0.5 * (1 + t)
            return slope * gradient

    assert_parity(Gelu.apply, sample(*X))
    assert raised() == {"gelu": 1, "gelu_backward": 1}


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_row_of_minus_infinity_gives_nan_as_softmax_does(is_filled):
    hidden = torch.zeros(5, 6, dtype=torch.bool)
    hidden[1] = True

    def function(*inputs):
        mask = hidden.to(inputs[0].device)
        if is_filled:
            return attention(*inputs, lambda s: s.masked_fill(mask, -INF))
        return attention(*inputs, lambda s: s + additive(mask, s, -INF))

    assert_parity(function, *(sample(*shape) for shape in QKV))
    assert raised()


def test_attention_drops_what_its_small_ops_drop():
    def run(raising):
        torch.manual_seed(3)
        inputs = [sample(*shape) for shape in QKV]
        with wholeop.options(raising=raising):
            return outputs_and_gradients(
                lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.4) @ v, inputs, DEVICE
            )

    torch.testing.assert_close(run(True), run(False))
    assert raised() == dict.fromkeys(
        ("scaled_dot_product_attention", "scaled_dot_product_attention_backward"), 1
    )


def test_under_autocast():
    def function(q, k, v, weight):
        with torch.autocast(q.device.type, torch.bfloat16):
            mask = q.new_zeros(5, 6)
            return gelu(attention(llama_norm(q, weight), k, v, lambda s: s * 0.3 + mask))

    inputs = [sample(*shape) for shape in (*QKV, (8,))]
    expected = outputs_and_gradients(function, inputs, "cpu")
    for ours, theirs in zip(outputs_and_gradients(function, inputs, DEVICE), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-5 * theirs.abs().max().item())
    assert len(raised()) == 6


@pytest.mark.parametrize("idiom", SPELLINGS)
def test_the_option_turns_each_idiom_off(idiom):
    cases = [prepare(other, next(iter(SPELLINGS[other]))) for other in SPELLINGS]
    with wholeop.options(raising=f"-{idiom}"):
        kept = [function(*(x.to(DEVICE) for x in inputs)) for function, inputs in cases]
    wholeop.sync()
    assert set(raised()) == set(SPELLINGS) - {idiom}
    torch.testing.assert_close([y.cpu() for y in kept], [f(*inputs) for f, inputs in cases])


def test_an_unknown_idiom():
    with pytest.raises(ValueError, match=r"no idiom is named 'rms'\. Did you mean 'rms_norm'"):
        wholeop.options(raising="rms")


@pytest.mark.compiled
def test_a_scale_that_keeps_changing_stops_costing_compiles():
    inputs = [sample(7, 3) for _ in range(3)]
    for step in range(24):
        wholeop.reset_metrics()
        change = lambda s, step=step: s * (1 + step / 7)  # noqa: E731
        actual = attention(*(x.to(DEVICE) for x in inputs), change).cpu()
        torch.testing.assert_close(actual, attention(*inputs, change))
    assert wholeop.metrics().compiles == 0
