"""When a linear layer and a cross entropy become one composite, and that they stay right."""

import re

import pytest
import torch
import torch.nn.functional as F

import wholeop
from current_layers import divergence
from support import DEVICE, assert_parity, composites, sample

pytestmark = pytest.mark.both_ways

LABELS = torch.tensor([[0, 4, -100], [2, 2, 1]])
SPLIT = {"cross_entropy": 1, "cross_entropy_backward": 1}


def entropy(logits, labels=LABELS):
    return F.cross_entropy(logits.flatten(0, 1), labels.to(logits.device).flatten())


def two_heads(x, weight, bias):
    first = entropy(F.linear(x, weight))
    return first * entropy(F.linear(x * first, weight, bias))


def also_penalized(x, weight, bias):
    logits = F.linear(x, weight, bias)
    return entropy(logits) + logits.square().mean()


def hooked(x, weight, bias):
    logits = F.linear(x, weight, bias)
    logits.register_hook(lambda gradient: gradient * 2)
    return entropy(logits)


def compressed(x, weight, bias):
    logits = F.linear(x, weight, bias)
    logits.register_hook(lambda gradient: gradient.bfloat16().float())
    return entropy(logits)


def overwritten(x, weight, bias):
    logits = F.linear(x, weight, bias)
    loss = entropy(logits)
    logits.data.div_(2)
    logits.mul_(3)
    return loss


def returned(x, weight, bias):
    logits = F.linear(x, weight, bias)
    return entropy(logits), logits.detach()


def read_first(x, weight, bias):
    loss = entropy(F.linear(x, weight, bias))
    return loss / loss.item()


def labels_for(logits):
    return LABELS.clamp(min=0).to(logits.device)[..., None]


def log_probabilities(logits):
    return logits.log_softmax(-1).gather(-1, labels_for(logits))


def preference(x, weight, bias):
    logits = F.linear(x, weight, bias)
    scores = logits[:, :-1].log_softmax(-1).gather(-1, labels_for(x)[:, 1:]).sum((1, 2))
    return -F.logsigmoid(scores[0] - scores[1])


def row_by_row(x, weight, bias):
    logits = F.linear(x, weight, bias) / 0.7
    totals = torch.stack([torch.logsumexp(row, -1) for row in logits])
    return logits.gather(-1, labels_for(x)).squeeze(-1) - totals


def smoothed(x, weight, bias):
    from transformers.trainer_pt_utils import LabelSmoother

    outputs = {"logits": F.linear(x, weight, bias)}
    return LabelSmoother(0.2)(outputs, LABELS.to(x.device), shift_labels=True)


def with_z_loss(x, weight, bias):
    logits = F.linear(x, weight, bias)
    return entropy(logits) + logits.logsumexp(-1).square().mean()


