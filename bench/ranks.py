"""Training on several processes and devices, all on loopback."""

import collections
import contextlib
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import models
from contenders import Contender, Run
from timing import (
    SETTLING_TIME,
    Session,
    Worker,
    milliseconds,
    print_head,
    print_row,
    ratio,
    workers,
)

RANKS = 2
DEVICES = 4
ALONE = "No communication"
# Each job's contender, and its backend.
JOBS = {
    "wholeop": ("wholeop", "wholeop"),
    "eager DDP": ("eager", "gloo"),
    "tuned eager DDP": ("tuned eager", "gloo"),
    "Inductor DDP": ("Inductor", "gloo"),
    ALONE: ("wholeop", None),
}


def join(session: Session, backend: str | None, core: int, variables: dict[str, str]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})
    torch.set_num_threads(1)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    if backend is not None:
        torch.distributed.init_process_group(backend)


def replica_step(contender: Contender) -> Run:
    is_replica = torch.distributed.is_initialized()
    return models.training_step(contender, models.llama(), is_replica=is_replica)


def on_all(ranks: list[Worker], method: Callable[..., Any], *arguments: Any) -> list[Any]:
    time.sleep(SETTLING_TIME)
    return [result() for result in [rank.start(method, *arguments) for rank in ranks]]


@contextlib.contextmanager
def job(contender: str, backend: str | None, cores: list[int]) -> Iterator[list[Worker]]:
    from wholeop._distributed import launching

    with launching.loopback_store() as meeting, contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(workers([contender]))[contender] for _ in cores]
        joining = [
            worker.start(join, backend, cores[rank], meeting | launching.variables(rank, RANKS))
            for rank, worker in enumerate(ranks)
        ]
        for joined in joining:
            joined()
        on_all(ranks, Session.prepare, replica_step)
        yield ranks


def data_parallel(arguments: Namespace) -> None:
    _, *others = JOBS
    print_head("Two ranks of one core each", "Workload", "wholeop, ms", *others)
    cores = sorted(os.sched_getaffinity(0))[:RANKS]
    if len(cores) < RANKS:
        print("This needs two cores.")
        return
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(job(*each, cores)) for name, each in JOBS.items()}
        rounds = [
            {name: max(on_all(ranks, Session.time_once)) for name, ranks in jobs.items()}
            for _ in range(arguments.rounds)
        ]
    print_row("llama", f"{milliseconds(rounds):,.0f}", *(ratio(rounds, name) for name in others))


def held_bytes(_: Session) -> tuple[int, int]:
    """Of the parameters and the optimizer's state: in all, and on the device that has the most."""
    import wholeop

    task, mesh = models.llama(length=256), wholeop.Mesh({"fully": DEVICES})
    model = task.model().to("wholeop")
    for parameter in model.parameters():
        wholeop.shard(parameter, mesh, ["fully"])
    optimizer = torch.optim.AdamW(model.parameters())
    for _step in range(2):
        rows = torch.cat([task.batch()["input_ids"] for _row in range(DEVICES)])
        ids = wholeop.shard(rows.to("wholeop"), mesh, ["fully"])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    tensors = [
        *model.parameters(),
        *(x for each in optimizer.state.values() for x in each.values()),
    ]
    held: collections.Counter[int] = collections.Counter()
    for tensor in tensors:
        is_split = not tensor.is_cpu and any(wholeop.spec_of(tensor))
        parts = [each.data for each in wholeop.shards(tensor)] if is_split else [tensor] * DEVICES
        held.update({device: part.nbytes for device, part in enumerate(parts)})
    return sum(tensor.nbytes for tensor in tensors), max(held.values())


def fully_sharded(_: Namespace) -> None:
    print_head("Fully sharded", "Workload", "Devices", "All state, MiB", "Largest share")
    with workers(["wholeop"]) as started:
        total, most = started["wholeop"](held_bytes)
    print_row("llama", DEVICES, total / 2**20, f"{most / total:.1%}")
