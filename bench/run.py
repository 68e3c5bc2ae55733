"""Times a training step and each kernel beside eager PyTorch, Inductor and our decomposed path."""

import argparse
import platform

import torch

import timing
from workloads import WORKLOADS


def main() -> None:
    # Imported here, so that the peers' processes never load wholeop.
    import overhead
    from wholeop import _native

    reports = {"memory": overhead.report_memory, "recording": overhead.report_recording}
    everything = [*WORKLOADS, *reports]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, "
        f"{_native.active_variant()} kernels, torch {torch.__version__}"
    )
    if timed := [name for name in arguments.only if name in WORKLOADS]:
        timing.report(timed, arguments.rounds)
    print()
    for name, report in reports.items():
        if name in arguments.only:
            report()


if __name__ == "__main__":
    main()
