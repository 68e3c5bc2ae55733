"""Each way to spell an idiom, and ways that only look like one. A case is (function, *shapes)."""

import math

import torch
import torch.nn.functional as F

from support import INF

X, ROW, SQUARE = (2, 3, 8), (8,), (8, 8, 8)
HEADS, TABLE, HALF_TABLE = (2, 3, 5, 8), (5, 8), (5, 4)
QKV = [(2, 3, 5, 8), (2, 3, 6, 8), (2, 3, 6, 4)]
SLOPE = math.sqrt(2 / math.pi)
LOWEST = torch.finfo(torch.float32).min


def gelu(x, half=0.5, slope=SLOPE, cubic=0.044715, power=3.0):
    return half * x * (1.0 + torch.tanh(slope * (x + cubic * torch.pow(x, power))))


def rstd(x, dim=-1, power=2):
    return torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-6)


def llama_norm(x, weight):
    wide = x.to(torch.float32)
    return weight * (wide * rstd(wide)).to(x.dtype)


def gemma_norm(x, weight):
    return (x.float() * rstd(x.float()) * (1.0 + weight.float())).type_as(x)


def layer_norm(x, weight, bias):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return weight * ((x - mean) / torch.sqrt(variance + 1e-5)) + bias


def by_variance(x, correction):
    return (x - x.mean(-1, True)) * (x.var(-1, correction=correction, keepdim=True) + 1e-5).rsqrt()


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def rope(x, cos, sin, turn=rotate_half):
    return x * cos.detach() + turn(x) * sin.detach()


def rope_in_parts(a, b, cos, sin):
    cos, sin = cos.detach(), sin.detach()
    return a * cos - b * sin, b * cos + a * sin


def in_pairs(x):
    return x.float().unflatten(-1, (-1, 2))


def rope_of_pairs(pairs, cos, sin):
    return torch.stack(rope_in_parts(pairs[..., 0], pairs[..., 1], cos, sin), -1)


def turned_pairs(x):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((-imaginary, real), -1).flatten(3)


def complex_rope(x, angles, change=lambda turns: turns):
    turns = torch.polar(torch.ones_like(angles.float()), angles.detach().float())
    return (
        torch.view_as_real(torch.view_as_complex(in_pairs(x)) * change(turns)).flatten(3).type_as(x)
    )


def with_sinks(q, k, v, sinks, shift=lambda scores: scores.max(-1, keepdim=True).values):
    scores = q @ k.mT + additive(with_a_hidden_row(q), q, -1e30)
    scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(2, -1, 5, -1)], -1)
    return (scores - shift(scores) if shift else scores).softmax(-1)[..., :-1] @ v


def attention(q, k, v, change=lambda scores: scores, dim=-1):
    return torch.softmax(change(q @ k.transpose(-1, -2)), dim) @ v


def future(like):
    return torch.ones(5, 6, dtype=torch.bool, device=like.device).triu(1)


def with_a_hidden_row(like):
    mask = future(like)
    mask[2] = True
    return mask


def additive(mask, like, value):
    return like.new_zeros(mask.shape).masked_fill(mask, value)


def in_place(scores):
    scores *= 0.3
    scores += additive(future(scores), scores, -1e4)
    return scores.masked_fill_(future(scores).roll(1, 1), -INF)


def over_flat_heads(q, k, v, bias, mask):
    flat = bias.flatten(0, 1).baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3)
    weights = F.softmax(flat.view(2, 3, 5, 6) + mask, -1, dtype=torch.float32).to(q.dtype)
    return torch.bmm(weights.view(6, 5, 6), v.flatten(0, 1))


def in_windows(q, k, v, bias, mask):
    scores = (q @ k.mT + bias).view(2, 2, 3, 5, 6) + mask[None, :, None]
    return scores.view(4, 3, 5, 6).softmax(-1) @ v


