"""The list of known failures."""

import itertools
import tomllib
from pathlib import Path

PATH = Path(__file__).with_name("known_failures.toml")


def failures():
    """Maps the key of each case that is listed to its status and the reason."""
    listed = {}
    for group in tomllib.loads(PATH.read_text()).get("failure", []):
        for line in group["cases"]:
            suite, name, dtypes, checks = line.split()
            for dtype, check in itertools.product(dtypes.split(","), checks.split(",")):
                key = f"{suite} {name} {dtype} {check}"
                assert key not in listed, f"{key} is listed twice"
                listed[key] = group["status"], group["reason"]
    return listed


def surprise(key, status, detail, listed):
    """Says what is amiss if a case does not end as the list says, even if it passes."""
    expected = listed.get(key, ("pass",))[0]
    if status == expected:
        return None
    note = f", but is listed as {expected}" if key in listed else ""
    return f"{key}: {status}{note}: {detail}"
