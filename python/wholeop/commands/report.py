"""Show what becomes of each composite of a script, an export or a module."""

import argparse
import contextlib
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from wholeop import _frames, _metrics, _native, _options
from wholeop._export import folder
from wholeop._io import drafts
from wholeop.commands import opt, report_page, scripts

_Use = tuple[str, list[str], list[str], str, str]
_CAUSES = {
    "sync": "the end of a step",
    "read": "a value was read",
    "loop": "another turn of a loop",
    "size": "the pending graph was too large",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] [--html [FILE]] [-o FILE] [--platform P] TARGET [-- ARGS]"
    parser.add_argument(
        "target", nargs="?", help="a .py script, an export, a module, or - for stdin"
    )
    parser.add_argument("arguments", nargs="*", help="after --, passed on to the script")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument(
        "--html", nargs="?", const="-", metavar="FILE", help="one self-contained page"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="in place of stdout")
    opt.add_platform(parser, None)


def perform(arguments: argparse.Namespace) -> None:
    target, page = arguments.target, arguments.html
    if target is None and page not in (None, "-"):  # --html TARGET
        target, page = page, "-"
    if target is None:
        arguments.parser.error("give a script, an export or a module")
    output = arguments.output or page or "-"
    if output != "-" and Path(output).suffix in (".py", ".mlir", ".mlirbc"):
        arguments.parser.error(f"the report would overwrite {output}. Give the target first.")
    output = output if output == "-" else os.path.abspath(output)  # A script may change directory.

    failure = None
    if target.endswith(".py"):
        scripts.require(arguments.parser, Path(target))
        words = arguments.arguments + arguments.after_dashes
        report, failure = _of_script(Path(target), words, arguments.platform or "")
    else:
        try:
            report = _of_module(target, arguments.platform or "cpu")
        except (OSError, ValueError) as error:
            sys.exit(f"wholeop report: {error}")
    report = {"target": target.encode(errors="replace").decode(), **report}

    if page:
        text = report_page.page(report)
    else:
        text = json.dumps(report, indent=1) + "\n" if arguments.json else _table(report)
    _write(text, output)
    if failure is not None:
        raise failure


def _write(text: str, output: str) -> None:
    if output == "-":
        sys.stdout.buffer.write(text.encode())
        return
    try:
        drafts.write_file(Path(output), text.encode())
    except OSError as error:
        sys.exit(f"wholeop report: {output}: {error.strerror}")


def _of_module(target: str, platform: str) -> dict[str, Any]:
    """As it would run there, under the options in the environment."""
    is_export = os.path.isdir(target)
    programs = folder.open_folder(Path(target)).programs if is_export else []
    found = []
    for module in [each.module for each in programs] or [opt.read(target)]:
        names = module.parsed.bare_names()
        whole = _options.chosen_among("composites", names) - _options.chosen_among(
            "decompose", names
        )
        module.parsed.decompose(names - whole)
        module.parsed.select_kernels(_options.chosen_among("kernels", {*names, "mm"}), platform)
        found.append((module.parsed.uses(), 1))
    return _summary(found) | {"lost": [], "fallbacks": {}, "syncs": []}


def _of_script(
    script: Path, arguments: list[str], platform: str
) -> tuple[dict[str, Any], BaseException | None]:
    """With what ended the script, if it failed. With no platform, for the one that it runs on."""
    programs: dict[int, list[_Use]] = {}
    runs: Counter[int] = Counter()
    syncs: Counter[tuple[str, str]] = Counter()

    def note(program: int, uses: Callable[[], list[_Use]], cause: str) -> None:
        if program not in programs:
            programs[program] = uses()
        runs[program] += 1
        syncs[_CAUSES[cause], _frames.user_line()] += 1

    lost: Counter[tuple[str, str]] = Counter()
    _native.watch_runs(note, platform)
    _native.watch_losses(lambda kind, text, line: lost.update([(text, line)] * (kind == "fusion")))
    failure = None
    try:
        with _stdout_to_stderr():
            scripts.run_to_the_end(script, arguments)
    except (Exception, SystemExit) as error:
        failure = error
    fallbacks, shaped = _metrics.host_work()
    syncs.update({(f"the shape of {op} depends on the data", ""): n for op, n in shaped.items()})
    return _summary([(programs[number], count) for number, count in runs.items()]) | {
        "lost": [{"reason": text, "line": line, "count": n} for (text, line), n in lost.items()],
        "fallbacks": fallbacks,
        "syncs": [{"cause": cause, "line": line, "count": n} for (cause, line), n in syncs.items()],
    }, failure


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """So that stdout has only the report."""
    stdout, own = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout = stdout
        stdout.flush()
        os.dup2(own, 1)
        os.close(own)


def _summary(programs: list[tuple[list[_Use], int]]) -> dict[str, Any]:
    """``step`` has the composites of the program that ran the most of them, in order."""
    programs = [([use for use in uses if use[0] != "mm"], runs) for uses, runs in programs]
    groups: dict[tuple[str, str, str], Counter[str]] = {}
    for uses, runs in programs:
        for name, operands, results, fate, reason in uses:
            shapes = groups.setdefault((name, fate, reason), Counter())
            shapes[f"({_brief(operands)}) -> ({_brief(results)})"] += runs
    step, _ = max(reversed(programs), key=lambda each: len(each[0]) * each[1], default=([], 0))
    return {
        "programs": len(programs),
        "composites": [
            {
                "name": name,
                "count": shapes.total(),
                "fate": fate,
                "reason": reason or "a kernel takes it",
                "shapes": dict(shapes.most_common()),
            }
            for (name, fate, reason), shapes in sorted(groups.items())
        ],
        "step": [{"name": use[0], "fate": use[3]} for use in step],
    }


def _brief(types: list[str]) -> str:
    """As ``3x4xf32 *2, i64``."""
    short = (each[7:-1] if each.startswith("tensor<") else each for each in types)
    runs = ((each, len(list(run))) for each, run in itertools.groupby(short))
    return ", ".join(each if count == 1 else f"{each} *{count}" for each, count in runs)


def _table(report: dict[str, Any]) -> str:
    rows = report["composites"]
    width = max((len(printable(row["name"])) for row in rows), default=0) + 2
    lines = [
        f"{'Composite':<{width}}{'Count':>7}  {'Fate':<12}Reason" if rows else "No composites."
    ]
    for row in rows:
        name, reason = printable(row["name"]), printable(row["reason"])
        lines.append(f"{name:<{width}}{row['count']:>7}  {row['fate']:<12}{reason}")
        lines += [f"  {count:>5} x {shapes}" for shapes, count in row["shapes"].items()]
    lines += ["", "Near misses and lost fusions:" + ("" if report["lost"] else " none")]
    for each in report["lost"]:
        where = f"{printable(each['line'])}: " if each["line"] else ""
        lines.append(f"  {each['count']:>5} x {where}{printable(each['reason'])}")
    lines += ["Fallbacks to the CPU:" + ("" if report["fallbacks"] else " none")]
    lines += [f"  {count:>5} x {op}" for op, count in report["fallbacks"].items()]
    lines += ["Syncs:" + ("" if report["syncs"] else " none")]
    for each in report["syncs"]:
        where = f", at {printable(each['line'])}" if each["line"] else ""
        lines.append(f"  {each['count']:>5} x {each['cause']}{where}")
    return "\n".join(lines) + "\n"


def printable(text: str) -> str:
    """A name from a file must not drive the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
