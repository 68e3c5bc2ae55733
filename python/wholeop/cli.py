"""The ``wholeop`` command."""

import argparse
import itertools
import math
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from wholeop import engine, metrics, signatures, sync
from wholeop._check import Check


def main() -> None:
    parser = argparse.ArgumentParser(prog="wholeop", description="PyTorch through StableHLO.")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="run a script, with torch_xla standing for wholeop")
    run.add_argument("--dump", type=Path, metavar="DIR", help="write each program there as .mlir")
    run.add_argument(
        "--profile", action="store_true", help="print the time of each kernel at the end"
    )
    _add_script(run)
    run.set_defaults(perform=_run, parser=run)

    check = commands.add_parser(
        "check", help="run a script, and compare each kernel with its decomposition"
    )
    check.add_argument(
        "--rtol", type=_tolerance, help="the error allowed, as a share of a result's largest value"
    )
    _add_script(check)
    check.set_defaults(perform=_check, parser=check)

    ops = commands.add_parser("ops", help="list the composites and their signatures")
    ops.set_defaults(perform=lambda _: print(signatures.page(), end=""))

    arguments = parser.parse_args()
    arguments.perform(arguments)


def _add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def _require_script(arguments: argparse.Namespace) -> None:
    if not arguments.script.exists() or arguments.script.is_dir():
        arguments.parser.error(f"there is no script at {arguments.script}")


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def _run(arguments: argparse.Namespace) -> None:
    _require_script(arguments)
    if arguments.dump is not None:
        try:
            engine.observers.append(_dumper(arguments.dump))
        except OSError as error:
            arguments.parser.error(f"cannot dump to {arguments.dump}: {error.strerror}")
    try:
        _run_script(arguments.script, arguments.arguments)
    finally:
        if arguments.profile:
            print(metrics().profile(), file=sys.stderr)


def _check(arguments: argparse.Namespace) -> None:
    _require_script(arguments)
    check = Check(arguments.rtol)
    try:
        # Its tensors stay alive until the work that it left pending has run.
        kept: object = None
        try:
            kept = _run_script(arguments.script, arguments.arguments)
        except SystemExit as exit_:
            if exit_.code:
                raise
            kept = exit_
        sync(wait=True)
        del kept
    finally:
        print(check.table(), flush=True)
    if names := check.disagreeing():
        sys.exit(f"These kernels disagree with their decompositions: {', '.join(names)}")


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


def _run_script(script: Path, arguments: list[str]) -> dict[str, object]:
    # transformers and accelerate take any importable torch_xla for the real one unless told not to.
    os.environ.setdefault("USE_TORCH_XLA", "0")
    sys.argv = [str(script), *arguments]
    sys.path[:1] = [str(script.resolve().parent), str(Path(__file__).with_name("shims"))]
    return runpy.run_path(str(script), run_name="__main__")
