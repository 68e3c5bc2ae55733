"""What the first steps cost, and how that grows with a program's length."""

import os
from argparse import Namespace
from collections.abc import Callable
from unittest import mock

import torch
import transformers

import irregular
from contenders import Contender
from timing import Session, print_head, print_row, workers

WAYS = {"by default": {}, "always compiled": {"WHOLEOP_INTERPRET": "0"}}


def joined(contender: Contender, batches: int) -> irregular.Step:
    def step(_: int) -> object:
        return torch.cat([torch.randn(8, 10).to(contender.device) for _ in range(batches)]).cpu()

    return step


def qwen3(contender: Contender) -> irregular.Step:
    """The sizes of Qwen3-0.6B, on 128 tokens."""
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = transformers.Qwen3ForCausalLM(config)
    batch = lambda _: [torch.randint(config.vocab_size, (1, 128))]  # noqa: E731
    return irregular.training(contender, model, batch, lambda ids: model(ids, labels=ids).loss)


GROWING: dict[str, tuple[Callable[..., irregular.Step], int]] = {
    "lstm, time steps": (irregular.lstm, 100),
    "solver, turns": (irregular.solver, 48),
    "deep, layers": (irregular.deep, 32),
    "cat, batches": (joined, 300),
}


def first_step(session: Session) -> tuple[float, float]:
    """Its seconds, and the MiB that it adds to the peak."""
    before = session.peak_mib()
    return session.time_once(), session.peak_mib() - before


def growth(_: Namespace) -> None:
    columns = (f"{way}, {unit}" for way in WAYS for unit in ("s", "MiB"))
    print_head("The first step of longer programs", "Workload", "Length", *columns)
    for name, (maker, usual) in GROWING.items():
        for length in (usual, 10 * usual):
            cells: list[object] = []
            for environment in WAYS.values():
                with mock.patch.dict(os.environ, environment), workers(["wholeop"]) as started:
                    started["wholeop"](irregular.begin, maker, length)
                    seconds, mib = started["wholeop"](first_step)
                cells += [seconds, f"{mib:,.0f}"]
            print_row(name, f"{length:,}", *cells)


def three_steps(session: Session) -> list[float]:
    return [session.time_once() for _ in range(3)]


def compile_seconds(_: Session) -> float:
    import wholeop

    return wholeop.metrics().compile_seconds


def full_depth(_: Namespace) -> None:
    print_head(
        "Warm-up of Qwen3-0.6B",
        "Contender",
        "Step 1, s",
        "Step 2, s",
        "Step 3, s",
        "Making programs, s",
    )
    runs = [("tuned eager", "", {}), *(("wholeop", *way) for way in WAYS.items())]
    for name, way, environment in runs:
        with mock.patch.dict(os.environ, environment), workers([name]) as started:
            started[name](irregular.begin, qwen3)
            print_row(
                f"{name} {way}".strip(), *started[name](three_steps), started[name](compile_seconds)
            )
