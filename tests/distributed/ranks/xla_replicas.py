"""A torch_xla script that starts two replicas."""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from torch import nn
from torch.testing import assert_close


def collectives(rank):
    x = torch.tensor([[1.0, 2.0]], device="xla").mul(rank + 1).requires_grad_()
    total = xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5)
    assert total.tolist() == [[1.5, 3]]
    assert torch.autograd.grad((total * (rank + 1)).sum(), x)[0].tolist() == [[1.5, 1.5]]
    x = x.detach()
    assert xm.all_gather(x, dim=1).tolist() == [[1, 2, 2, 4]]
    assert xm.reduce_scatter(xm.REDUCE_SUM, x, 1.0, 1, 2).tolist() == [[3 * (rank + 1)]]
    assert xm.all_to_all(x, 1, 0, 2).tolist() == [[rank + 1], [2 * rank + 2]]
    assert xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0], [1]]).tolist() == x.tolist()
    xm.all_reduce(xm.REDUCE_MAX, [x])
    assert x.tolist() == [[2, 4]]
    assert xm.rendezvous("names", b"ab" * rank) == [b"", b"ab"]
    assert xm.mesh_reduce("count", rank + 1, sum) == 3


def between_two(rank):
    x = torch.tensor([1.0, 2.0], device="xla").mul(rank + 1).requires_grad_()
    a, b = x * 2, x + 1
    xm.optimization_barrier_([a, b])
    swapped = xm.collective_permute(a, [[0, 1], [1, 0]])
    forwarded = xm.collective_permute(b.bfloat16(), [[0, 1]])
    assert "stablehlo.collective_permute" in xm.get_stablehlo([swapped])
    (gradient,) = torch.autograd.grad((swapped * (rank + 1) + forwarded).sum(), x)
    assert (
        torch.stack([swapped, forwarded, gradient]).tolist()
        == [
            [[4, 8], [0, 0], [5, 5]],
            [[2, 4], [2, 3], [2, 2]],
        ][rank]
    )

    # Both send first, and one message is more than the store takes at once.
    lengths = [3, 2**20 + 5]
    xm.send(torch.arange(lengths[rank], device="xla"), channel_id=rank)
    received = torch.empty(lengths[1 - rank], dtype=torch.int64, device="xla")
    xm.recv(received, channel_id=1 - rank)
    assert torch.equal(received.cpu(), torch.arange(lengths[1 - rank]))


def training(rank, wrap, step):
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
    batches = torch.randn(10, 6, 4)
    model = copy.deepcopy(expected).to("xla")
    if rank:
        nn.init.zeros_(model[0].weight)
    xm.broadcast_master_param(model)
    wrapped = wrap(model)
    plain, ours = (torch.optim.SGD(each.parameters(), 0.1) for each in (expected, model))
    for batch in batches:
        expected(batch).square().mean().backward()
        wrapped(batch.chunk(2)[rank].to("xla")).square().mean().backward()
        plain.step()
        step(ours)
        plain.zero_grad()
        ours.zero_grad()
    assert_close([p.cpu() for p in model.parameters()], [*expected.parameters()], atol=1e-5, rtol=0)


def main(index, name):
    assert (xr.world_size(), xr.global_ordinal(), xm.is_master_ordinal()) == (2, index, index == 0)
    collectives(index)
    between_two(index)
    training(index, lambda model: model, xm.optimizer_step)
    dist.init_process_group("xla", init_method="xla://")
    training(index, nn.parallel.DistributedDataParallel, lambda optimizer: optimizer.step())
    assert not any(counter.startswith("aten::") for counter in met.counter_names())
    Path(f"{name}{index}").touch()


if __name__ == "__main__":
    torch_xla.launch(main, args=("finished",))
