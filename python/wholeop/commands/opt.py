"""Decompose the composites of any StableHLO module, give them kernels, or adapt them."""

import argparse
import sys
from pathlib import Path

from wholeop import _native, engine, profiles
from wholeop._catalogue import selecting
from wholeop._io import drafts, stablehlo_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="text or a portable artifact; - for stdin")
    parser.add_argument(
        "-o", "--output", metavar="OUT", default="-", help="an artifact if it ends in .mlirbc"
    )
    parser.add_argument("--decompose", metavar="SELECTION", help="inline these composites")
    parser.add_argument("--kernels", metavar="SELECTION", help="call the kernels for these")
    add_platform(parser, "cpu")
    parser.add_argument(
        "--profile", metavar="NAME", help=f"{', '.join(profiles.BUILT_IN)}, or a file of your own"
    )
    parser.add_argument(
        "--no-int64", action="store_true", help="compute with integers of at most 32 bits"
    )
    parser.add_argument(
        "--target-version", metavar="X.Y.Z", help="write a portable artifact of this version"
    )


def add_platform(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--platform",
        type=str.lower,
        choices=_native.targets(),
        default=default,
        help="whose kernels to select; its device need not be here",
    )


def with_selections_joined(argv: list[str]) -> list[str]:
    """argparse would take a selection such as ``-gelu`` for a flag."""
    joined: list[str] = []
    for word in argv:
        is_removal = word.startswith("-") and not word.startswith("--") and word not in ("-", "-o")
        if is_removal and joined[-1:] in (["--decompose"], ["--kernels"]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def perform(arguments: argparse.Namespace) -> None:
    try:
        _convert(arguments)
    except BrokenPipeError:
        raise
    except OSError as error:
        name = arguments.input if error.filename == arguments.input else arguments.output
        sys.exit(f"wholeop opt: {name}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"wholeop opt: {error}")


def read(name: str) -> stablehlo_files.Module:
    if name == "-":
        return stablehlo_files.read_file(sys.stdin.buffer, "<stdin>", is_foreign=True)
    with open(name, "rb") as file:
        return stablehlo_files.read_file(file, name, is_foreign=True)


def _convert(arguments: argparse.Namespace) -> None:
    wanted = arguments.target_version
    version = None if wanted is None else engine.mlir_tools().target_version(wanted)
    profile = None if arguments.profile is None else profiles.load(arguments.profile)
    if profile is not None:
        profile.require_reads(version)
    module = read(arguments.input)
    names = selecting.COMPOSITES | module.parsed.bare_names()

    def selected(option: str) -> set[str]:
        terms = selecting.parse(getattr(arguments, option), f"--{option}")
        selecting.require_known(terms, names, f"--{option}")
        return selecting.resolve(terms, names)

    if arguments.decompose is not None:
        module.parsed.decompose(selected("decompose"))
    if arguments.kernels is not None:
        module.parsed.select_kernels(selected("kernels"), arguments.platform)
    if profile is not None:
        print(profile.apply(module), file=sys.stderr)
    if arguments.no_int64:
        module.parsed.narrow_integers()

    # A name that says text is text, of what that version would hold.
    wants_artifact = arguments.target_version is not None or arguments.output.endswith(".mlirbc")
    data = module.artifact(version) if wants_artifact else module.text().encode()
    if wants_artifact and arguments.output.endswith(".mlir"):
        data = stablehlo_files.read(data, module.name).text().encode()
    if arguments.output == "-":
        sys.stdout.buffer.write(data)
    else:
        drafts.write_file(Path(arguments.output), data)
