"""Sorting, statistics, running totals, searching, and reads and writes by index."""

import torch

from cases import INTEGERS, MASK, SPECIAL

# Each row and each column names some place twice.
REPEATS = torch.tensor([[2, 0, 2, 1], [2, 2, 1, 1]])
TIES = torch.stack([SPECIAL, SPECIAL.flip(0), SPECIAL.nan_to_num(1, 1, 1).abs().clamp(max=1)])
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def joined(*results):
    return [tensor for result in results for tensor in result]


def signs(tensors):
    """Comparing values alone would take -0 for 0."""
    return [*tensors, *(1 / x for x in tensors if x.is_floating_point())]


def scatter_reductions(x, index, source):
    return [
        x.scatter_reduce(0, index, source, kind, include_self=include_self)
        for kind in REDUCTIONS
        for include_self in (True, False)
    ]


def searches(x):
    rows = torch.stack([x[1:], x[1:] * 2])
    sorter = torch.arange(9, -1, -1, device=x.device)
    return [
        torch.searchsorted(rows, torch.stack([x, -x]), side="right"),
        torch.searchsorted(x[1:].flip(0), x, sorter=sorter, out_int32=True),
        torch.searchsorted(sorter.flip(0), 2.5),
        torch.bucketize(x, x[2:8]),
        torch.isin(x, x[:5], invert=True),
        torch.isin(x, torch.cat([x[::2]] * 3)),
    ]


def without_dimensions(x):
    i = torch.zeros((), dtype=torch.long, device=x.device)
    return [
        *joined(x.sort(), x.topk(1), x.max(0), x.mode(), x.cummax(0), x.median(0), x.kthvalue(1)),
        *(x.gather(0, i), x.gather(0, i[None]), x.index_select(0, i), x.take(i), x.argmax(0)),
        *(x.scatter_add(0, i, x), x.scatter(0, i, 2), x.index_add(0, i, x), x.cumprod(0)),
    ]


def without_elements(x):
    i = torch.zeros(0, dtype=torch.long, device=x.device)
    return [
        *joined(x.sort(0), x.topk(2)[:1], x.max(1), x.mode(), x.cummin(0)),
        *(x.gather(1, i), x.index_select(1, i), x.scatter_add(0, i, x), x.index_add(0, i, x)),
        *(x.prod(0), x.norm(2, 0), x.logsumexp(0), x.median(), x.argmax(1), x.any(0)),
        x.nonzero_static(size=2),
    ]


DIFFERENTIABLE = {
    "sort": (lambda x: joined(x.sort(0), x.topk(2)[:1], x.max(1), x.min(0, True)), (3, 5)),
    "variance": (
        lambda x: [x.var(1), x.std((0, 2), correction=0), *torch.var_mean(x, 0, keepdim=True)],
        (3, 4, 5),
    ),
    "scatter": (
        lambda x, i, s: [x.scatter(0, i, s), x.scatter(1, i, 0.5)],
        (3, 4),
        REPEATS,
        (2, 4),
    ),
    "masked_scatter": (lambda x, m, s: x.masked_scatter(m, s), (4,), MASK, (2, 5)),
}

FORWARD = {
    "sort_ties": (
        lambda x: signs(joined(x.sort(stable=True), x.sort(stable=True, descending=True))),
        TIES,
    ),
    "sort_other_types": (
        lambda i, m: joined(i.sort(stable=True), m.sort(stable=True)),
        INTEGERS,
        MASK,
    ),
    "topk_special": (
        lambda x: joined(x.topk(4, 0), x.topk(10, 0, False).values[None], x.double().topk(3, 0)),
        SPECIAL[:, None],
    ),
    "extremes_with_places": (lambda x: signs(joined(x.max(1), x.min(1), x.min(0))), TIES),
    "medians": (
        lambda x: [*joined(x.median(1), x.nanmedian(1)), x.median(), x.nanmedian(), x[2].median()],
        TIES,
    ),
    "kthvalue": (lambda x: joined(x.kthvalue(2), x.kthvalue(3, 0, True)), (3, 5)),
    "mode": (lambda i: joined(i.mode(), i.abs().mode(0), (i // 4).mode(1)), INTEGERS),
    "running_extremes": (lambda x: signs(joined(x.cummax(1), x.cummin(1), x.cummax(0))), TIES),
    "running_totals": (lambda x: [x.cumprod(1), x.logcumsumexp(1), x.logcumsumexp(0)], TIES),
    "running_product_in_range": (lambda x: x.cumprod(0), torch.tensor([0.0] + [1e6] * 40)),
    "other_reductions": (
        lambda x: [x.prod(0), x.nansum(1), x.logsumexp(0), x.count_nonzero(), *x.aminmax(dim=0)],
        TIES,
    ),
    "truth_over_dims": (
        lambda m: [m.any((0, 1)), m.byte().all((1,)), m.any(()), m.all(None)],
        MASK,
    ),
    "variance_large_mean": (lambda x: torch.std_mean(x + 1e6, 1), (3, 1000)),
    "scatter_reduce": (scatter_reductions, (3, 4), REPEATS, (2, 4)),
    "scatter_reduce_integers": (scatter_reductions, INTEGERS, REPEATS, -INTEGERS),
    "scatter_with_reduce": (
        lambda x, i: [x.scatter(1, i, 3.0, reduce="multiply"), x.scatter(1, i, x, reduce="add")],
        (3, 4),
        REPEATS,
    ),
    "index_writes": (
        lambda x, i, s: [
            x.index_copy(1, i[0], s),
            x.index_fill(0, i[1] - 3, 2.5),
            x.index_fill(1, i[1], s[0, 0]),
            x.index_reduce(1, i[0], s, "mean", include_self=False),
            x.index_reduce(1, i[0], s, "amax"),
            x.index_put((i[0], i[0]), s[0]),
            x.put(i - 2, s[:2]),
            x.put(i, s[:2], accumulate=True),
            x.take(-i),
        ],
        (3, 4),
        REPEATS,
        (3, 4),
    ),
    "searching": (searches, SPECIAL),
    "histograms": (lambda x: [x.histc(7), x.histc(4, -1, 0.5), (x * 0).histc(3)], (5, 9)),
    "nonzero_static": (
        lambda m: [m.nonzero_static(size=3), m.nonzero_static(size=12, fill_value=7)],
        MASK,
    ),
    "lookups_without_dimensions": (without_dimensions, ()),
    "lookups_without_elements": (without_elements, (0, 3)),
}
