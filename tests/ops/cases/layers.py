"""Activations, recurrent cells, losses, bags of embeddings and distances."""

import torch
import torch.nn.functional as F

from cases import INTEGERS, MASK, SPECIAL

KINKS = torch.tensor([-3.0, -1.0, 0.0, 1.0, 3.0, 6.0, -0.3, 2.2, -90.0, 90.0])
PIXEL_LABELS = torch.tensor([[[0, 2], [-100, 1]], [[2, 2], [1, 0]]])
LABEL_LISTS = torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 0], [1, 1, 2, 0]])
WORDS = torch.tensor([4, 0, 0, 2, 4, 0, 1])
ACTIVATIONS = (
    F.elu,
    F.selu,
    F.relu6,
    F.hardtanh,
    F.leaky_relu,
    F.softplus,
    F.hardsigmoid,
    F.hardswish,
    F.hardshrink,
    F.softshrink,
    F.mish,
    F.logsigmoid,
    F.rrelu,
    lambda x: F.threshold(x, 1, -2),
    lambda x: F.softplus(x, 2, 3),
    lambda x: F.celu(x * 1, 0.7, inplace=True),
)


def activations(x):
    return [function(x) for function in ACTIVATIONS]


def cells(x, h, w, b):
    return [
        *torch.lstm_cell(x, (h, x), w, w.flip(0), b, b * 2),
        torch.gru_cell(x, h, w[:9], w[3:], b[:9], b[3:]),
    ]


def recurrent_layers(x, h, w, b):
    def layer(run, gates, state):
        weights = [w[:gates], w[-gates:].flip(0), b[:gates], b[-gates:] * 2]
        return run(x, state, weights * 2, True, 1, 0.0, True, True, False)

    narrow = [w, w[:, :2].flip(0), b, b * 2, w[:2]]
    return [
        *layer(torch.lstm, 12, (h, -h)),
        *layer(torch.gru, 9, h),
        *layer(torch.rnn_tanh, 3, h),
        *torch.lstm(x, (h[:1, :, :2], h[1:]), narrow, True, 1, 0.0, True, False, False),
    ]


def pointwise_losses(x, y):
    p, weight = y.detach().sigmoid(), y.detach().abs()
    return [
        F.smooth_l1_loss(x, y, beta=0.7),
        F.soft_margin_loss(x, y.detach().sign()),
        F.huber_loss(x, y, reduction="none", delta=0.7),
        F.binary_cross_entropy(x.sigmoid(), p, weight, reduction="sum"),
        F.binary_cross_entropy_with_logits(x, p, weight, pos_weight=p[0]),
    ]


def margin_losses(x, labels):
    return [
        F.multi_margin_loss(x, labels[:, 1], reduction="none"),
        F.multi_margin_loss(x, labels[:, 3], p=2, margin=0.5, weight=x[0].detach()),
        F.multilabel_margin_loss(x, labels),
    ]


def bags(words, table, weights):
    starts = torch.tensor([0, 3, 3, 5], device=words.device)
    return [
        F.embedding_bag(words, table, starts, mode="max", padding_idx=2),
        F.embedding_bag(words, table, starts, mode="mean", scale_grad_by_freq=True, padding_idx=1),
        F.embedding_bag(words, table, starts, mode="sum", per_sample_weights=weights),
    ]


def dense_bag_gradient(words, table):
    starts = torch.tensor([0, 3, 7], device=words.device)
    y, *rest = torch.embedding_bag(table, words, starts, mode=1, include_last_offset=True)
    return torch.ops.aten._embedding_bag_dense_backward(y, words, *rest, 5, False, 1, None)


def with_gradient(function):
    """For large cases, and ops that eager lacks in half precision or crashes in on bad shapes."""

    def call(x, *others):
        x = x.detach().requires_grad_()
        outputs = function(x, *others)
        gradients = [torch.autograd.grad((y * y).sum(), x, retain_graph=True)[0] for y in outputs]
        return [y.detach() for y in outputs] + gradients

    return call


def segments(x, lengths):
    return [
        torch.segment_reduce(x, kind, **runs, axis=1, initial=0.5)
        for kind in ("sum", "mean", "prod", "max")
        for runs in ({"lengths": lengths}, {"offsets": lengths.cumsum(1)})
    ]


def distances(x, y):
    orders = (0, 0.5, 1, 2, 3, float("inf"))
    return [torch.cdist(y, x, p) for p in orders] + [F.pdist(x), F.pdist(x, 1.5)]


def ctc_losses(x, labels):
    rows = F.ctc_loss(x.log_softmax(2), labels, [6, 2, 4], [2, 0, 4], zero_infinity=True)
    joined = F.ctc_loss(x.log_softmax(2), labels[2], [0, 3, 6], [0, 1, 3], 3, reduction="none")
    return [rows, joined]


def masked_softmaxes(x, mask):
    whole = torch._masked_softmax(x, ~mask.expand_as(x), 2, 2)
    return [whole, torch._masked_softmax(x.detach().view(3, 1, 4, 4), ~mask, 3, 1) + x.sum()]


DIFFERENTIABLE = {
    "nll_loss2d": (
        lambda x, t, w: [F.nll_loss(x, t, w.detach().abs()), F.nll_loss(x, t, reduction="none")],
        (2, 3, 2, 2),
        PIXEL_LABELS,
        (3,),
    ),
    "gated_activations": (lambda x, w: [F.glu(x, 0), F.glu(x), F.prelu(x, w)], (2, 3, 4), (3,)),
    "embedding_bag": (bags, WORDS, (5, 3), (7,)),
}

FORWARD = {
    "pointwise_losses": (with_gradient(pointwise_losses), (3, 4), (3, 4)),
    "activations": (with_gradient(activations), KINKS),
    "recurrent_cells": (with_gradient(cells), (2, 3), (2, 3), (12, 3), (12,)),
    "recurrent_layers": (with_gradient(recurrent_layers), (4, 2, 3), (2, 2, 3), (12, 3), (12,)),
    "special_activations": (activations, SPECIAL),
    "sure_binary_cross_entropy": (
        with_gradient(
            lambda p: [F.binary_cross_entropy(p, p.detach().sort()[0], reduction="none")]
        ),
        torch.tensor([1.0, 0.0, 0.0, 1.0]),
    ),
    "margin_losses": (with_gradient(margin_losses), (3, 4), LABEL_LISTS),
    "ctc_loss": (
        with_gradient(ctc_losses),
        (6, 3, 4),
        torch.tensor([[1, 1, -100, -100], [9] * 4, [1, 1, 2, 2]]),
    ),
    "distances": (with_gradient(distances), (4, 3), (2, 5, 3)),
    "segment_reduce": (
        with_gradient(segments),
        INTEGERS[:2].float(),
        torch.tensor([[1, 0, 3], [0, 2, 2]]),
    ),
    "masked_softmax": (with_gradient(masked_softmaxes), (4, 1, 3, 4), MASK),
    "embedding_bag_dense": (dense_bag_gradient, WORDS, (5, 3)),
    "embedding_renorm": (lambda i, w: F.embedding(i, w.detach() * 1, max_norm=1.2), WORDS, (5, 3)),
}
