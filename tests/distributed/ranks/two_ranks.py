"""Data-parallel and sharded training across two processes, each with two devices."""

import contextlib
import copy
from unittest import mock

import jobs
import pytest
import small_models
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import wholeop
from support import DEVICE
from wholeop._distributed import world


def replica(rank, **settings):
    model = small_models.llama().to(DEVICE)
    if rank:
        nn.init.zeros_(model.lm_head.weight)  # The wrapper must send rank 0's.
    return model, DistributedDataParallel(model, **settings), small_models.optimizer_for(model)


def train_on_halves(rank, size, **settings):
    model, wrapped, optimizer = replica(rank, **settings)
    data = [ids.chunk(size)[rank] for ids in small_models.batches()]
    losses = small_models.train(wrapped, optimizer, data[:3])
    wholeop.reset_metrics()
    losses += small_models.train(wrapped, optimizer, data[3:])
    metrics = wholeop.metrics()
    assert metrics.compiles == 0
    assert metrics.executions > 14 if jobs.COLLECTIVES_RUN_ALONE else metrics.executions == 14
    assert metrics.kernels["adamw"] == 7 * len(list(model.parameters()))
    assert metrics.kernels["scaled_dot_product_attention_backward"] == 7
    dist.all_reduce(mean := torch.tensor(losses), dist.ReduceOp.SUM)
    small_models.assert_like_eager(model, (mean / size).tolist())


def check_halves_match_one_process(rank, size):
    train_on_halves(rank, size, bucket_cap_mb=0.01)


def check_gradients_as_bucket_views(rank, size):
    train_on_halves(rank, size, gradient_as_bucket_view=True)


def check_sparse_gradients(rank, size):
    eager = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 2))
    model = copy.deepcopy(eager).to(DEVICE)
    batches = torch.tensor([[[1, 1], [2, 5]], [[5, 0], [5, 7]]])
    wrapped = DistributedDataParallel(model)
    for each, data in ((eager, batches), (wrapped, batches[:, rank].to(DEVICE))):
        optimizer = torch.optim.SparseAdam([next(each.parameters())], 0.1)
        for ids in data:
            each.zero_grad()
            each(ids).sin().mean().backward()
            optimizer.step()
    assert_close(model[0].weight.cpu(), eager[0].weight)
    assert_close(model[0].weight.grad.cpu().coalesce(), eager[0].weight.grad.coalesce())


def check_no_sync_accumulates_without_collectives(rank, size):
    model, wrapped, optimizer = replica(rank)
    for batch in small_models.batches(3):
        for i, ids in enumerate(batch.chunk(size)[rank].to(DEVICE).split(1)):
            wholeop.sync()
            with contextlib.nullcontext() if i else wrapped.no_sync():
                loss = wrapped(input_ids=ids, labels=ids).loss
                wholeop.sync()
                wholeop.reset_metrics()
                (loss / 2).backward()
            # Only a backward pass with collectives runs as it ends.
            assert (wholeop.metrics().executions > 0) == bool(i)
            if not jobs.COLLECTIVES_RUN_ALONE:
                assert ("all_reduce" in wholeop.stablehlo(model.lm_head.weight.grad)) == bool(i)
        optimizer.step()
        optimizer.zero_grad()
    small_models.assert_like_eager(model, count=3)


def train_with_refusals(rank, size, **settings):
    """Each fault strikes one rank, in the second of two batches that are accumulated."""
    faults = [None, "label", "memory", None, "kernel", None]
    kinds = {"label": IndexError, "memory": torch.OutOfMemoryError, "kernel": RuntimeError}
    eager = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 3))
    model = copy.deepcopy(eager).to(DEVICE)
    wrapped = DistributedDataParallel(model, **settings)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1) for each in (eager, model)]

    def loss_of(net, x, fault=None):
        logits = net(x)
        labels = (x[:, 0].sigmoid() * 3 + 4 * (fault == "label")).long()
        loss = nn.functional.cross_entropy(logits, labels)
        return loss * (loss.detach().expand(2**45) + 1).sort()[0][0] if fault == "memory" else loss

    for step, fault in enumerate(faults):
        first, second = torch.randn(2, size * 3, 4)
        own = fault if rank == step % size else None
        loss_of(eager, first).backward()
        with wrapped.no_sync():
            loss_of(wrapped, first.chunk(size)[rank].to(DEVICE)).backward()
        if fault is None:
            loss_of(eager, second).backward()
        with contextlib.ExitStack() as stack:
            if fault is not None:
                stack.enter_context(pytest.raises(kinds[fault], match=None if own else "refused"))
            if own == "kernel":
                stack.enter_context(wholeop.kernel("composite.silu")(lambda x: 1 / 0))
            loss_of(wrapped, second.chunk(size)[rank].to(DEVICE), own).backward()
        for optimizer in optimizers if fault is None else ():
            optimizer.step()
            optimizer.zero_grad()
        assert_close(model.state_dict(), eager.state_dict(), check_device=False)


