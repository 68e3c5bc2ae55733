"""Times training steps on one GPU: eager CUDA, torch.compile and wholeop.

Each has a process of its own, since one that imports wholeop cannot train on CUDA tensors.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

CONTENDERS = ("wholeop", "eager", "torch.compile")
MODELS = ("llama", "experts", "gpt2", "bert", "vit", "resnet50")
WARM_UP, TIMED, ROUNDS = 3, 5, 3

Step = Callable[[], Any]


def prepared(contender: str, name: str, device: str, is_tiny: bool) -> Step:
    """Its batch stays on the device, and it gives the loss unread."""
    import torch

    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import gpu_models

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    task = gpu_models.task(name, is_tiny)
    model = task.model().to(device, memory_format=torch.channels_last).train()
    batch = {key: tensor.to(device) for key, tensor in task.batch().items()}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    casts = model.dtype == torch.float32
    if contender == "torch.compile":
        model.compile()

    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def seconds_for(step: Step, count: int, device: str) -> tuple[float, float]:
    """Also gives the last loss."""
    import torch

    start = time.perf_counter()
    losses = [step() for _ in range(count)]
    last = losses[-1].item()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, last


def timed(step: Step, device: str, on_card: bool) -> dict[str, float]:
    import torch

    if on_card:
        torch.accelerator.reset_peak_memory_stats()
    rounds = [seconds_for(step, TIMED, device) for _ in range(ROUNDS)]
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "step": statistics.median(seconds for seconds, _ in rounds) / TIMED,
        "peak": torch.accelerator.max_memory_allocated() if on_card else on_host,
        "loss": rounds[-1][1],
    }


def measure(contender: str, name: str, rehearses: bool) -> dict[str, float]:
    device = "cpu" if rehearses else "cuda"
    if contender == "wholeop":
        import wholeop

        device = "wholeop"
    step = prepared(contender, name, device, rehearses)
    warm_up, _ = seconds_for(step, WARM_UP, device)
    facts = timed(step, device, not rehearses) | {"warm_up": warm_up}
    if contender == "wholeop":
        print(f"{name}'s kernels:", dict(wholeop.metrics().kernels), file=sys.stderr)
    return facts


def compare(name: str, rehearses: bool) -> bool:
    """Prints a row for each contender, and gives whether all ran."""
    found = {}
    for contender in CONTENDERS:
        command = [sys.executable, __file__, name, "--alone", contender]
        command += ["--rehearse"] * rehearses
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if result.returncode:
            print(f"| {name} | {contender} | failed | | | | |", flush=True)
            continue
        row = found[contender] = json.loads(result.stdout.splitlines()[-1])
        speed = f"{row['step'] / found['wholeop']['step']:.2f}" if "wholeop" in found else ""
        print(
            f"| {name} | {contender} | {1000 * row['step']:.1f} ms | {speed} "
            f"| {row['peak'] / 2**30:.2f} GiB | {row['warm_up']:.0f} s | {row['loss']:.3f} |",
            flush=True,
        )
    return len(found) == len(CONTENDERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--rehearse", action="store_true", help="tiny, with the peers on the CPU")
    parser.add_argument("--alone", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model named {min(unknown)}")
    if arguments.alone:
        print(json.dumps(measure(arguments.alone, arguments.models[0], arguments.rehearse)))
        return
    print("| Model | Contender | Step | Over wholeop's | Peak memory | Warm-up | Last loss |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |", flush=True)
    have_run = [compare(name, arguments.rehearse) for name in arguments.models or MODELS]
    sys.exit(not all(have_run))


if __name__ == "__main__":
    main()
