"""Prints what a user sees of CPU PyTorch and of JAX, before and after wholeop is used.

Usage: neighbours.py FOLDER STEP..., where a step is `look`, `import`, `use` or `fork`.
"""

import functools
import hashlib
import json
import multiprocessing
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

folder = Path(sys.argv[1])


def digest(*tensors):
    data = b"".join(bytes(x.detach().flatten().view(torch.uint8).numpy()) for x in tensors)
    return hashlib.sha256(data).hexdigest()


class Net(nn.Module):
    """Has ops that wholeop watches or takes over above autograd."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def block(self, x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return F.dropout(F.silu(self.layer(x)) * x, 0.25)

    def forward(self, x, labels):
        return F.cross_entropy(checkpoint(self.block, x, use_reentrant=False), labels)


def train(model, batches, device):
    optimizer = torch.optim.AdamW(model.parameters())
    for x, labels in batches:
        with torch.autocast(device):
            loss = model(x.to(device), labels.to(device))
        loss.backward()
        optimizer.step()
    return loss


def torch_settings():
    return {
        "random state": digest(torch.get_rng_state()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "defaults": repr((torch.get_default_dtype(), torch.get_default_device())),
        "modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "autocast": repr((torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))),
        "denormals": ((torch.full((2**17,), 1e-38) / 4).count_nonzero().item(), 5e-324 * 2 > 0),
        "start method": multiprocessing.get_start_method(),
        "ctrl-c": repr(signal.getsignal(signal.SIGINT)),
    }


def torch_results():
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About forking, and about pinning with no accelerator.
        data = TensorDataset(torch.randn(12, 8), torch.randint(8, (12,)))
        model = Net()
        for options in ({"pin_memory": True}, {"num_workers": 1}):
            loss = train(model, DataLoader(data, 4, shuffle=True, **options), "cpu")
        torch.save(model.state_dict(), folder / "model.pt")
        saved = torch.load(folder / "model.pt")
        return {
            "training": digest(loss, *saved.values(), torch.get_rng_state()),
            "printing": repr(loss),
            "data parallel": digest(nn.DataParallel(model.layer)(data[:][0])),
            "graph": type(model.block(data[0][0]).grad_fn).__name__,
        }


def train_beside_a_fork():
    """PyTorch allows this only while autograd has no thread for a device."""
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    child = multiprocessing.get_context("fork").Process(target=weight.sum().backward)
    child.start()
    child.join()
    assert child.exitcode == 0


@functools.cache
def configured_jax():
    import jax

    # JAX refuses this once one of its backends has started.
    jax.config.update("jax_num_cpu_devices", 3)
    jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax


def jax_view():
    jax = configured_jax()
    # XLA's simplifier, which wholeop turns off for itself, makes this less than 1.
    quotient = jax.jit(lambda x: x / 41)(jax.numpy.full(4, 41.0))
    return {
        "config": {k: repr(v).replace(str(folder), "") for k, v in jax.config.values.items()},
        "devices": repr(jax.devices()),
        "results": (quotient.tolist(), str(jax.numpy.arange(2).dtype)),
        "arrays": len(jax.live_arrays()),
        "cached": sorted({path.name.split("-")[0] for path in (folder / "cache").iterdir()}),
    }


def use():
    import wholeop

    with torch.random.fork_rng(devices=[]):
        model, batch = Net().to("wholeop"), (torch.randn(4, 8), torch.randint(8, (4,)))
    train(model, [batch] * 2, "wholeop").item()
    torch.randn(2**17, device="wholeop").bernoulli_(0.5).sum().item()
    assert (torch.tensor([2**40]).to("wholeop") + 1).item() == 2**40 + 1
    assert wholeop.metrics().kernels
    return model


torch.manual_seed(7)
torch.set_num_threads(3)
kept = []
for step in sys.argv[2:]:
    if step == "look":
        print(json.dumps(torch_settings() | torch_results() | jax_view()))
    elif step == "import":
        import wholeop  # noqa: F401
    elif step == "fork":
        train_beside_a_fork()
    else:
        kept.append(use())
