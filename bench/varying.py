"""Workloads whose shapes keep changing, and the start of a second process."""

import os
import random
import statistics
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import transformers

import models
from contenders import Contender, Run
from timing import Session, print_head, print_row, seconds, workers

STEPS = 24
NEW_TOKENS = 48


def padded_steps(contender: Contender, multiple: int) -> Run:
    """Each run is an epoch of minilm over batches of 8, padded to their longest."""
    model = models.minilm().model().to(contender.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=contender.fused)
    rng = random.Random(0)

    def epoch() -> None:
        for _ in range(STEPS):
            longest = rng.randrange(24, 128)
            width = -(-longest // multiple) * multiple
            lengths = torch.tensor([longest, *(rng.randrange(8, longest) for _ in range(7))])
            mask = (torch.arange(width) < lengths[:, None]).long()
            batch = torch.randint(1, 30_000, mask.shape) * mask, mask, torch.randint(2, (8,))
            ids, mask, labels = (tensor.to(contender.device) for tensor in batch)
            loss = model(ids, attention_mask=mask, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

    return epoch


def generation(contender: Contender, prompts: int = 1, cache: str | None = None) -> Run:
    """Each run continues prompts of a new length, so that no shape comes twice."""
    model = models.gpt2().model().to(contender.device).eval()
    lengths = iter(range(16, 900, NEW_TOKENS + 1))

    def generate() -> None:
        prompt = torch.randint(50_000, (prompts, next(lengths))).to(contender.device)
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            pad_token_id=0,
            cache_implementation=cache,
        ).tolist()

    return generate


WORKLOADS: dict[str, Callable[[Contender], Run]] = {
    "dynamic padding": partial(padded_steps, multiple=1),
    "padding to multiples of 64": partial(padded_steps, multiple=64),
    "generate": generation,
    "generate, static cache": partial(generation, cache="static"),
    "generate, 8 prompts": partial(generation, prompts=8),
}


def begin(session: Session, name: str) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    session.run = WORKLOADS[name](session.contender)


def shapes(arguments: Namespace) -> None:
    print_head(
        "Changing shapes, as eager's time over ours",
        "Workload",
        "Eager, s",
        "First run",
        "Later runs",
    )
    for name in WORKLOADS:
        with workers(["eager", "wholeop"]) as started:
            for worker in started.values():
                worker(begin, name)
            first, *later = (
                [worker(Session.time_once) for worker in started.values()]
                for _ in range(arguments.rounds + 1)
            )
        print_row(
            name, later[0][0], first[0] / first[1], statistics.median(a / b for a, b in later)
        )


def first_steps(session: Session, name: str) -> tuple[float, float, int]:
    import wholeop

    step = models.training_step(session.contender, models.TASKS[name]())
    total = sum(seconds(step) for _ in range(2))
    return total, wholeop.metrics().compile_seconds, wholeop.metrics().compiles


@mock.patch.dict(os.environ, WHOLEOP_INTERPRET="0")
def second_process(_: Namespace) -> None:
    print_head("The cache on disk", "Workload", "Process", "Two steps, s", "Compile, s", "Compiles")
    for name in ("gpt2", "llama"):
        with tempfile.TemporaryDirectory() as folder:
            for process in ("first", "second"):
                with workers(["wholeop"], program_cache=folder) as started:
                    print_row(name, process, *started["wholeop"](first_steps, name))
