"""Rows that are picked from one table and added to another, as in message passing."""

import pytest
import torch
from torch.profiler import profile

import wholeop
from support import DEVICE, assert_parity, sample

pytestmark = pytest.mark.interpreted


def spread(index, like):
    return index.view(-1, *[1] * (like.dim() - 1)).expand(len(index), *like.shape[1:])


PICK = {
    "index_select": lambda x, index: x.index_select(0, index),
    "index": lambda x, index: x[index - len(x)],
    "gather": lambda x, index: x.gather(0, spread(index, x)),
}
ADD = {
    "index_add": lambda x, index, rows: x.index_add(-x.dim(), index, rows),
    "index_put": lambda x, index, rows: x.index_put((index - len(x),), rows, accumulate=True),
    "scatter_add": lambda x, index, rows: x.scatter_add(0, spread(index, x), rows),
}


@pytest.mark.parametrize("row", [(), (19,), (4, 8)], ids=str)
@pytest.mark.parametrize("add", ADD)
@pytest.mark.parametrize("pick", PICK)
def test_messages(pick, add, row):
    def passes(x, y, sources, targets):
        kept = PICK[pick](x, targets)
        return (
            ADD[add](y, targets, PICK[pick](x, sources)),
            ADD[add](y, targets, kept),
            ADD[add](x, sources, PICK[pick](x, targets)),
            kept,
        )

    edges = torch.randint(50, (60,)), torch.randint(30, (60,))
    assert_parity(passes, sample(50, *row), sample(30, *row), *edges)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: x.index_add(0, b, x[a], alpha=-2),
        lambda x, a, b: x.index_add(1, b, x.index_select(1, a)),
        lambda x, a, b: x.index_add(0, b[::2], x.T[a[::2]]),
        lambda x, a, b: x.T.index_add(0, b, x[a]),
        lambda x, a, b: x.index_add(0, b, x[a].view(8, 12).T),
        lambda x, a, b: x.view(16, 4).index_add(0, torch.cat([a, b]), x[a].view(24, 4)),
        lambda x, a, b: x.index_add(0, b, x[:1].expand(12, 8)),
        lambda x, a, b: x.index_add(0, b[:0], x[a[:0]]),
        lambda x, a, b: x.index_add(0, b[0], x.index_select(0, a[0])),
        lambda x, a, b: x.index_add(0, b.int(), x.index_select(0, a.int())),
        lambda x, a, b: x.scatter_add(0, (b[:, None] + a[:8]) % 8, x[a]),
        lambda x, a, b: x.scatter_add(0, b[:8].expand(12, 8), x[a]),
        lambda x, a, b: x.scatter_add(0, spread(b, x)[:5, :3], x[a].detach()),
        lambda x, a, b: x.scatter_add(0, spread(b, x)[::2], x[a[:6]]),
        lambda x, a, b: x.index_add(0, b, x.gather(0, (b[:, None] + a[:8]) % 8)),
        lambda x, a, b: x.index_put((b,), x[a[:1]], accumulate=True),
        lambda x, a, b: x.index_put((b.view(3, 4),), x[a.view(3, 4)], accumulate=True),
    ],
)
def test_other_forms(function):
    assert_parity(function, sample(8, 8), *torch.randint(8, (2, 12)))


def messages(x, sources, targets):
    return torch.zeros_like(x).index_add(0, targets, x.index_select(0, sources))


def test_messages_are_never_stored_and_both_ops_are_counted():
    inputs = sample(50, 8), *torch.randint(50, (2, 400))
    result = messages(*(each.to(DEVICE) for each in inputs))
    with profile() as seen:
        found = result.cpu()
    torch.testing.assert_close(found, messages(*inputs))
    names = {event.name for event in seen.events()}
    assert "wholeop::run" in names
    assert not names & {"aten::index_select", "aten::index_add", "aten::index_add_"}
    assert {"index_select", "index_add"} <= wholeop.metrics().composites.keys()


@pytest.mark.parametrize("count", [1, 2, 7])
def test_any_number_of_threads_gives_eagers_bits(count, set_threads):
    inputs = sample(301, 40), *torch.randint(301, (2, 9000))
    set_threads(count)
    found = messages(*(each.to(DEVICE) for each in inputs)).cpu()
    assert torch.equal(found, messages(*inputs))


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("is_computed", [False, True])
def test_an_index_out_of_range_is_refused(side, is_computed):
    edges = torch.randint(50, (2, 400))
    edges[side, 77] = 10**6
    edges = edges.float().to(DEVICE).round().long() if is_computed else edges.to(DEVICE)
    with pytest.raises((IndexError, RuntimeError), match="1000000"):
        messages(sample(50, 8).to(DEVICE), *edges).cpu()
