"""Masks of each structure that attention knows, and the two ways to write it with them."""

import torch
import torch.nn.functional as F

LENGTH = 600
LOWEST = torch.finfo(torch.float32).min


def places(like):
    numbers = torch.arange(like.shape[2], device=like.device)
    return numbers[:, None], numbers[None, :]


def window(like, _):
    query, key = places(like)
    return (key <= query) & (key > query - 130)


def by_logic(like, _):
    query, key = places(like)
    return torch.logical_or(key > query, key < query - 9).logical_not().logical_and(key >= 0) * (
        key <= query
    )


def around(like, _):
    query, key = places(like)
    return (query - key).abs() <= 70


def documents(like, labels):
    query, key = places(like)
    return (labels[:, None, :, None] == labels[:, None, None, :]) & (query >= key)


def padded_window(like, labels):
    """The first queries of a sample see no key."""
    return window(like, labels) & (labels > 0)[:, None, None, :]


def scattered(like, labels):
    """A segment comes back after others."""
    return (labels % 2)[:, None, :, None] == (labels % 2)[:, None, None, :]


def by_position(like, labels, spacing=1):
    """Each document counts from a number of its own, which only an int64 holds."""
    positions = torch.arange(like.shape[2], device=like.device) * spacing + 2**40 - labels * 300
    query, key = positions[:, None, :, None], positions[:, None, None, :]
    return (
        (key <= query) & (key > query - 130) & (labels[:, None, :, None] == labels[:, None, None])
    )


def by_spread_position(like, labels):
    return by_position(like, labels, spacing=3)


def by_repeating_position(like, labels):
    positions = (torch.arange(like.shape[2], device=like.device) * 7 + labels) % 250
    return (positions[:, None, :, None] - positions[:, None, None, :]).abs() < 20


def triangles(like, _):
    ones = torch.ones(like.shape[2], like.shape[2], dtype=torch.bool, device=like.device)
    return ~(ones.triu(1) | ones.tril(-200))


MASKS = {
    window: {"window_left": "129", "window_right": "0"},
    by_logic: {"window_left": "9", "window_right": "0"},
    around: {"window_left": "70", "window_right": "70"},
    documents: {"window_right": "0"},
    padded_window: {"window_left": "129", "window_right": "0"},
    scattered: {},
    by_position: {"window_left": "129", "window_right": "0"},
    by_spread_position: {"window_left": "129", "window_right": "0"},
    by_repeating_position: {"window_left": "19", "window_right": "19"},
    triangles: {"window_left": "199", "window_right": "0"},
}


def random_inputs():
    lengths = torch.tensor([[90, 1, 330, 179], [0, 257, 256, 87]])
    labels = torch.stack([torch.arange(4).repeat_interleave(each) for each in lengths])
    return [torch.randn(2, 2, LENGTH, 8) for _ in range(3)] + [labels]


def fused(mask):
    return lambda q, k, v, labels: F.scaled_dot_product_attention(q, k, v, mask(q, labels))


def spelled(mask, softcap=None, hidden=LOWEST):
    def attend(q, k, v, labels, sinks=None):
        scores = q @ k.mT * 0.4
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        zero = torch.zeros((), dtype=q.dtype, device=q.device)
        scores = scores + torch.where(mask(q, labels), zero, hidden)
        if sinks is None:
            return scores.softmax(-1) @ v
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    return attend