def distilled(x, weight, bias):
    logits = F.linear(x, weight, bias)
    teacher = F.linear(x.detach().sin(), weight.detach().cos())
    terms = F.kl_div((logits / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="none")
    return entropy(logits) + 4 * (terms.sum(-1) * (LABELS >= 0).to(x.device)).mean()


def two_labels(logits):
    return entropy(logits[:, :-1], LABELS[:, 1:]) + 2 * entropy(logits, LABELS.flip(0))


def likelihood(logits, **settings):
    rows = logits[:, 1:].log_softmax(-1).flatten(0, 1)
    return F.nll_loss(rows, LABELS[:, 1:].flatten().to(rows.device), **settings)


def weighted_likelihood(x, weight, bias):
    return likelihood(F.linear(x, weight), weight=bias.detach().abs(), reduction="none")


def with_entropies(logits):
    """As GRPO has them: a few rows at a time, and with no gradient."""
    with torch.no_grad():
        parts = [rows.log_softmax(-1) for rows in logits.flatten(0, 1).split(4)]
        entropies = torch.cat([-(part.exp() * part).sum(-1) for part in parts])
    return log_probabilities(logits), entropies


def of_soft_targets(loss_of):
    def function(x, weight, bias):
        teacher = F.linear(x.detach().sin(), weight.detach().cos()).flatten(0, 1)
        return loss_of(F.linear(x, weight, bias).flatten(0, 1), teacher.softmax(-1))

    return function


def taught(**settings):
    return lambda x, w, _: divergence(x, w, x.sin()[..., :3], w.cos()[:, :3], **settings)


def of_logits(function):
    return lambda x, w, b: function(F.linear(x, w, b))


def turned(logits, **settings):
    return F.cross_entropy(logits[:, 1:].mT, LABELS[:, :-1].to(logits.device), **settings)


ONE, TWO = {"linear_cross_entropy": 1}, {"linear_cross_entropy": 2}
CASES = {
    "plain": (of_logits(entropy), ONE),
    "scaled": (lambda x, w, b: entropy(F.linear(x, w)) / 8, ONE),
    "frozen": (lambda x, w, b: entropy(F.linear(x, w.detach())), ONE),
    "squared": (of_logits(lambda z: entropy(z) ** 2), TWO),
    "two heads": (two_heads, {"linear_cross_entropy": 3}),
    "shifted": (of_logits(lambda z: entropy(z[:, :-1], LABELS[:, 1:])), ONE),
    "last rows": (of_logits(lambda z: entropy(z[1:, ::2], LABELS[1:, ::2])), ONE),
    "one position": (of_logits(lambda z: entropy(z[:, 1, None], LABELS[:, :1])), ONE),
    "time first": (of_logits(lambda z: entropy(z.transpose(0, 1), LABELS.T)), ONE),
    "transposed": (of_logits(turned), ONE),
    "transposed rows": (of_logits(lambda z: turned(z, reduction="none")), ONE),
    "tempered": (of_logits(lambda z: entropy(z / 2)), ONE),
    "capped": (of_logits(lambda z: entropy((z / 3).tanh() * 3)), ONE),
    "log-probabilities": (of_logits(log_probabilities), ONE),
    "capped and negated": (of_logits(lambda z: -log_probabilities(-2 * z.tanh() / 0.7)), ONE),
    "preference": (preference, TWO),
    "row by row": (row_by_row, ONE),
    "smoothed": (smoothed, ONE),
    "z-loss": (with_z_loss, TWO),
    "divergence": (taught(reduction="batchmean"), {"linear_kl_div": 1}),
    "of logarithms": (taught(log_target=True, temperature=1), {"linear_kl_div": 1}),
    "distilled": (distilled, ONE | {"linear_kl_div": 1}),
    "two labels": (of_logits(two_labels), TWO),
    "likelihood": (of_logits(likelihood), ONE),
    "weighted likelihood": (weighted_likelihood, ONE),
    "with entropies": (of_logits(with_entropies), ONE),
    "soft targets": (of_soft_targets(F.cross_entropy), {"linear_kl_div": 1}),
    "soft targets by hand": (
        of_soft_targets(lambda z, q: -(q * z.log_softmax(1)).sum(1)),
        {"linear_kl_div": 1},
    ),
    "also penalized": (also_penalized, SPLIT),
    "some classes": (of_logits(lambda z: entropy(z[..., :3], LABELS.clamp(max=2))), SPLIT),
    "repeated rows": (of_logits(lambda z: entropy(z[:1].expand(2, -1, -1))), SPLIT),
    "hooked": (hooked, ONE),
    "compressed": (compressed, SPLIT),
    "overwritten": (overwritten, ONE),
    "returned": (returned, ONE),
    "read first": (read_first, TWO),
}


def entropies():
    return {
        name: n for name, n in wholeop.metrics().composites.items() if re.search("entropy|kl", name)
    }


@pytest.mark.parametrize("name", CASES)
def test_they_fuse_unless_another_op_needs_the_logits(name):
    function, expected = CASES[name]
    assert_parity(function, sample(2, 3, 4), sample(5, 4), sample(5))
    assert entropies() == expected
    assert not wholeop.metrics().composites.keys() & {"log_softmax", "softmax", "logsumexp"}


@pytest.mark.parametrize(
    "name", ["capped", "row by row", "smoothed", "distilled", "with entropies", "soft targets"]
)
def test_their_decompositions(name):
    with wholeop.options(kernels=False):
        assert_parity(CASES[name][0], sample(2, 3, 4), sample(5, 4), sample(5))


def read_likelihood(logits):
    loss = likelihood(logits)
    return loss / loss.item()


def entropy_bonus(logits):
    return entropy(logits) - (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


def reverse_divergence(logits):
    teacher = logits.detach().sin().log_softmax(-1)
    return F.kl_div(teacher, logits.log_softmax(-1), reduction="sum", log_target=True)


@pytest.mark.parametrize("loss_of", [read_likelihood, entropy_bonus, reverse_divergence])
def test_losses_that_need_their_logits_stay_right(loss_of):
    assert_parity(of_logits(loss_of), sample(2, 3, 4), sample(5, 4), sample(5))
    assert wholeop.metrics().composites["log_softmax_backward"] > 0


@pytest.mark.compiled
def test_a_temperature_that_keeps_changing_stops_costing_compiles():
    x, weight = sample(2, 3, 2), sample(11, 2)
    for step in range(20):
        wholeop.reset_metrics()
        assert_parity(lambda x, w, step=step: entropy(F.linear(x, w) / (2 + step)), x, weight)
    assert wholeop.metrics().compiles == 0


def test_a_gather_still_checks_its_indices():
    x, weight = sample(3, 4).to(DEVICE), sample(5, 4).to(DEVICE)
    picked = (x @ weight.T).log_softmax(1).gather(1, x[:, :1].clamp(-1, -1).long())
    with pytest.raises(RuntimeError, match="index -1 is out of range for 5"):
        picked.cpu()


def test_evaluation_fuses_too():
    assert_parity(CASES["plain"][0], sample(2, 3, 4), sample(5, 4), sample(5), differentiate=False)
    assert entropies() == {"linear_cross_entropy": 1}


def test_they_fuse_across_the_casts_of_autocast():
    def function(x, weight, bias):
        with torch.autocast(x.device.type, torch.bfloat16):
            return entropy(F.linear(x, weight, bias).float())

    assert_parity(function, sample(2, 3, 4), sample(5, 4), sample(5), rtol=2**-7, atol=2**-8)
    assert entropies() == {"linear_cross_entropy": 1}


def test_the_fused_op_still_checks_its_labels():
    x, weight = sample(3, 4).to(DEVICE), sample(5, 4).to(DEVICE)
    loss = F.cross_entropy(x @ weight.T, x[:, 0].clamp(5, 6).long())
    with pytest.raises(IndexError, match=r"linear_cross_entropy: index \d is out of range for 5"):
        loss.item()


def test_leaving_cross_entropy_out_gives_its_two_halves():
    with wholeop.options(composites="-cross_entropy"):
        text = wholeop.stablehlo(entropy(sample(2, 3, 5).to(DEVICE)))
    assert composites(text) == ["log_softmax", "nll_loss"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_has_a_second_derivative(reduction):
    def gradient(logits, weight):
        labels = LABELS.flatten().to(logits.device)
        settings = {"reduction": reduction, "label_smoothing": 0.2}
        loss = F.cross_entropy(logits, labels, weight.detach().abs(), **settings)
        return torch.autograd.grad(loss.square().sum(), logits, create_graph=True)

    assert_parity(gradient, sample(6, 5), sample(5))


def test_cross_entropy_under_function_transforms():
    def transformed(logits):
        labels = LABELS.to(logits.device)
        function = lambda x: F.cross_entropy(x, labels[0])  # noqa: E731
        with torch.autograd.forward_ad.dual_level():
            dual = function(torch.autograd.forward_ad.make_dual(logits[0], logits[1]))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        with torch.inference_mode():
            inferred = function(logits[0])
        return torch.vmap(torch.func.grad(function))(logits), tangent, inferred.clone()

    assert_parity(transformed, sample(2, 3, 5), differentiate=False)
