"""Runs PyTorch's own suites against eager. A whole run updates docs/reference/conformance.md.

Results are kept, so a run that was stopped goes on where it was, until the code changes.
"""

import argparse
import hashlib
import json
import os
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# XLA would otherwise get none of the programs.
os.environ.update(WHOLEOP_INTERPRET="0", WHOLEOP_CACHE="0")

import known
import suites
import table
import torch
import workers

import wholeop
from wholeop import _native

HERE = Path(__file__).parent


def parse_arguments():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", type=names, help=f"some of {','.join(suites.SUITES)}")
    parser.add_argument("--ops", type=names, help="patterns for names, as 'sort,linalg.*'")
    parser.add_argument("--dtypes", type=names, help=f"some of {','.join(suites.DTYPES)}")
    parser.add_argument("--checks", type=names, help="such as forward,backward,errors")
    parser.add_argument("--samples", type=int, help="take at most this many samples of each entry")
    parser.add_argument("--interpreted", action="store_true", help="in place of XLA")
    parser.add_argument("--failed", action="store_true", help="only what failed when it last ran")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=HERE.parents[1] / "build/conformance.jsonl")
    return parser.parse_args()


def fingerprint(arguments):
    """Of all that a result depends on."""
    digest = hashlib.sha256(repr([arguments.samples, arguments.interpreted]).encode())
    sources = [*Path(wholeop.__file__).parent.rglob("*.py"), *HERE.glob("*.py")]
    for path in sorted([*sources, *Path(_native.__file__).parent.glob("*.so")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def stored(path):
    lines = path.read_text().splitlines() if path.exists() else []
    # A run that was killed can leave half a line.
    return {row["key"]: row for row in map(json.loads, (x for x in lines if x.endswith("}")))}


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)
    if arguments.interpreted:
        _native.set_interpreting("always")
        arguments.results = arguments.results.with_suffix(".interpreted.jsonl")
    everything = suites.all_cases()
    code, results, listed = fingerprint(arguments), stored(arguments.results), known.failures()

    def is_chosen(case):
        filters = [arguments.suites, arguments.ops, arguments.dtypes, arguments.checks]
        has_failed = results.get(case.key, {}).get("status", "pass") != "pass"
        return (has_failed or not arguments.failed) and all(
            patterns is None or any(fnmatchcase(part, pattern) for pattern in patterns)
            for part, patterns in zip(case.key.split(), filters, strict=True)
        )

    chosen = list(filter(is_chosen, everything))
    if not chosen:
        sys.exit("no case matches")
    left = [case for case in chosen if results.get(case.key, {}).get("code") != code]
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with arguments.results.open("a") as file:
        ended = workers.outcomes(left, lambda case: case.run(arguments.samples), arguments.jobs)
        for done, (case, status, detail, seconds) in enumerate(ended, 1):
            row = {"key": case.key, "code": code, "status": status, "detail": detail[:600]}
            results[case.key] = row = row | {
                "samples": arguments.samples,
                "seconds": round(seconds, 2),
            }
            print("\n" + json.dumps(row), file=file, flush=True)
            if done % 500 == 0:
                print(f"{done} of {len(left)} cases", file=sys.stderr)

    rows = [results[case.key] for case in chosen]
    surprises = [known.surprise(row["key"], row["status"], row["detail"], listed) for row in rows]
    if arguments.interpreted:
        # ATen has none of the faults that the list has for XLA.
        surprises = [x for x, row in zip(surprises, rows, strict=True) if row["status"] != "pass"]
    for line in filter(None, surprises):
        print(line)
    print(", ".join(f"{n} {status}" for status, n in Counter(r["status"] for r in rows).items()))
    whole = {key: row["status"] for key, row in results.items() if not row["samples"]}
    is_whole = (chosen == everything or arguments.failed) and not arguments.interpreted
    if is_whole and all(case.key in whole for case in everything):
        table.write(everything, whole)
    return int(any(surprises))


if __name__ == "__main__":
    sys.exit(main())
