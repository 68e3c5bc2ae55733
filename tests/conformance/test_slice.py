"""A slice of the conformance run that the commit chooses, and the run's own checks."""

import json
import random

import known
import pytest
import suites
import torch
from comparison import Mismatch, compare

from support import DEVICE, ROOT, commit, run_python

UNLISTED = 40
LISTED = 8

EVERYTHING = suites.all_cases()
KNOWN = known.failures()


def chosen():
    shuffled = random.Random(commit()).sample(EVERYTHING, len(EVERYTHING))
    # Whether a rounding error stays within its tolerance depends on the processor.
    refused = [case for case in shuffled if KNOWN.get(case.key, [""])[0] in ("error", "fallback")]
    return [case for case in shuffled if case.key not in KNOWN][:UNLISTED] + refused[:LISTED]


@pytest.mark.compiled
@pytest.mark.parametrize("case", chosen(), ids=lambda case: case.key)
def test_a_case_ends_as_the_list_says(case):
    assert known.surprise(case.key, *case.run(), KNOWN) is None


@pytest.mark.parametrize("case", chosen(), ids=lambda case: case.key)
def test_a_case_does_no_worse_when_it_is_interpreted(case):
    status, detail = case.run()
    assert status == "pass" or known.surprise(case.key, status, detail, KNOWN) is None


def test_the_list_names_real_cases_with_reasons():
    assert KNOWN.keys() <= {case.key for case in EVERYTHING}
    assert all(reason and status != "crash" for status, reason in KNOWN.values())


def test_a_listed_case_that_passes_is_a_failure():
    assert known.surprise("a", "pass", "", {"a": ("error", "why")})
    assert known.surprise("a", "wrong", "", {"a": ("error", "why")})
    assert not known.surprise("a", "error", "", {"a": ("error", "why")})


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda x: x + 1e-4, "imprecise"),
        (lambda x: x + 0.1, "wrong"),
        (lambda x: x * float("nan"), "wrong"),
        (lambda x: x.double(), "wrong"),
        (lambda x: x[None], "wrong"),
    ],
)
def test_the_comparison_notices_a_difference(change, status):
    x = torch.linspace(0, 1, 5)
    with pytest.raises(Mismatch) as caught:
        compare(change(x).to(DEVICE), x, lambda prepare: prepare(x))
    assert caught.value.status == status


@pytest.mark.in_turns
def test_a_run_resumes(tmp_path):
    results = tmp_path / "results.jsonl"

    def run(ops):
        script = ROOT / "tests/conformance/run.py"
        options = ["--dtypes", "int64", "--jobs", "1", "--results", results]
        assert run_python(script, "--ops", ops, *options).returncode == 0
        return [json.loads(line)["key"] for line in results.read_text().split("\n") if line]

    assert run("neg") == ["op neg int64 forward"]
    assert run("neg,abs") == ["op neg int64 forward", "op abs int64 forward"]
