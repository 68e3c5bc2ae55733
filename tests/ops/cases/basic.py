"""What transformers train with: arithmetic, products, norms, losses, indexing and attention."""

import torch
import torch.nn.functional as F

from cases import INTEGERS, MASK, POSITIVE, SPECIAL, WHOLE_NUMBERS, each
from support import INF, NAN

IDS = torch.tensor([[2, 0, 2, 5], [5, 5, 1, 2]])
LABELS = torch.tensor([0, -100, 3, 1, 3])
CAUSAL_MASK = torch.ones(3, 5, dtype=torch.bool).tril()
ROW_MASKED = torch.tensor([[True, False, True, True, False], [False] * 5, [True] * 5])
PADDING = torch.zeros(3, 5).masked_fill(~ROW_MASKED, -1e30)
QKV = [(2, 4, 3, 8), (2, 4, 5, 8), (2, 4, 5, 6)]
attention = F.scaled_dot_product_attention


def batch_norm(training):
    def call(x, weight, bias):
        mean, variance = torch.full_like(weight, 0.2), torch.full_like(weight, 1.5)
        return F.batch_norm(x, mean, variance, weight, bias, training, 0.3), mean, variance

    return call


def assigned(x, subscript, value):
    x = x.clone()
    x[subscript] = value
    return x


def nll_loss(**arguments):
    return lambda x, labels, weight: [
        F.nll_loss(x, labels, weights, reduction=reduction, **arguments)
        for reduction in ("none", "mean", "sum")
        for weights in (None, weight.detach().abs())
    ]


