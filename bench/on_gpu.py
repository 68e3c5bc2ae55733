"""Times a bfloat16 Llama step on one GPU: eager CUDA, torch.compile and wholeop.

Each has a process of its own, since one that imports wholeop cannot train on CUDA tensors.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

CONTENDERS = ("wholeop", "eager", "torch.compile")
WARM_UP, TIMED, ROUNDS = 3, 5, 3


def measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    import torch

    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from gpu import steps

    device = arguments.device
    if name == "wholeop":
        import wholeop

        device = "wholeop"
    torch.manual_seed(0)
    model = steps.model("llama", arguments.size).to(device)
    tokens = torch.randint(model.config.vocab_size, (arguments.rows, arguments.length))
    if name == "torch.compile":
        model.compile()
    step = steps.Step(model, fused=True)

    def seconds_for(count: int) -> tuple[float, float]:
        start = time.perf_counter()
        losses = [step(tokens) for _ in range(count)]
        last = losses[-1].item()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start, last

    warm_up, _ = seconds_for(WARM_UP)
    on_card = arguments.device == "cuda"
    if on_card:
        torch.accelerator.reset_peak_memory_stats()
    rounds = [seconds_for(TIMED) for _ in range(ROUNDS)]
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    facts = {
        "step": statistics.median(seconds for seconds, _ in rounds) / TIMED,
        "peak": torch.accelerator.max_memory_allocated() if on_card else on_host,
        "warm_up": warm_up,
        "loss": rounds[-1][1],
    }
    if name == "wholeop":
        print("kernels:", dict(wholeop.metrics().kernels), file=sys.stderr)
    return facts


def compare() -> None:
    print(
        "| Contender | Step | Peak memory | Warm-up | Last loss |\n| --- | --- | --- | --- | --- |"
    )
    found = {}
    for name in CONTENDERS:
        command = [sys.executable, *sys.argv, "--alone", name]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if result.returncode:
            print(f"| {name} | failed | | | |", flush=True)
            continue
        row = found[name] = json.loads(result.stdout.splitlines()[-1])
        print(
            f"| {name} | {1000 * row['step']:.1f} ms | {row['peak'] / 2**30:.2f} GiB "
            f"| {row['warm_up']:.0f} s | {row['loss']:.3f} |",
            flush=True,
        )
    if len(found) < len(CONTENDERS):
        sys.exit(1)
    ours, eager, compiled = (found[name] for name in CONTENDERS)
    speed = min(eager["step"], compiled["step"]) / ours["step"]
    print(f"\nSpeed over the faster peer: {speed:.2f} (the target is 1.2)")
    print(f"Share of eager's peak memory: {ours['peak'] / eager['peak']:.0%} (the target is 60%)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="of the peers")
    parser.add_argument("--size", default="1B", help="one of those in tests/gpu/steps.py")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--alone", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.alone:
        print(json.dumps(measure(arguments.alone, arguments)))
    else:
        compare()


if __name__ == "__main__":
    main()
