"""vmap, forward mode and higher derivatives through the ops that the device keeps whole."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
import transforms
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from transforms import Calling, Function, assert_like_eager, attention

import wholeop
from support import DEVICE, assert_parity, composites, sample

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.filterwarnings(
        "ignore:There is a performance drop",
        "ignore:.*torch.jit.script",
        "ignore::wholeop.RecompileWarning",
    ),
]

HEADS = (2, 2, 3, 4)
BATCHING = ["mapped", "mapped_twice", "ensemble", "per_sample"]
DERIVATIVES = [
    "jvp",
    "dual",
    "dual_gradient",
    "jacfwd",
    "hessian",
    "reverse_hessian",
    "penalty",
    "third_order",
    "checkpointed_penalty",
    "batched_gradients",
    "vectorized_hessian",
]


def earlier(x):
    """The first query sees no key."""
    return torch.ones(3, 3, dtype=torch.bool, device=x.device).tril(-1)


def by_hand(x, key, value):
    return (x @ key.mT * 0.5).masked_fill(earlier(x), -1e9).softmax(-1) @ value


def self_attention(module, x):
    return module(x, x, x, need_weights=False)


def smoothed_loss(x, weight):
    labels = torch.tensor([0, 2, -100], device=x.device)
    return F.cross_entropy(x @ weight, labels, label_smoothing=0.1)


ATTENTIONS = {
    "causal": (lambda: Function(attention(is_causal=True), (2, 2, 5, 4), (2, 2, 5, 4)), HEADS),
    "bias": (lambda: Function(attention(scale=0.3), HEADS, HEADS, (2, 1, 1, 3)), HEADS),
    "grouped": (lambda: Function(attention(enable_gqa=True), HEADS, (2, 2, 3, 5)), (2, 4, 3, 4)),
    "hidden_row": (
        lambda: Function(lambda x, *kv: attention()(x, *kv, earlier(x)), HEADS, HEADS),
        HEADS,
    ),
    "by_hand": (lambda: Function(by_hand, HEADS, HEADS), HEADS),
    "multihead": (lambda: Calling(nn.MultiheadAttention(4, 2), self_attention), (3, 2, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (2, 3, 4)),
}
OTHERS = {
    "gru_cell": (lambda: Calling(nn.GRUCell(4, 4), lambda cell, x: cell(x, x.cos())), (2, 4)),
    "rms_norm": (lambda: nn.RMSNorm(4), (3, 4)),
    "glu": (lambda: Function(lambda x, w: F.glu(x * w), (4,)), (3, 4)),
    "cross_entropy": (lambda: Function(smoothed_loss, (4, 4)), (3, 4)),
}
# Eager cannot map over these.
UNMAPPED = {
    "gru": (lambda: nn.GRU(4, 3, bias=False, bidirectional=True), (2, 2, 4)),
    "lstm": (lambda: nn.LSTM(4, 3, proj_size=2), (2, 2, 4)),
    "lstm_cell": (lambda: nn.LSTMCell(4, 3), (2, 4)),
}


@pytest.mark.parametrize("transform", BATCHING + DERIVATIVES)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, transform):
    def run(module, x):
        # Eager's fused kernel has only a first derivative. It picks the other for some arguments.
        backends = [SDPBackend.MATH, *[SDPBackend.OVERRIDEABLE] * (not x.is_cpu)]
        with sdpa_kernel(backends):
            return getattr(transforms, transform)(module, x)

    assert_like_eager(run, *ATTENTIONS[name])


@pytest.mark.parametrize("transform", BATCHING + DERIVATIVES)
@pytest.mark.parametrize("name", OTHERS)
def test_other_layers(name, transform):
    assert_like_eager(getattr(transforms, transform), *OTHERS[name])


@pytest.mark.parametrize("transform", DERIVATIVES)
@pytest.mark.parametrize("name", UNMAPPED)
def test_recurrent_layers(name, transform):
    assert_like_eager(getattr(transforms, transform), *UNMAPPED[name])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_complex_recurrent_layers_train(kind):
    def gradients(device):
        torch.manual_seed(0)
        layer = kind(3, 2, dtype=torch.complex128).to(device)
        layer(torch.randn(2, 2, 3, dtype=torch.complex128).to(device))[0].abs().sum().backward()
        return [parameter.grad.cpu() for parameter in layer.parameters()]

    expected = gradients("cpu")
    with wholeop.options(strict=True):
        torch.testing.assert_close(gradients(DEVICE), expected)


@pytest.mark.parametrize("mask", [(3, 3), (2, 1, 3, 3)])
def test_any_operands_of_attention_can_be_mapped(mask):
    for dims in list(itertools.product([None, 2], [None, 0], [None], [None, -1]))[1:]:
        pairs = zip(dims, [HEADS, HEADS, HEADS, mask], strict=True)
        inputs = [sample(*s) if k is None else sample(5, *s).movedim(0, k) for k, s in pairs]
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.OVERRIDEABLE]):
            assert_parity(torch.vmap(F.scaled_dot_product_attention, dims), *inputs)


def test_attention_mapped_over_nothing():
    attend = torch.vmap(lambda x: F.scaled_dot_product_attention(x, x, x[..., :2]))
    assert_parity(attend, sample(0, *HEADS))


@pytest.mark.parametrize("transform", ["per_sample", "penalty"])
def test_attention_stays_whole(transform):
    module = Function(attention(), HEADS, HEADS).to(DEVICE)
    results = getattr(transforms, transform)(module, sample(*HEADS).to(DEVICE))
    names = composites(wholeop.stablehlo(*torch.utils._pytree.tree_leaves(results)))
    assert names.count("scaled_dot_product_attention") == 1
    assert "scaled_dot_product_attention_backward" in names


DROPOUTS = {
    "dropout": lambda x: F.dropout(x.sin()).sin(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.cos(), x.sin(), dropout_p=0.5),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_every_derivative_meets_the_mask_that_was_drawn(name):
    """The random numbers are not eager's, so finite differences stand in."""

    def seeded(x):
        torch.manual_seed(1)
        return DROPOUTS[name](x)

    def slope(x):
        return torch.autograd.grad(seeded(x).square().sum(), x, create_graph=True)[0]

    x, step = (sample(*HEADS, dtype=torch.float64).to(DEVICE) for _ in range(2))

    def difference(function):
        return (function(x + 1e-6 * step) - function(x - 1e-6 * step)) / 2e-6

    def leaf_slope(x):
        return slope(x.detach().requires_grad_())

    check = functools.partial(torch.testing.assert_close, rtol=1e-6, atol=1e-6)
    leaf = x.clone().requires_grad_()
    check(torch.autograd.grad(slope(leaf), leaf, step)[0], difference(leaf_slope))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(leaf, step)
        y = seeded(dual)
        check(forward_ad.unpack_dual(y).tangent, difference(seeded))
        (gradient,) = torch.autograd.grad(y.square().sum(), dual)
        tangent = forward_ad.unpack_dual(gradient).tangent
    check(tangent, difference(leaf_slope))

    y, rows = seeded(leaf), torch.stack([step, step.sin()])

    def pull_back(row):
        return torch.autograd.grad(y, leaf, row, retain_graph=True)[0]

    check(torch.vmap(pull_back)(rows), torch.stack([pull_back(row) for row in rows]))


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_follows_the_randomness_of_vmap(name):
    x = sample(*HEADS).to(DEVICE).expand(2, *HEADS)
    function = func.grad(lambda x: DROPOUTS[name](x).sum())
    assert torch.equal(*torch.vmap(function, randomness="same")(x))
    assert not torch.equal(*torch.vmap(function, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(function)(x)
