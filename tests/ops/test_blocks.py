"""Long attention and large losses decompose into loops over blocks of rows."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, INF, assert_parity, outputs_and_gradients, sample

# Three blocks, of which the last is not full.
QUERIES, KEYS = 1027, 9
CLOSE = {"rtol": 1e-10, "atol": 1e-10}


@pytest.fixture(autouse=True)
def decomposed(programs):
    with wholeop.options(kernels=False):
        yield
    assert any("stablehlo.while" in text for text in programs)


def heads(key_heads=4, dtype=torch.float64):
    shapes = [(2, 4, QUERIES, 4), (2, key_heads, KEYS, 4), (2, key_heads, KEYS, 4)]
    return [sample(*shape, dtype=dtype) for shape in shapes]


def test_causal_attention_with_grouped_queries():
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    assert_parity(attend, *heads(key_heads=2), **CLOSE)


@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (2, 1, 1, KEYS), (4, QUERIES, 1)], ids=str)
def test_attention_with_a_learned_mask(shape):
    """Its exponential would overflow in the rows that fill up a block."""
    mask = sample(*shape, dtype=torch.float64) + 1000
    assert_parity(F.scaled_dot_product_attention, *heads(), mask, **CLOSE)


def test_attention_that_is_spelled_out():
    def attend(query, key, value, hidden):
        return (query @ key.mT * 0.5).masked_fill(hidden, -1e30).softmax(-1) @ value

    assert_parity(attend, *heads(), sample(QUERIES, KEYS, dtype=torch.bool), **CLOSE)
    assert wholeop.metrics().composites["scaled_dot_product_attention_backward"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_draws_the_mask_that_the_kernel_does(dtype):
    inputs = heads(dtype=dtype)

    def run(kernels):
        torch.manual_seed(3)
        with wholeop.options(kernels=kernels):
            return outputs_and_gradients(
                lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.4), inputs, DEVICE
            )

    for found, expected in zip(run(False), run(True), strict=True):
        tolerance = max(1e-5, 2 * torch.finfo(dtype).eps) * expected.abs().max().item()
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert wholeop.metrics().kernels["scaled_dot_product_attention_backward"] == 1


@pytest.mark.parametrize(
    "keywords", [{}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1}], ids=str
)
def test_the_loss_with_its_linear_layer(keywords):
    rows, classes = 2053, 4100
    labels = torch.randint(1, classes, (rows,))
    labels[::7] = -100
    weights = torch.rand(classes, dtype=torch.float64)

    def loss(x, weight, bias):
        given = labels.to(x.device), weights.to(x.device)
        return F.cross_entropy(F.linear(x, weight, bias), *given, **keywords)

    inputs = [
        sample(*shape, dtype=torch.float64) for shape in [(rows, 3), (classes, 3), (classes,)]
    ]
    if "label_smoothing" not in keywords:
        inputs[2][0] = -INF  # The class of the rows that fill up a block.
    assert_parity(loss, *inputs, **CLOSE)
    assert wholeop.metrics().composites["linear_cross_entropy"] == 1


@pytest.mark.parametrize("is_taught", [False, True])
def test_classes_that_fill_up_a_half_weight_do_not_count(is_taught, programs):
    rows, classes = 1100, 4099
    labels = torch.randint(classes, (rows,))
    teacher = [sample(rows, 3).bfloat16(), sample(classes, 3).bfloat16()]

    def loss(x, weight, bias):
        logits = F.linear(x, weight, bias).float()
        if not is_taught:
            return F.cross_entropy(logits, labels.to(x.device), label_smoothing=0.1)
        wanted = F.linear(*(each.to(x.device) for each in teacher)).float().softmax(-1)
        return F.kl_div(logits.log_softmax(-1), wanted, reduction="batchmean")

    # Beside such logits, one of zero would take all the probability.
    inputs = [x.bfloat16() for x in (sample(rows, 3), sample(classes, 3), sample(classes) - 16)]
    with wholeop.options(strict=True):
        found = outputs_and_gradients(loss, inputs, DEVICE)
    for actual, wanted in zip(found, outputs_and_gradients(loss, inputs, "cpu"), strict=True):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=2**-6 * wanted.abs().max().item())
    assert "x4160xbf16" in programs[-1]
