"""Run a script for torch_xla, Trainer, Accelerate or Lightning on the device."""

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

from wholeop import engine, metrics
from wholeop.commands import notices, scripts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dump", type=Path, metavar="DIR", help="write each program there as .mlir"
    )
    parser.add_argument(
        "--profile", action="store_true", help="print the time of each kernel at the end"
    )
    scripts.add_arguments(parser)


def perform(arguments: argparse.Namespace) -> None:
    scripts.require(arguments.parser, arguments.script)
    if arguments.dump is not None:
        try:
            engine.observers.append(_dumper(arguments.dump))
        except OSError as error:
            arguments.parser.error(f"cannot dump to {arguments.dump}: {error.strerror}")
    try:
        with notices.of_work_elsewhere():
            scripts.run(arguments.script, arguments.arguments)
    finally:
        if arguments.profile:
            print(metrics().profile(), file=sys.stderr)


def _dumper(folder: Path) -> Callable[[str], None]:
    """Numbers the programs in the order in which they compile, passing over files that exist."""
    folder = folder.resolve()  # The script may change directory.
    folder.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)

    def dump(text: str) -> None:
        for number in numbers:
            try:
                with (folder / f"program_{number:04}.mlir").open("x", encoding="utf-8") as file:
                    file.write(text)
            except FileExistsError:
                continue
            return

    return dump