def check_all_ranks_refuse_a_batch_that_one_does(rank, size):
    train_with_refusals(rank, size, bucket_cap_mb=1e-5)


def check_refusals_where_collectives_run_alone(rank, size):
    with mock.patch.object(world.current.cluster, "isolates_collectives", True):
        train_with_refusals(rank, size, gradient_as_bucket_view=True)


class Branches(nn.ModuleList):
    def forward(self, x, branch):
        return self[branch](x)


def check_unused_parameters(rank, size):
    model = Branches(nn.Linear(2, 1) for _ in range(3)).to(DEVICE)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    wrapped(torch.full((1, 2), rank + 1.0).to(DEVICE), rank).sum().backward()
    assert [each.weight.grad.tolist() for each in model[:2]] == [[[0.5, 0.5]], [[1, 1]]]
    assert model[2].weight.grad is None


def check_a_compiled_wrapper_with_buffers(rank, size):
    model = nn.BatchNorm1d(2).to(DEVICE)
    wrapped = torch.compile(DistributedDataParallel(model))
    for _ in range(2):
        (wrapped(torch.randn(4, 2).to(DEVICE)).sum() * (rank + 1)).backward()
    assert model.bias.grad.tolist() == [12, 12]


def check_masks_differ_and_other_random_numbers_do_not(rank, size):
    def is_shared(x):
        dist.all_gather(both := [torch.empty_like(x) for _ in range(size)], x.detach())
        return torch.equal(*both)

    x = torch.ones(1, 1, 16, 16, device=DEVICE, requires_grad=True)
    dropped = nn.functional.dropout(x)
    assert not is_shared(dropped)
    assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    assert not is_shared(nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    assert not is_shared(wholeop.composite("acme.drop")(lambda x: torch.dropout(x, 0.5, True))(x))
    assert is_shared(torch.randn(16, device=DEVICE))


def check_a_mesh_goes_on_after_a_refused_batch(rank, size):
    weight = wholeop.shard(torch.ones(8).to(DEVICE), wholeop.Mesh({"x": 4}), ("x",))
    optimizer = torch.optim.SGD([weight.requires_grad_()], 1)
    with pytest.raises(IndexError):
        weight[(weight.detach() * 9).long()].sum().backward()
    (weight.sum() * (weight.detach().sum().expand(2**45) + 1).sort()[0][0]).backward()
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    weight.sum().backward()
    optimizer.step()
    assert weight.tolist() == [0] * 8


def train_sharded(shape):
    model = small_models.llama().to(DEVICE)
    place = small_models.shard(model, wholeop.Mesh(shape))
    optimizer = small_models.optimizer_for(model)
    losses = small_models.train(model, optimizer, small_models.batches(4), place)
    assert wholeop.metrics().kernels["swiglu_backward"] == 4
    small_models.assert_like_eager(model, losses, count=4)
    return model, optimizer


def check_a_data_mesh(rank, size):
    train_sharded({"data": 2})


def check_a_tensor_parallel_mesh(rank, size):
    train_sharded({"model": 2, "data": 2})


def check_fully_sharded_state_is_saved(rank, size):
    model, optimizer = train_sharded({"fully": 4})
    offsets = [part.offsets for part in wholeop.shards(model.lm_head.weight)]
    assert offsets == [(32 * rank, 0), (32 * rank + 16, 0)]
    if rank == 0:  # What is not split needs no other rank.
        assert (torch.ones(2).to(DEVICE) * 2).tolist() == [2, 2]
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")


def check_saving_in_the_background(rank, size):
    x = wholeop.shard(torch.arange(8).to(DEVICE), wholeop.Mesh({"data": 4}), ["data"])
    group = dist.new_group(backend="gloo")
    writing = dcp.async_save({"x": x}, checkpoint_id="behind", process_group=group)
    assert x.zero_().sum().item() == 0
    writing.result()
    dcp.load({"x": x}, checkpoint_id="behind")
    assert x.tolist() == list(range(8))


def check_a_mesh_that_does_not_fit(rank, size):
    for count in (3, 6):
        with pytest.raises(ValueError, match="does not fit 2 processes with 2 each"):
            wholeop.Mesh({"data": count})
