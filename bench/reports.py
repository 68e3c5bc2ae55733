"""The tables. A ratio is that contender's time over wholeop's, so above 1 wholeop is faster."""

import functools
import math
import statistics
from argparse import Namespace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import chart
import models
import ops
import yardsticks
from contenders import CONTENDERS, Contender, Run
from timing import Rounds, Session, milliseconds, print_head, print_row, ratio, take_turns, workers

PEERS = ["tuned eager", "tuned Inductor"]
BACKEND = "compile backend"
TRANSFORMERS = ["gpt2", "llama", "minilm", "vit"]
TIMED = [*TRANSFORMERS, "resnet18"]


# A request to a worker is pickled, and so names what it wants.
def step_of(contender: Contender, name: str, bfloat16: bool = False, *sizes: int) -> Run:
    return models.training_step(contender, models.TASKS[name](*sizes), bfloat16)


def op_of(contender: Contender, name: str, dtype: torch.dtype) -> Run:
    return ops.OPS[name](contender, dtype)


def operations_in(session: Session) -> int:
    """Those of products and convolutions as they are written, so masked scores count too."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        session.run()
    return counter.get_total_flops()


def over_best_peer(rounds: Rounds) -> float:
    return min(ratio(rounds, peer) for peer in PEERS)


def chosen(names: list[str], arguments: Namespace) -> list[str]:
    return [name for name in names if not arguments.rows or name in arguments.rows]


def steps(arguments: Namespace) -> None:
    _, *others = CONTENDERS
    print_head("Steps", "Workload", "wholeop, ms", "Best peer", *others, "Share of peak")
    results: dict[str, Rounds] = {}
    firsts, profiles = {}, {}
    for name in chosen(TIMED, arguments):
        with workers(CONTENDERS) as started:
            firsts[name] = {
                key: worker(Session.prepare, step_of, name) for key, worker in started.items()
            }
            rounds = results[name] = take_turns(started, arguments.rounds, peak=yardsticks.peak)
            profiles[name] = started["wholeop"](Session.metrics)
            operations = started["eager"](operations_in)
        share = statistics.median(operations / times["wholeop"] / times["peak"] for times in rounds)
        ratios = (ratio(rounds, other) for other in others)
        print_row(
            name, f"{milliseconds(rounds):,.0f}", over_best_peer(rounds), *ratios, f"{share:.0%}"
        )
    if not results:
        return
    peak = statistics.median(times["peak"] for rounds in results.values() for times in rounds)
    print(f"\nThe peak is {peak / 1e9:.0f} GFLOP/s.")
    if results.keys() >= set(TRANSFORMERS):
        mean = statistics.geometric_mean(over_best_peer(results[name]) for name in TRANSFORMERS)
        print(f"The geometric mean over the best peer on {', '.join(TRANSFORMERS)} is {mean:.2f}.")

    print_head("First step", "Workload", "wholeop, s", "Inductor, s", "Share", f"{BACKEND}, s")
    for name, first in firsts.items():
        part = f"{first['wholeop'] / first['Inductor']:.0%}"
        print_row(name, first["wholeop"], first["Inductor"], part, first[BACKEND])

    print_head("Speed of the compile backend", "Workload", *(f"Over {peer}" for peer in PEERS))
    for name, rounds in results.items():
        speedups = (statistics.median(t[peer] / t[BACKEND] for t in rounds) for peer in PEERS)
        print_row(name, *speedups)
    print_profiles(profiles)

    speeds = {
        name: {key: ratio(rounds, "eager") / ratio(rounds, key) for key in chart.COLOURS}
        for name, rounds in results.items()
    }
    arguments.chart.parent.mkdir(parents=True, exist_ok=True)
    arguments.chart.write_text(chart.draw("Training speed relative to eager PyTorch", speeds))


def print_profiles(profiles: dict[str, Any]) -> None:
    print_head("Profile", "Workload", "Largest kernels, as shares of the time in programs")
    for name, metrics in profiles.items():
        largest = sorted(metrics.kernel_seconds.items(), key=lambda item: -item[1])[:5]
        print_row(
            name,
            ", ".join(f"`{key}` {time / metrics.execution_seconds:.0%}" for key, time in largest),
        )


def bfloat16(arguments: Namespace) -> None:
    others = [*PEERS, BACKEND]
    print_head("Under bfloat16 autocast", "Workload", "wholeop, ms", *others, "float32")
    for name in chosen(TIMED, arguments):
        with workers(["wholeop", *others]) as started, workers(["wholeop"]) as plain:
            for worker in started.values():
                worker(Session.prepare, step_of, name, True)
            plain["wholeop"](Session.prepare, step_of, name)
            rounds = take_turns(started | {"float32": plain["wholeop"]}, arguments.rounds)
        ratios = (ratio(rounds, key) for key in [*others, "float32"])
        print_row(name, f"{milliseconds(rounds):,.0f}", *ratios)


def long(_: Namespace) -> None:
    def peak_mib(name: str, length: int) -> float:
        with workers([name]) as started:
            started[name](Session.prepare, step_of, "long", False, length)
            return started[name](Session.peak_mib)

    print_head(
        "Peak resident memory on long", "Contender", "Tokens", "MiB", "Share of eager's at 4,096"
    )
    eager = peak_mib("eager", 4096)
    print_row("eager", "4,096", f"{eager:,.0f}", "100%")
    for length in (2048, 4096, 8192):
        ours = peak_mib("wholeop", length)
        print_row("wholeop", f"{length:,}", f"{ours:,.0f}", f"{ours / eager:.0%}")


def kernels(arguments: Namespace) -> None:
    others = ["tuned eager", "kernels off"]
    print_head("Kernels", "Op", "float32, ms", *others, "bfloat16, ms", *others)
    with workers(["wholeop", *others]) as started:
        for name in chosen(list(ops.OPS), arguments):
            cells: list[float] = []
            for dtype in (torch.float32, torch.bfloat16):
                for worker in started.values():
                    worker(Session.prepare, op_of, name, dtype)
                rounds = take_turns(started, arguments.rounds)
                cells += [milliseconds(rounds), *(ratio(rounds, other) for other in others)]
            print_row(name, *cells)


def products(arguments: Namespace) -> None:
    rows, depth, columns = ops.PRODUCT
    calls = math.ceil(ops.ELEMENTS_IN_A_RUN / (depth * columns))
    brgemm = functools.partial(yardsticks.brgemm_seconds, *ops.PRODUCT, calls)
    names = {"wholeop": "Our kernel", "kernels off": "XLA's dot", "tuned eager": "ATen's mm"}
    with workers(names) as started:
        for worker in started.values():
            worker(Session.prepare, op_of, "mm", torch.float32)
        rounds = take_turns(started, 3 * arguments.rounds, brgemm=brgemm, peak=yardsticks.peak)
    print_head(f"A product of {rows} x {depth} x {columns}", "Method", "Share of peak")
    operations = 2 * calls * rows * depth * columns
    for key, name in (names | {"brgemm": "Tiled brgemm"}).items():
        print_row(name, f"{statistics.median(operations / t[key] / t['peak'] for t in rounds):.0%}")
