"""Write test vectors for the composites of an export, or for those of the catalogue."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from wholeop import profiles
from wholeop._bringup import catalogue, exports, subjects, vectors
from wholeop._catalogue import selecting
from wholeop._export import folder
from wholeop._export.adapting import Adapter
from wholeop.commands import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", nargs="?", type=Path, metavar="EXPORT")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", required=True)
    check.add_tolerance(parser)
    whole = parser.add_argument_group("without an export")
    whole.add_argument("--ops", metavar="SELECTION", help="only these composites")
    whole.add_argument("--profile", metavar="NAME", help="adapt each module by this profile")
    whole.add_argument("--no-int64", action="store_true", help="do without 64-bit integers")


def perform(arguments: argparse.Namespace) -> None:
    if arguments.export and (arguments.ops or arguments.profile or arguments.no_int64):
        arguments.parser.error("an export says itself which composites it has, and in what form")
    left_out: list[str] = []
    made: Iterator[vectors.Vector]
    try:
        if arguments.export:
            opened = folder.open_folder(arguments.export)
            trials = [exports.Trial(opened, each, arguments.rtol) for each in opened.programs]
            made = (vector for trial in trials for vector in trial.vectors())
        else:
            profile = None if arguments.profile is None else profiles.load(arguments.profile)
            adapter = Adapter(profile, not arguments.no_int64)
            made = catalogue.vectors_of(
                _names(arguments.ops), adapter, arguments.rtol, left_out.append
            )
        entries = vectors.write(arguments.output, made)
    except (OSError, ValueError) as error:
        sys.exit(f"wholeop vectors: {error}")
    for reason in dict.fromkeys(left_out):
        print(f"Left out: {reason}", file=sys.stderr)
    kinds = len({entry["op"] for entry in entries})
    print(f"Wrote {len(entries)} vectors for {kinds} composites to {arguments.output}.")
    if others := sorted({e["op"] for e in entries if e["expected_from"] != subjects.EAGER}):
        print(f"Eager has no values for these, so decompositions gave them: {', '.join(others)}")


def _names(selection: str | None) -> list[str]:
    names = selecting.COMPOSITES - {"mm"}
    terms = selecting.parse(True if selection is None else selection, "--ops")
    selecting.require_known(terms, names, "--ops")
    if not (chosen := selecting.resolve(terms, names)):
        raise ValueError("--ops selects no composite")
    return sorted(chosen)
