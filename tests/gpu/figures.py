"""XLA's memory figures for a step on an H100. Run alone, it prints them, and compiles an example
of every composite.
"""

import sys

import torch

import wholeop
from gpu import h100, steps
from wholeop._bringup import examples
from wholeop._catalogue import selecting


def placed(family, size):
    """A model whose weights are never touched, so it costs no memory."""
    with torch.device("meta"):
        model = steps.model(family, size)
    model.to_empty(device="cpu").tie_weights()
    return model.to("wholeop")


def compiled_step(model, rows, length, shard=lambda tokens: tokens):
    """The second, since the first also makes the optimizer's state."""
    step, tokens = steps.Step(model), torch.zeros(rows, length, dtype=torch.long)
    step(shard(tokens.to("wholeop")))
    h100.engine().uploads.clear()
    h100.engine().downloads = 0
    wholeop.reset_metrics()
    step(shard(tokens.to("wholeop")))
    return h100.engine().last()


def print_memory():
    print(
        "| Tokens in a row | State and gradients | Temporaries | Peak |\n| --- | --- | --- | --- |"
    )
    for length in (2048, 4096, 8192, 16_384):
        step = compiled_step(placed("llama", "1B"), 2, length)
        temporaries = step.memory.temp_size_in_bytes
        sizes = (step.peak - temporaries, temporaries, step.peak)
        print(f"| {length:,} |", *(f"{size / 2**30:.1f} GiB |" for size in sizes), flush=True)


def failures_among_composites():
    names = sorted(selecting.COMPOSITES - {"mm"})
    failures = []
    for name in names:
        try:
            h100.compile_module(examples.of(name)[0].module())
        except RuntimeError as error:
            failures.append(name)
            print(f"{name}: {error}", flush=True)
    print(f"{len(names) - len(failures)} of {len(names)} composites compile for an H100")
    return failures


if __name__ == "__main__":
    h100.install()
    print_memory()
    sys.exit(bool(failures_among_composites()))