# Checked forward and backward.
DIFFERENTIABLE = {
    "repeat and scatter into slices": (
        lambda x: [
            x.repeat(2, 1, 3),
            x.slice_scatter(x[:, :2] * 2, 1, -3, None, 2),
            x.slice_scatter(x[1:] * 2, 0, 0, -1),
            x.select_scatter(x[0] * 2, 0, -1),
        ],
        (3, 4),
    ),
    "unary": (each("neg", "exp", "expm1", "sin", "cos", "tanh", "sigmoid", "abs", "erf"), (3, 4)),
    "unary_positive": (each("log", "log1p", "sqrt", "rsqrt", "reciprocal"), POSITIVE),
    "rounding": (each("floor", "ceil", "round", "sign"), (3, 4)),
    "binary": (each("add", "sub", "mul", "maximum", "minimum"), (3, 1), (2, 1, 4)),
    "div": (lambda x, y: [x / y, x / 3, 2 / y], (3, 4), POSITIVE),
    "scalars": (lambda x, y: [x + 2, 3 - x, x * 0.5, x.add(y, alpha=-1.5)], (3, 4), (4,)),
    "pow": (lambda x, y: [x**2, x**3, y**0.5, y**-0.5, y**1.7, 2**x, y**x], (3, 4), POSITIVE),
    "clamp": (lambda x: [x.clamp(-0.5, 0.5), x.clamp(min=0), x.clamp_max(0.1)], (3, 4)),
    "lerp": (lambda x, y, w: [x.lerp(y, 0.1), x.lerp(y, 0.9), x.lerp(y, w)], (3, 4), (4,), (3, 4)),
    "addcmul": (lambda x, y, z: torch.addcmul(x, y, z, value=0.3), (3, 4), (4,), (3, 1)),
    "addcdiv": (lambda x, y, z: torch.addcdiv(x, y, z, value=-2), (3, 4), (4,), POSITIVE),
    "where": (lambda m, x, y: [torch.where(m, x, y), torch.where(m, x, 2.0)], MASK, (3, 4), (4,)),
    "masked_fill": (lambda x, m: x.masked_fill(m, -3.0), (2, 3, 4), MASK),
    "gelu": (lambda x: [F.gelu(x), F.gelu(x, approximate="tanh")], (5, 7)),
    "silu": (F.silu, (3, 4)),
    "relu": (F.relu, (3, 4)),
    "softmax": (lambda x: [x.softmax(dim) for dim in (0, 1, -1)], (2, 3, 5)),
    "log_softmax": (lambda x: [x.log_softmax(dim) for dim in (0, 1, -1)], (2, 3, 5)),
    "safe_softmax": (lambda x: torch._safe_softmax(x, 1), (2, 3, 5)),
    "softmax_0d": (lambda x: [x.softmax(0), x.log_softmax(-1)], ()),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (3, 4), w, b), (2, 5, 3, 4), (3, 4), (3, 4)),
    "layer_norm_bare": (lambda x: F.layer_norm(x, (6,), eps=0.1), (5, 6)),
    "layer_norm_bias": (lambda x, b: F.layer_norm(x, (6,), None, b), (5, 6), (6,)),
    "layer_norm_frozen": (lambda x, w: F.layer_norm(x.detach(), (6,), w), (5, 6), (6,)),
    "batch_norm_train": (batch_norm(True), (4, 3, 5), (3,), (3,)),
    "batch_norm_eval": (batch_norm(False), (4, 3, 5), (3,), (3,)),
    "batch_norm_bare": (lambda x: F.batch_norm(x, None, None, training=True), (6, 3)),
    "sum": (lambda x: [x.sum(), x.sum(-1), x.sum((2, 0), keepdim=True)], (2, 3, 4)),
    "mean": (lambda x: [x.mean(), x.mean(1), x.mean((0, -1), keepdim=True)], (2, 3, 4)),
    "extremes": (lambda x: [x.max(), x.min(), x.amax(1), x.amin((0, 2), True)], (2, 3, 4)),
    "cumsum": (lambda x: [x.cumsum(0), x.cumsum(-1)], (3, 40)),
    "norm": (lambda x: [x.norm(), x.norm(1, 0), x.norm(2, 1, True)], (3, 4)),
    "mm": (lambda a, b: [a @ b, b.T @ a.T, a.T @ a, a @ a.T], (3, 4), (4, 5)),
    "bmm": (lambda a, b: [a @ b, b.mT @ a.mT], (2, 3, 4), (2, 4, 5)),
    "mm_empty": (lambda a, b: a @ b, (3, 0), (0, 2)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (3, 5), (3, 4), (4, 5)),
    "baddbmm": (torch.baddbmm, (5,), (2, 3, 4), (2, 4, 5)),
    "nll_loss": (nll_loss(), (5, 4), LABELS, (4,)),
    "nll_loss_ignoring": (nll_loss(ignore_index=3), (5, 4), LABELS.abs() % 4, (4,)),
    "nll_loss_1d": (nll_loss(), (4,), torch.tensor(2), (4,)),
    "nll_loss_all_ignored": (F.nll_loss, (2, 3), torch.tensor([-100, -100])),
    "logsumexp": (lambda x: [x.logsumexp(-1), x.logsumexp((0, 1), True)], (3, 4)),
    "cross_entropy": (F.cross_entropy, (5, 4), LABELS),
    "cross_entropy_smoothed": (
        lambda x, labels, w: F.cross_entropy(x, labels, w.detach().abs(), label_smoothing=0.2),
        (5, 4),
        LABELS,
        (4,),
    ),
    "linear_cross_entropy": (
        lambda x, w, b, labels: F.cross_entropy(F.linear(x, w, b), labels, reduction="none"),
        (5, 3),
        (4, 3),
        (4,),
        LABELS,
    ),
    "mse_loss": (
        lambda x, y: [F.mse_loss(x, y, reduction=how) for how in ("none", "mean", "sum")],
        (3, 4),
        (3, 4),
    ),
    "embedding": (F.embedding, IDS, (6, 3)),
    "embedding_padding": (lambda i, w: F.embedding(i, w, padding_idx=2), IDS.int(), (6, 3)),
    "embedding_frequency": (lambda i, w: F.embedding(i, w, scale_grad_by_freq=True), IDS, (6, 3)),
    "gather": (lambda x, i: [x.gather(0, i), x.T.gather(-1, i)], (6, 7), IDS),
    "scatter_add": (lambda x, i, s: x.scatter_add(0, i, s), (6, 4), IDS, (2, 4)),
    "index_select": (lambda x, i: [x.index_select(d, i[0]) for d in (0, 1)], (6, 6, 2), IDS),
    "index": (
        lambda x, i: [x[i], x[:, i - 6], x[i, :, i[0]], x[:, i, i], x[i.cpu()]],
        (6, 6, 6),
        IDS,
    ),
    "index_put": (
        lambda x, i, v: [x.index_put((i[0],), v, True), x.index_put((i[1, 1:] - 6,), v[0])],
        (6, 3),
        IDS,
        (4, 3),
    ),
    "index_put_mask": (lambda x, m: assigned(x, (slice(None), m), 2.0), (2, 3, 4, 2), MASK),
    "cross_entropy_empty": (F.cross_entropy, (0, 3), LABELS[:0]),
    "cat": (lambda a, b: [torch.cat([a, b], -1), torch.stack([a, a], 1)], (2, 3), (2, 1)),
    "cat_legacy_empty": (lambda a, e: torch.cat([e, a], 1), (2, 3), (0,)),
    "pad": (lambda x: F.pad(x, (1, 2, -1, 1), value=7), (2, 3, 4)),
    "slice": (lambda x: [x[:, 1:], x[::2, -3:-1], x[1], x[:, -1], x[5:], x[:, 1::9]], (3, 5)),
    "flip": (lambda x: x.flip(0, -1), (2, 3, 4)),
    "triangles": (lambda x: [x.tril(), x.triu(1), x.tril(-2)], (2, 3, 4)),
    "conversion": (lambda x: x.double() * 2, (3,)),
    "attention": (attention, *QKV),
    "attention_causal": (lambda *qkv: attention(*qkv, is_causal=True, scale=0.3), *QKV),
    "attention_bool_mask": (attention, *QKV, CAUSAL_MASK),
    "attention_masked_row": (attention, *QKV, ROW_MASKED),
    "attention_bias": (attention, *QKV, (4, 1, 5)),
    "attention_grouped": (
        lambda *qkv: attention(*qkv, enable_gqa=True, is_causal=True),
        (2, 6, 5, 4),
        (2, 2, 5, 4),
        (2, 2, 5, 4),
    ),
    "attention_padding_row": (lambda q, k, v: attention(q, k, k, PADDING.to(q)), *QKV),
    "attention_padding_row_narrow": (lambda *qkv: attention(*qkv, PADDING.to(qkv[0])), *QKV),
    "attention_padding_row_learned": (lambda q, k, m: attention(q, k, k, m), *QKV[:2], PADDING),
    "attention_3d": (attention, (2, 3, 8), (2, 5, 8), (2, 5, 6), ROW_MASKED),
}

