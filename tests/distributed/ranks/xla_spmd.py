"""A torch_xla script that shards a model over four devices."""

import copy

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn

import wholeop

xr.use_spmd()
assert (xr.global_runtime_device_count(), xr.world_size()) == (4, 1)
mesh = xs.Mesh(range(4), (2, 2), ("data", "model"))
torch.manual_seed(0)
expected = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
model = copy.deepcopy(expected).to("xla")
xs.mark_sharding(model[0].weight, mesh, ("model", None))
xs.mark_sharding(model[2].weight, mesh, (None, 1))
batches = list(torch.randn(4, 6, 4))
loader = pl.MpDeviceLoader(batches, "xla", input_sharding=xs.ShardingSpec(mesh, ("data", None)))
plain, ours = (torch.optim.SGD(each.parameters(), 0.1) for each in (expected, model))
for batch, placed in zip(batches, loader, strict=True):
    assert wholeop.spec_of(placed) == ("data", None)
    expected(batch).square().mean().backward()
    model(placed).square().mean().backward()
    plain.step()
    xm.optimizer_step(ours)
    plain.zero_grad()
    ours.zero_grad()
assert wholeop.spec_of(model[2].weight) == (None, "model")
assert wholeop.metrics().kernels["gelu_backward"] == 4
torch.testing.assert_close([p.cpu() for p in model.parameters()], [*expected.parameters()])
