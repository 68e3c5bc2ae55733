"""Trains under xmp.spawn on eight simulated cards. Rank 0 also compiles for eight H100s.

Its argument is a folder that stands for the machine's root.
"""

import copy
import json
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import wholeop
from gpu import h100, simulated
from wholeop.engine.targets import hardware

sys.path.insert(0, str(Path(wholeop.__file__).parent / "shims"))
import torch_xla.distributed.xla_multiprocessing as xmp

hardware._ROOT = Path(sys.argv[1])
with_collectives = []
simulated.install(1, lambda module, _, replicas: replicas > 1 and with_collectives.append(module))


class Block(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def train(rank):
    torch.distributed.init_process_group("wholeop")
    torch.manual_seed(0)
    alone = Block(16, 16).bfloat16()
    batches = torch.randn(8, 1, 2, 8, 16).bfloat16()
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone).to("wholeop"))
    model(batches[rank].to("wholeop")).float().square().mean().backward()
    alone(batches.flatten(0, 1)).float().square().mean().backward()
    torch.testing.assert_close(model.module.weight.grad.cpu(), alone.weight.grad, rtol=0, atol=0.01)
    facts = {"cards": simulated.joined_with["visible_devices"]}
    if rank == 0:
        (module,) = (each for each in with_collectives if "fmhaSoftmaxBackward" in each)
        hlo = h100.compile_module(module, 8, replicas=8).hlo
        facts["groups"] = sorted(set(re.findall(r"all-reduce.*replica_groups=(\S*),", hlo)))
    (hardware._ROOT / f"{rank}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    xmp.spawn(train)