SPELLINGS = {
    "gelu": {
        "gpt2": (gelu, X),
        "products": (lambda x: x * (1 + (SLOPE * (x * x * x * 0.044715 + x)).tanh()) / 2, X),
        "factored": (
            lambda x: 0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()),
            X,
        ),
        "erf": (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), X),
        "erf_times": (lambda x: x * ((torch.erf(x * 0.70710678) + 1) * 0.5), X),
        "of_a_product": (lambda x, y: gelu(2 * x * y), X, X),
        "of_a_view": (lambda x: gelu(x.mT[1:, ::2]), X),
        "scalar": (gelu, ()),
    },
    "rms_norm": {
        "llama": (llama_norm, X, ROW),
        "gemma": (gemma_norm, X, ROW),
        "t5": (lambda x, w: w * (x * rstd(x.float())).to(w.dtype), X, ROW),
        "no_weight": (lambda x: rstd(x) * x, X),
        "squares": (lambda x, w: x * torch.rsqrt(1e-5 + (x * x).mean(2, True)) * w, X, ROW),
        "divided": (lambda x, w: w * x / (x.square().mean(-1, True) + 1e-5).sqrt(), X, (1, 1, 8)),
        "power": (lambda x, w: x * torch.pow(x.pow(2).mean(-1, True) + 1e-6, -0.5) * w, X, ROW),
        "reciprocal": (lambda x: x * (1 / torch.sqrt((x**2).mean(-1, True))), X),
        "sum": (lambda x, w: x * torch.rsqrt((x * x).sum(-1, True) / 8 + 1e-2) * w, X, ROW),
        "rescaled": (lambda x: x * torch.rsqrt(x.square().sum(-1, True) + 1e-2) * 8**0.5, X),
        "unsqueezed": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6).unsqueeze(-1), SQUARE),
        "indexed": (lambda x: x / (x.pow(2).mean(-1)[..., None] + 1e-6).sqrt(), X),
        "normalize": (lambda x, w: F.normalize(x, dim=-1) * 8**0.5 * w, X, ROW),
        "floored": (lambda x, w: w * F.normalize(x, dim=-1, eps=2.9) * 8**0.5, X, ROW),
        "in_place": (
            lambda x, w: (x * x.pow(2).mean(-1, True).add_(1e-6).rsqrt_()).mul_(w),
            X,
            ROW,
        ),
        "gated": (lambda x, gate: x * rstd(x) * gate, X, X),
    },
    "layer_norm": {
        "bert": (layer_norm, X, ROW, ROW),
        "variance": (lambda x: by_variance(x, 0), X),
        "weight_only": (lambda x, w: w * by_variance(x.float(), 0).to(x.dtype), X, ROW),
        "bias_only": (lambda x, b: b + by_variance(x, 0), X, ROW),
    },
    "swiglu": {
        "llama": (lambda a, b: F.silu(a) * b, X, X),
        "swapped": (lambda a, b: b * F.silu(a), X, X),
        "sigmoid": (lambda a, b: a * torch.sigmoid(a) * b, X, X),
        "halves": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], X),
        "in_place": (lambda a, b: F.silu(a).mul_(b), X, X),
        "all_in_place": (lambda a, b: F.silu(a + 1, inplace=True).mul_(b), X, X),
        "one_tensor": (lambda x: F.silu(x) * x, X),
    },
    "rope": {
        "llama": (rope, HEADS, TABLE, TABLE),
        "transposed": (lambda x, c, s: rope(x.transpose(1, 2), c, s), (2, 5, 3, 8), TABLE, TABLE),
        "partial": (lambda x, c, s: rope(x[..., :4], c, s), HEADS, HALF_TABLE, HALF_TABLE),
        "widened": (lambda x, c, s: rope(x.float(), c, s).to(x.dtype), HEADS, TABLE, TABLE),
        "interleaved": (
            lambda x, c, s: rope(
                x, c, s, lambda x: torch.stack((-x[:, :, :, 1::2], x[..., ::2]), -1).flatten(-2)
            ),
            *(HEADS, TABLE, TABLE),
        ),
        "selected": (
            lambda x, c, s: rope_of_pairs(in_pairs(x), c, s).type_as(x),
            *(HEADS, HALF_TABLE, HALF_TABLE),
        ),
        "opposite": (
            lambda *x: rope(*x, lambda x: torch.cat((x[..., 4:], -x[..., :4]), -1)),
            HEADS,
            TABLE,
            TABLE,
        ),
        "unbound": (lambda *x: rope(*x, turned_pairs), HEADS, TABLE, TABLE),
        "complex": (complex_rope, HEADS, HALF_TABLE),
        "in_place": (
            lambda x, c, s: (x * c.detach()).add_(rotate_half(x).mul_(s.detach())),
            *(HEADS, TABLE, TABLE),
        ),
        "in_halves": (
            lambda x, c, s: torch.cat(rope_in_parts(*x.chunk(2, -1), c, s), -1),
            *(HEADS, HALF_TABLE, HALF_TABLE),
        ),
        "regrouping": (
            lambda x, c, s: torch.cat(rope_in_parts(x[..., ::2], x[..., 1::2], c, s), -1),
            *(HEADS, HALF_TABLE, HALF_TABLE),
        ),
        "in_pairs": (
            lambda x, c, s: torch.stack(rope_in_parts(x[..., ::2], x[..., 1::2], c, s), -1),
            *(HEADS, HALF_TABLE, HALF_TABLE),
        ),
    },
    "scaled_dot_product_attention": {
        "plain": (attention, *QKV),
        "scaled": (lambda *x: attention(*x, lambda s: s / math.sqrt(8)), *QKV),
        "tensor_scale": (lambda *x: attention(*x, lambda s: s / s.new_full((), 4)), *QKV),
        "capped": (lambda *x: attention(*x, lambda s: (s * 0.3 / 2).tanh() * 2), *QKV),
        "shifted": (
            lambda q, k, v: ((s := q @ k.mT) - s.max(-1, keepdim=True).values).softmax(-1) @ v,
            *QKV,
        ),
        "sinks": (with_sinks, *QKV, (3,)),
        "unshifted_sinks": (lambda *x: with_sinks(*x, shift=None), *QKV, (3,)),
        "matrices": (attention, (5, 8), (6, 8), (6, 4)),
        "batches": (attention, (3, 5, 8), (3, 6, 8), (3, 6, 4)),
        "shared_keys": (attention, QKV[0], (2, 1, 6, 8), (2, 1, 6, 4)),
        "bias": (lambda q, k, v, b: attention(q, k, v, lambda s: b + s * 0.3), *QKV, (3, 1, 6)),
        "in_place": (lambda *x: attention(*x, in_place), *QKV),
        "causal": (lambda *x: attention(*x, lambda s: s.masked_fill(future(s), -INF)), *QKV),
        "where": (lambda *x: attention(*x, lambda s: torch.where(~future(s), s, -1e9)), *QKV),
        "filled_row": (
            lambda *x: attention(*x, lambda s: s.masked_fill(with_a_hidden_row(s), -1e9)),
            *QKV,
        ),
        "masked_row": (
            lambda *x: attention(*x, lambda s: s + additive(with_a_hidden_row(s), s, -1e30)),
            *QKV,
        ),
        "einsum": (
            lambda q, k, v: torch.einsum(
                "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) * 0.3).softmax(-1), v
            ),
            *QKV,
        ),
        "plus_zero": (
            lambda *x: attention(*x, lambda s: (s + 0).masked_fill(future(s), -1e9)),
            *QKV,
        ),
        "bloom": (over_flat_heads, *QKV, (2, 3, 1, 6), (2, 1, 5, 6)),
        "swin": (in_windows, (4, 3, 5, 8), (4, 3, 6, 8), (4, 3, 6, 4), (1, 3, 5, 6), (2, 5, 6)),
    },
}


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def changed_halfway(x):
    x = x + 0
    scale = rstd(x.clone())
    return x.add_(1) * scale


