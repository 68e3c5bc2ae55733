"""Run some steps of a script on eager PyTorch and on the device, and say whether that helps."""

import argparse
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from wholeop.commands import report, scripts
from wholeop.commands.trial import Trial

TOLERANCE = 0.01
"""Of a loss, as a share of the largest. Roundings add up from step to step."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps to run (20)")
    scripts.add_arguments(parser)


def perform(arguments: argparse.Namespace) -> None:
    scripts.require(arguments.parser, arguments.script)
    if arguments.steps < 2:
        arguments.parser.error("--steps must be at least 2, since the first includes the warm-up")
    ours = _run("wholeop", arguments)
    if not ours.programs:
        sys.exit(
            "wholeop compare: the script ran nothing on the wholeop device. Move the model and its "
            'batches with .to("wholeop"). The eager run takes that name for the CPU.'
        )
    eager = _run("eager", arguments)
    if eager.programs:
        sys.exit(
            "wholeop compare: the script reached the device in the eager run too. Have it move "
            'its model and batches with .to("wholeop").'
        )
    print("\n".join(summary(eager, ours)))


def _run(side: str, arguments: argparse.Namespace) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "trial.json")
        command = [sys.executable, "-m", "wholeop.commands.trial", side, str(arguments.steps)]
        command += [str(result), str(arguments.script), *arguments.arguments]
        print(f"wholeop compare: running on {side}", file=sys.stderr, flush=True)
        code = subprocess.run(command, stdout=sys.stderr, check=False).returncode
        if code != 0 or not result.exists():
            sys.exit(f"wholeop compare: the script failed on {side}")
        return Trial(**json.loads(result.read_text()))


def summary(eager: Trial, ours: Trial) -> list[str]:
    count = min(len(eager.seconds), len(ours.seconds))
    both = eager.seconds[:count], ours.seconds[:count]
    rows = [("First step, s" if ours.trains else "Whole script, s", [x[0] for x in both], 2)]
    if count > 1:
        rows.append(("Later steps, ms", [1e3 * _typical(x) for x in both], 1))
        rows.append((f"All {count} steps, s", [sum(x) for x in both], 2))
    rows.append(("Peak host memory, MiB", [eager.mib, ours.mib], 0))
    lines = [f"{'':<24}{'eager':>10}{'wholeop':>10}"]
    lines += [f"{name:<24}{a:>10,.{digits}f}{b:>10,.{digits}f}" for name, (a, b), digits in rows]
    if ours.device_mib is not None:
        lines.append(f"{'Peak device memory, MiB':<34}{ours.device_mib:>10,.0f}")
    lines += ["", _verdict(*both), _agreement(eager, ours), ""]
    for title, kind in (("Lost fusions", "fusion"), ("Programs that changed", "program")):
        found = [each for each in ours.losses_of_time if each[0] == kind]
        lines.append(f"{title}:" + ("" if found else " none"))
        for _, line, text, times in found:
            lines.append(report.printable(f"  {times:>5} x {line or 'an unknown line'}: {text}"))
    lines.append("Fallbacks to the CPU:" + ("" if ours.fallbacks else " none"))
    return lines + [
        f"  {times:>5} x {report.printable(op)}" for op, times in ours.fallbacks.items()
    ]


def _typical(seconds: list[float]) -> float:
    return statistics.median(seconds[len(seconds) // 2 :])


def _verdict(eager: list[float], ours: list[float]) -> str:
    speed = f"wholeop runs at {_typical(eager) / _typical(ours):.2f}x eager's speed"
    if len(ours) == 1:
        return f"{speed}, warm-up included."
    gain = _typical(eager) - _typical(ours)
    behind = list(itertools.accumulate(b - a for a, b in zip(eager, ours, strict=True)))
    if gain <= 0:
        return f"{speed}, and {'does not break even' if behind[-1] > 0 else 'loses its lead'}."
    if behind[-1] > 0:
        step = len(ours) + math.ceil(behind[-1] / gain)
        return f"{speed}, and should break even at step {step:,}."
    last_behind = max((step for step, lost in enumerate(behind, 1) if lost > 0), default=0)
    return f"{speed}, and breaks even at step {last_behind + 1}."


def _agreement(eager: Trial, ours: Trial) -> str:
    pairs = list(zip(eager.losses, ours.losses, strict=False))
    if not pairs:
        return "No losses were compared, since backward() was not called on one before a step."
    scale = max((abs(a) for a, _ in pairs if math.isfinite(a)), default=0) or 1
    gaps = [0 if a == b or (a != a and b != b) else abs(a - b) / scale for a, b in pairs]
    apart = [step for step, gap in enumerate(gaps) if not gap <= TOLERANCE]
    if not apart:
        return f"The losses agree, to {max(gaps):.0e} of the largest."
    a, b = pairs[apart[0]]
    text = f"The losses differ from step {apart[0] + 1} on: {a:.5g} in eager, and {b:.5g}."
    if ours.draws:
        text += " The device draws other random numbers, so make weights and data on the CPU,"
        text += " and turn dropout off."
    return text