# Checked forward only.
FORWARD = {
    "special_unary": (
        each("exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sign", "round", "isnan"),
        SPECIAL,
    ),
    "special_pow": (lambda x: [x**0.5, x**-0.5, x**2, x**0, x**-1], SPECIAL),
    "special_clamp": (lambda x: [x.clamp(-1, 2), x.relu(), x.maximum(-x), x.max()], SPECIAL),
    "nan_times_mask": (lambda x: [x * (x > 0), x * (x > 0).float()], SPECIAL),
    "nan_in_long_maximum": (lambda x: x.max(), torch.cat([torch.ones(9000), SPECIAL[:1]])),
    "addmm_ignores_nan": (lambda c, a: torch.addmm(c * NAN, a, a, beta=0), (3, 3), (3, 3)),
    "comparisons": (each("eq", "ne", "lt", "le", "gt", "ge"), SPECIAL, SPECIAL[:, None]),
    "mixed_comparisons": (lambda i: [i < 2.5, i == 5, i >= i.T[0, 0].float()], INTEGERS),
    "bitwise": (each("bitwise_and", "bitwise_or", "bitwise_xor"), INTEGERS, INTEGERS[0]),
    "logical": (each("logical_and", "logical_or", "logical_xor"), INTEGERS, (3, 4)),
    "negations": (lambda i, m: [~i, ~m, i.logical_not(), -i, i.abs(), i.sign()], INTEGERS, MASK),
    "bool_arithmetic": (lambda m: [m + m[0], m * m[1], m.sum(), m.cumsum(1), m.max()], MASK),
    "promotion": (
        lambda i, x: [i / 2, i * 0.5, i + x, i.exp(), i.byte() + i.char(), x * x[0, 0].double()],
        INTEGERS,
        (3, 4),
    ),
    "large_integers": (lambda i: [i + 2**60 + 1, (i + 2**60) == 2**60], INTEGERS),
    "narrowing": (lambda x: [x.byte(), x.long(), x.bool(), x.bfloat16()], POSITIVE - 3),
    "truth": (lambda m: [m.any(), m.all(), m.any(0), m.all(-1, True), m.byte().any()], MASK),
    "argmax": (lambda i: [i.argmax(), i.argmax(1), i.argmin(0, True)], INTEGERS),
    "argmax_nan": (lambda x: [x.flip(0).argmax(), x.flip(0).argmin()], SPECIAL),
    "other_norms": (lambda x: [x.norm(p) for p in (0, 3, INF, -INF)], (3, 4)),
    "empty": (lambda e: [e.sum(), e.sum(0), e.mean(0), e * 2, e.softmax(1), e.all()], (0, 3)),
    "factories": (
        lambda x: [
            torch.arange(5, device=x.device),
            torch.arange(0.1, 2, 0.3, device=x.device),
            torch.arange(9, 0, -2, dtype=torch.int32, device=x.device),
            x.new_full((2, 2), 1e-3, dtype=torch.float64),
            x.new_ones(3, dtype=torch.bool),
            torch.zeros_like(x),
        ],
        (2,),
    ),
    "exact_division": (lambda x: [(x / 41).long(), (x * 0 + 1)[:41].mean() == 1], WHOLE_NUMBERS),
    "no_regrouping": (lambda x: [(x + 2.0**23) - 2.0**23, (x * 50).exp().log()], POSITIVE),
    "host_scalar_tensor": (lambda x: [x * torch.tensor(2.5), torch.tensor(3) - x], (3,)),
}
