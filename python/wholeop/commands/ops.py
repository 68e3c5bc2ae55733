"""List the composites, or show one with its decomposition."""

import argparse
import json

from wholeop._bringup import examples, specification_page
from wholeop._catalogue import selecting, signatures, specification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a composite, or a selection")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument("--spec", action="store_true", help="what the common composites mean")


def perform(arguments: argparse.Namespace) -> None:
    if arguments.name is None and not arguments.json:
        print(specification_page.page() if arguments.spec else signatures.page(), end="")
        return
    entries = {entry["name"]: entry for entry in signatures.entries()}
    name = (arguments.name or "*").removeprefix("composite.")
    try:
        terms = selecting.parse([name], "NAME")
        selecting.require_known(terms, entries, "NAME")
    except ValueError as error:
        arguments.parser.error(str(error))
    names = [name] if name in entries else sorted(selecting.resolve(terms, entries))
    if arguments.spec:
        if not (specified := [each for each in names if specification.of(each)]):
            arguments.parser.error(f"{name} has no specification but its decomposition")
        print(*map(specification_page.entry, specified), sep="\n", end="")
        return
    chosen = [entries[each] | {"decomposition": examples.of(each)[0].module()} for each in names]
    if arguments.json:
        print(json.dumps(chosen[0] if name in entries else chosen, indent=1))
        return
    for entry in chosen:
        print(
            f"composite.{entry['name']}, version {entry['version']}\n"
            f"  signature: {entry['signature']}\n"
            f"  recorded from: {', '.join(entry['aten']) or 'its own signature'}\n"
            f"  kernels: {', '.join(entry['kernels']) or 'none'}\n"
            f"  sharded: {'may run on shards' if entry['splits'] else 'decomposes'}\n"
            f"  decomposition, from {entry['decomposition_from']}, for one use:\n\n"
            f"{entry['decomposition']}"
        )
