"""Each collective, against the ranks' own tensors. Three ranks show orders that two hide."""

import contextlib
import functools
import re
from unittest import mock

import jobs
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import wholeop
from support import DEVICE, INF, NAN, legalize, sample
from wholeop import engine
from wholeop._distributed import world

COLLECTIVE = re.compile(r"stablehlo\.(all_\w+|reduce_scatter)")
REDUCTIONS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def each_ranks(size, *shape, dtype=torch.float32):
    if dtype.is_complex:
        return list(torch.randn(size, *shape, dtype=dtype))
    return list(sample(size, *shape, dtype=dtype))


def compare(pairs, **tolerances):
    wholeop.sync()
    for actual, expected in pairs:
        assert_close(actual.cpu(), expected, equal_nan=True, **tolerances)


def check_reductions(rank, size):
    pairs = []
    for dtype in (torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool):
        given = each_ranks(size, size, 2, dtype=dtype)
        for place in range(size * dtype.is_floating_point):
            given[place][place, 0] = NAN
        for name, combine in REDUCTIONS.items():
            if name.startswith("B") and dtype.is_floating_point:
                continue
            op, total = getattr(dist.ReduceOp, name), functools.reduce(combine, given)
            x = given[rank].to(DEVICE)
            dist.reduce_scatter_single(part := x.new_empty(2), x.view(-1), op)
            dist.all_reduce(x, op)
            pairs += [(x, total), (part, total[rank])]
    given = each_ranks(size, 4, dtype=torch.complex64)
    dist.all_reduce(mean := given[rank].to(DEVICE), dist.ReduceOp.AVG)
    dist.reduce(rooted := given[rank].to(DEVICE), 1)
    dist.all_reduce(half := torch.full((3,), rank + 0.5).to(DEVICE, torch.bfloat16))
    pairs += [(mean, sum(given) / size), (rooted, sum(given) if rank == 1 else given[rank])]
    compare([*pairs, (half, torch.full((3,), 4.5).bfloat16())])


def moves(group, ranks, given, device=DEVICE):
    place, size = dist.get_rank(group), len(ranks)
    given = [given[rank][:size] for rank in ranks]
    x = given[place].to(device, copy=True)
    dist.all_gather(listed := [torch.empty_like(x) for _ in ranks], x, group)
    dist.all_gather_single(joined := x.new_empty(size * size, x.size(1)), x, group)
    dist.all_to_all_single(swapped := torch.empty_like(x), x, group=group)
    dist.all_to_all(rows := list(torch.empty_like(x)), list(x), group)
    dist.broadcast(x, ranks[-1], group)
    received = torch.stack([each[place] for each in given])
    pairs = [(joined, torch.cat(given)), (swapped, received), (x, given[-1])]
    return [*pairs, *zip(listed, given, strict=True), *zip(rows, received, strict=True)]


def check_moves_keep_every_bit(rank, size):
    pairs = []
    for dtype in (
        torch.float32,
        torch.bfloat16,
        torch.float64,
        torch.int8,
        torch.bool,
        torch.cfloat,
    ):
        given = each_ranks(size, size, 4, dtype=dtype)
        if dtype.is_floating_point:
            # The usual NaN, since any op on bfloat16 may turn another into it.
            given[-1][0] = torch.tensor([-0.0, NAN, INF, 1e-40], dtype=dtype)
        pairs += moves(None, range(size), given)
    wholeop.sync()
    for actual, expected in pairs:
        assert torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))


def check_groups_of_some_ranks(rank, size):
    given = each_ranks(size, size, 2)
    for ranks in ([0, 2], [1]):
        group = dist.new_group(ranks)
        if rank in ranks:
            x = given[rank][: len(ranks)].to(DEVICE)
            dist.reduce_scatter(part := x.new_empty(2), list(x), group=group)
            total = sum(given[each] for each in ranks)[ranks.index(rank)]
            compare([*moves(group, ranks, given), (part, total)])


@contextlib.contextmanager
def new_programs():
    """Gives the text of each that has collectives. Use shapes or dtypes that nothing else has."""
    wholeop.sync()
    texts = []
    engine.observers.append(lambda text: COLLECTIVE.search(text) and texts.append(text))
    try:
        yield texts
        wholeop.sync()
    finally:
        engine.observers.pop()


def check_they_are_ops_of_the_steps_program(rank, size):
    x = torch.ones(size, 7).to(DEVICE).softmax(1)
    with new_programs() as texts:
        wholeop.reset_metrics()
        dist.all_reduce(x)
        dist.reduce_scatter_single(part := x.new_empty(7), x.view(-1))
        moves(None, range(size), [x * part] * size)
    for text in texts:
        legalize(text)
    found = set(COLLECTIVE.findall("".join(texts)))
    assert found == {"all_reduce", "all_gather", "all_to_all", "reduce_scatter"}
    if jobs.COLLECTIVES_RUN_ALONE:
        assert {len(COLLECTIVE.findall(text)) for text in texts} == {1}
    else:
        assert wholeop.metrics().executions == 1


