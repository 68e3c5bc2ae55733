"""Runs a user's script in this process."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from wholeop import sync
from wholeop.integrations import lightning_choices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def require(parser: argparse.ArgumentParser, script: Path) -> None:
    if not script.exists() or script.is_dir():
        parser.error(f"there is no script at {script}")


def run(script: Path, arguments: list[str]) -> object:
    # transformers and accelerate take any importable torch_xla for the real one unless told not to.
    os.environ["USE_TORCH_XLA"] = "0"
    sys.argv = [str(script), *arguments]
    sys.path[:1] = [str(script.resolve().parent), str(Path(__file__).parents[1] / "shims")]
    lightning_choices.is_automatic = True
    try:
        return runpy.run_path(str(script), run_name="__main__")
    finally:
        lightning_choices.is_automatic = False


def run_to_the_end(script: Path, arguments: list[str]) -> None:
    """Also runs the work that it leaves pending."""
    try:
        variables = run(script, arguments)
    except SystemExit as exit_:
        if exit_.code:
            raise
        variables = exit_  # Its traceback holds them.
    sync(wait=True)
    del variables
