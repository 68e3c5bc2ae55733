"""The ``wholeop`` command."""

import argparse
import os
import sys

from wholeop.commands import check, compare, doctor, ops, opt, report, run, vectors


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="wholeop", description="PyTorch through StableHLO.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (run, compare, opt, report, check, vectors, ops, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(perform=module.perform, parser=command)
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["opt"]:
        argv = opt.with_selections_joined(argv)
    # A report's own flags may follow its script, so the script's come after two dashes.
    end = argv.index("--") if argv[:1] == ["report"] and "--" in argv else len(argv)
    arguments = parser.parse_args(argv[:end], argparse.Namespace(after_dashes=argv[end + 1 :]))
    try:
        arguments.perform(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        if arguments.command in ("run", "check"):
            raise
        # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
