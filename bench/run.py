"""Times training steps and each kernel beside eager PyTorch and Inductor, and measures memory."""

import argparse
import os
import platform
from pathlib import Path

import torch

import current
import irregular
import ops
import ranks
import reports
import varying
import warm_up


def main() -> None:
    # Imported here, so that the peers' processes never load wholeop.
    import overhead
    from wholeop import _native

    tables = {
        "steps": reports.steps,
        "bfloat16": reports.bfloat16,
        "long": reports.long,
        "current": current.table,
        "irregular": irregular.table,
        "growth": warm_up.growth,
        "warm-up": warm_up.full_depth,
        "shapes": varying.shapes,
        "cache": varying.second_process,
        "ranks": ranks.data_parallel,
        "sharded": ranks.fully_sharded,
        "kernels": reports.kernels,
        "products": reports.products,
        "memory": lambda _: overhead.report_memory(),
        "recording": lambda _: overhead.report_recording(),
    }
    # A row may be named alone, and then chooses its tables.
    rows = dict.fromkeys(reports.TIMED, "steps") | dict.fromkeys(ops.OPS, "kernels")
    rows |= dict.fromkeys(irregular.WORKLOADS, "irregular")
    rows |= dict.fromkeys(current.WORKLOADS, "current")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*tables, *rows],
        default=list(tables),
        metavar="NAME",
        help=f"tables ({', '.join(tables)}) and rows ({'; '.join(rows)})",
    )
    parser.add_argument(
        "--chart", type=Path, default=Path("build/speed.svg"), help="where to draw the steps"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    arguments.rows = [name for name in arguments.only if name in rows]
    wanted = set(arguments.only) & tables.keys() or {rows[name] for name in arguments.rows}

    print(
        f"{platform.machine()}, {len(os.sched_getaffinity(0))} threads, "
        f"{_native.active_variant()} kernels, torch {torch.__version__}"
    )
    for name, report in tables.items():
        if name in wanted:
            report(arguments)


if __name__ == "__main__":
    main()
