"""Find the op that a backend gets wrong in an export or in vectors, or check a script's kernels."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from wholeop._bringup import backends, exports, vectors
from wholeop._export import folder
from wholeop.commands import check_kernels, scripts
from wholeop.commands.report import printable

_MOST_LISTED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tolerance(parser)
    group = parser.add_argument_group("for an export or a folder of vectors")
    backend = group.add_mutually_exclusive_group()
    backend.add_argument("--plugin", metavar="P", help="a PJRT plugin, by its name or its path")
    backend.add_argument(
        "--command", dest="line", metavar="C", help="it is run as C MODULE INPUTS RESULTS"
    )
    group.add_argument("--timeout", type=_amount, default=600.0, metavar="S", help="for one module")
    group.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="for the module that shows a fault"
    )
    parser.add_argument("target", type=Path, help="an export, a folder of vectors, or a script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to a script")


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rtol", type=_amount, help="the error allowed, as a share of a result's largest value"
    )


def perform(arguments: argparse.Namespace) -> None:
    parser, target = arguments.parser, arguments.target
    if not target.is_dir():
        if any(x is not None for x in (arguments.plugin, arguments.line, arguments.output)):
            parser.error(f"those flags are for a folder, and there is none at {target}")
        scripts.require(parser, target)
        check_kernels.perform(target, arguments.arguments, arguments.rtol)
        return
    # Only a script takes the flags that follow it.
    parser.parse_args([*arguments.arguments, "--", str(target)], arguments)
    if arguments.arguments:
        parser.error("give one folder")
    try:
        passes = (
            _check_vectors(arguments)
            if (target / vectors.INDEX).exists()
            else _check_export(arguments)
        )
    except (OSError, ValueError) as error:
        sys.exit(f"wholeop check: {error}")
    if not passes:
        sys.exit(1)


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, up to a million")


@contextlib.contextmanager
def _backend(arguments: argparse.Namespace, version: str | None) -> Iterator[backends.Backend]:
    if arguments.line is not None:
        yield backends.Command(arguments.line, arguments.timeout, version)
    elif arguments.plugin is not None:
        with contextlib.closing(backends.Plugin(arguments.plugin, arguments.timeout)) as plugin:
            yield plugin
    else:
        yield backends.default


def _check_vectors(arguments: argparse.Namespace) -> bool:
    count, failed = 0, 0
    with _backend(arguments, None) as backend:
        for vector in vectors.read(arguments.target, arguments.rtol):
            faults = vector.faults_on(backend)
            count, failed = count + 1, failed + bool(faults)
            if faults:
                _say(f"{vector.entry['name']}: {vector.entry['op']} fails.", faults)
    if not count:
        raise ValueError(f"{arguments.target} has no vectors, so nothing was checked")
    print(f"{count - failed} of {count} vectors pass.")
    return not failed


def _check_export(arguments: argparse.Namespace) -> bool:
    opened, output = folder.open_folder(arguments.target), arguments.output or Path("wholeop-check")
    vectors.require_replaceable(output)
    with _backend(arguments, opened.manifest["stablehlo_version"]) as backend:
        for program in opened.programs:
            trial = exports.Trial(opened, program, arguments.rtol)
            if not trial.is_finite:
                print(f"{program.name}: its sample has NaN, which can hide a fault.")
            finding = trial.on(backend)
            if not finding.passes:
                _explain(program.name, finding, output)
                return False
            print(
                f"{program.name}: its results and its {finding.composites} composites agree.",
                flush=True,
            )
    return True


def _explain(program: str, finding: exports.Finding, output: Path) -> None:
    site, whole = finding.culprit, finding.step_faults[:_MOST_LISTED]
    if site is None or finding.vector is None:
        _say(
            f"{program}: it goes wrong as a whole, though none of its ops does.",
            whole,
        )
        return
    (entry,) = vectors.write(output, [finding.vector])
    lines = [f"from {site.source or 'an unknown line'}, as {site.label}", *finding.faults]
    verdict = "reproduces it" if finding.fails_alone else "has it alone, where it is right"
    lines.append(f"{output / entry['name']}.mlir {verdict}.")
    if names := sorted({each.name for each in finding.later}):
        lines.append(f"Later ops that are wrong too: {len(finding.later)}, of {', '.join(names)}.")
    if not whole:
        lines.append("The program's own results do not show it.")
    _say(f"{program}: {site.name} is the first op that goes wrong.", lines)


def _say(heading: str, details: list[str]) -> None:
    lines = (f"  {line}" for each in details for line in each.splitlines())
    print(*map(printable, (heading, *lines)), sep="\n", flush=True)