def without_gradient(function, *inputs):
    with torch.no_grad():
        return function(*inputs)


def scaled_without_gradient(scores):
    return without_gradient(scores.mul_, 0.5)


NEAR_MISSES = {
    "gelu_half": (lambda x: gelu(x, half=0.51), X),
    "gelu_slope": (lambda x: gelu(x, slope=0.7979), X),
    "gelu_cubic": (lambda x: gelu(x, cubic=0.0447), X),
    "gelu_power": (lambda x: gelu(x, power=2), X),
    "gelu_of_two": (lambda x, y: 0.5 * x * (1 + torch.erf(y / math.sqrt(2))), X, X),
    "gelu_transposed": (lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)).mT), SQUARE),
    "gelu_minus": (lambda x: 0.5 * x * (1 - torch.erf(x / math.sqrt(2))), X),
    "gelu_alpha": (lambda x: 0.5 * x * torch.add(x.new_ones(()), (x * 0.5**0.5).erf(), alpha=2), X),
    "gelu_detached": (lambda x: 0.5 * x * (1 + torch.erf(x.detach() / math.sqrt(2))), X),
    "norm_axis": (lambda x: x * rstd(x, dim=1), SQUARE),
    "norm_two_axes": (lambda x: x * rstd(x, dim=(1, 2)), SQUARE),
    "norm_dropped_axis": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6), SQUARE),
    "norm_power": (lambda x: x * rstd(x, power=4), X),
    "norm_sum": (lambda x: x * torch.rsqrt(x.pow(2).sum(-1, True) + 1e-6), X),
    "norm_dropped_sum": (lambda x: x * torch.rsqrt(x.pow(2).sum(-1) / 8)[:, None], SQUARE),
    "norm_unit_length": (lambda x: F.normalize(x, dim=-1), X),
    "norm_of_order_one": (lambda x: F.normalize(x, 1, dim=-1) * 8**0.5, X),
    "norm_eps_outside": (lambda x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-2), X),
    "norm_times_root": (lambda x: x * (x.pow(2).mean(-1, True) + 1e-6).sqrt(), X),
    "norm_inverse": (lambda x: rstd(x) / x, X),
    "norm_detached": (lambda x: x * rstd(x).detach(), X),
    "norm_no_grad": (lambda x: x * without_gradient(rstd, x), X),
    "norm_custom_gradient": (lambda x: x * Doubled.apply(rstd(x)), X),
    "norm_mutated": (changed_halfway, X),
    "norm_rounded": (lambda x: x * rstd(x).half().float(), X),
    "norm_unbiased": (lambda x: by_variance(x, 1), X),
    "swiglu_sum": (lambda a, b: F.silu(a) + b, X, X),
    "swiglu_broadcast": (lambda a, b: F.silu(a) * b, X, ROW),
    "swiglu_glu": (lambda a, b: torch.sigmoid(a) * b, X, X),
    "swiglu_steeper": (lambda a, b: a * torch.sigmoid(1.702 * a) * b, X, X),
    "swiglu_detached": (lambda a, b: F.silu(a).detach() * b, X, X),
    "rope_sign": (
        lambda *x: rope(*x, lambda x: torch.cat((x[..., 4:], x[..., :4]), -1)),
        HEADS,
        TABLE,
        TABLE,
    ),
    "rope_conjugate": (lambda *x: complex_rope(*x, torch.conj), HEADS, HALF_TABLE),
    "rope_unswapped": (
        lambda *x: rope(*x, lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1)),
        *(HEADS, TABLE, TABLE),
    ),
    "rope_uneven": (
        lambda *x: rope(*x, lambda x: torch.cat((-x[..., 3:], x[..., :3]), -1)),
        *(HEADS, TABLE, TABLE),
    ),
    "rope_axis": (
        lambda *x: rope(*x, lambda x: torch.cat((-x[:, 4:], x[:, :4]), 1)),
        *(SQUARE, SQUARE, SQUARE),
    ),
    "rope_mixed": (
        lambda *x: rope(*x, lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1)),
        *(HEADS, TABLE, TABLE),
    ),
    "rope_of_two": (
        lambda x, y, c, s: rope(x, c, s, lambda _: rotate_half(y)),
        *(HEADS, HEADS, TABLE, TABLE),
    ),
    "rope_detached": (lambda *x: rope(*x, lambda x: rotate_half(x.detach())), HEADS, TABLE, TABLE),
    "attention_axis": (lambda *x: attention(*x, dim=-2), SQUARE, SQUARE, SQUARE),
    "attention_transposed": (lambda *x: attention(*x, lambda s: s.mT), SQUARE, SQUARE, SQUARE),
    "attention_negative_cap": (lambda *x: attention(*x, lambda s: -s.tanh()), *QKV),
    "attention_other_shift": (lambda *x: with_sinks(*x, shift=lambda s: s * 0.5), *QKV, (3,)),
    "attention_small_fill": (
        lambda *x: attention(*x, lambda s: s.masked_fill(future(s), -1)),
        *QKV,
    ),
    "attention_regrouped": (
        lambda q, k, v: (q @ k.mT).view(2, 3, 10, 3).softmax(-1).view(2, 3, 5, 6) @ v,
        *QKV,
    ),
    "attention_broadcast": (
        lambda q, k, v, b: attention(q[:1], k[:1], v, lambda s: s + b),
        *(*QKV, (2, 1, 5, 6)),
    ),
    "attention_no_grad": (lambda *x: attention(*x, scaled_without_gradient), *QKV),
    "attention_tied_masks": (
        lambda *x: attention(
            *x, lambda s: s.masked_fill(future(s), LOWEST) + additive(~future(s), s, LOWEST)
        ),
        *QKV,
    ),
}