def check_those_that_run_alone_have_one_program_on_all_ranks(rank, size):
    given = [torch.zeros(size, 5), *each_ranks(size - 1, size, 5)]
    with (
        mock.patch.object(world.current.cluster, "isolates_collectives", True),
        new_programs() as texts,
    ):
        # A constant, a pending result and a view.
        x = [
            lambda: torch.zeros(size, 5, device=DEVICE),
            lambda: given[1].to(DEVICE).neg().neg(),
            lambda: given[2].T.contiguous().to(DEVICE).T,
        ][rank]()
        dist.all_reduce(x)
        pairs = moves(None, range(size), given)
    compare([(x, sum(given)), *pairs])
    dist.all_gather_object(everyones := [None] * size, texts)
    assert len(texts) >= 4
    assert everyones == [texts] * size


def check_reduce_scatter_follows_an_op_that_waits_for_late_ranks(rank, size):
    x = torch.ones(size, dtype=torch.int32).to(DEVICE)
    with new_programs() as texts:
        dist.reduce_scatter_single(part := x.new_empty(1), x)
    assert COLLECTIVE.findall("".join(texts)) == ["all_reduce", "reduce_scatter"]
    assert part.item() == size


def check_ranks_may_cut_and_drop_what_they_like(rank, size):
    tensors = [torch.full((4,), 10.0**i * (rank + 1)).to(DEVICE) for i in range(5)]
    for i, tensor in enumerate(tensors):
        # Some operands take longer, so a scheduler would like to take the others first.
        for _ in range(8 * ((i + rank) % 3)):
            tensor.copy_(tensor.flip(0).cumsum(0)[:1])
        dist.all_reduce(tensor)
        if rank == 0 and i == 2:
            tensor.cpu()
    del tensors[rank]
    values = [tensor[0].item() for tensor in (reversed(tensors) if rank else tensors)]
    assert sorted(values) == [6 * 10**i for i in range(5) if i != rank]


def check_views_and_empty_tensors(rank, size):
    given = each_ranks(size, 3, 4)
    x = given[rank].to(DEVICE)
    dist.all_reduce(x.T[1:3], async_op=True).wait()
    dist.all_reduce(x[:0])
    expected = given[rank].clone()
    expected[:, 1:3] = sum(given)[:, 1:3]
    compare([(x, expected)])


def check_cpu_tensors_and_objects(rank, size):
    dist.all_reduce(pending := torch.ones(1).to(DEVICE))
    if rank == 0:  # It waits for the others here, while they wait for it below.
        assert pending.item() == size
    compare(moves(None, range(size), each_ranks(size, size, 2), "cpu"))
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": each} for each in range(size)]


def check_what_goes_through_the_host(rank, size):
    x = torch.tensor([rank + 1.0]).to(DEVICE)
    received = torch.empty_like(x)
    works = [dist.irecv(received, (rank - 1) % size), dist.isend(x, (rank + 1) % size)]
    assert all(work.wait() for work in works)
    assert received.item() == (rank - 1) % size + 1
    gathered = [torch.empty_like(x) for _ in range(size)] if rank == 1 else None
    dist.gather(x, gathered, 1)
    dist.scatter(received, gathered and gathered[::-1], 1)
    assert received.item() == size - rank
    uneven = x.new_empty(size * (rank + 1))
    dist.all_to_all_single(uneven, x.repeat(6), [rank + 1] * size, [1, 2, 3])
    assert uneven.tolist() == [each for each in (1, 2, 3) for _ in range(rank + 1)]


def check_bad_calls_are_refused_and_cost_nothing(rank, size):
    x = torch.ones(2).to(DEVICE)
    with pytest.raises(ValueError, match="needs 6 elements"):
        dist.all_gather_single(x.new_empty(5), x)
    with pytest.raises(ValueError, match="cannot split"):
        dist.all_to_all_single(x.clone(), x)
    with pytest.raises(TypeError, match=r"BAND does not take torch\.float32"):
        dist.all_reduce(x, dist.ReduceOp.BAND)

    @wholeop.composite("acme.talks")
    def talks(x):
        dist.all_reduce(y := x + 1)
        return y

    with pytest.raises(RuntimeError, match="calls a collective"):
        talks(x)
    dist.all_reduce(x)
    assert x.tolist() == [size, size]
