"""The ``wholeop`` command."""

import argparse
import itertools
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from wholeop import engine, metrics, signatures


def main() -> None:
    parser = argparse.ArgumentParser(prog="wholeop", description="PyTorch through StableHLO.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script, with torch_xla standing for wholeop")
    run.add_argument("--dump", type=Path, metavar="DIR", help="write each program there as .mlir")
    run.add_argument(
        "--profile", action="store_true", help="print the time of each kernel at the end"
    )
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    commands.add_parser("ops", help="list the composites and their signatures")
    arguments = parser.parse_args()

    if arguments.command == "ops":
        print(signatures.page(), end="")
        return
    if not arguments.script.exists() or arguments.script.is_dir():
        run.error(f"there is no script at {arguments.script}")
    if arguments.dump is not None:
        try:
            engine.observers.append(_dumper(arguments.dump))
        except OSError as error:
            run.error(f"cannot dump to {arguments.dump}: {error.strerror}")
    try:
        _run_script(arguments.script, arguments.arguments)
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


def _run_script(script: Path, arguments: list[str]) -> None:
    # transformers and accelerate take any importable torch_xla for the real one unless told not to.
    os.environ.setdefault("USE_TORCH_XLA", "0")
    sys.argv = [str(script), *arguments]
    sys.path[:1] = [str(script.resolve().parent), str(Path(__file__).with_name("shims"))]
    runpy.run_path(str(script), run_name="__main__")
