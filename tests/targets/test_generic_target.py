"""The CPU is one target among others."""

import os
import re
import subprocess

import pytest

from support import ROOT, rotating, run_python

MODELS = rotating(sorted(ROOT.glob("tests/models/test_*.py")), "generic")
FILES = [ROOT / "tests/targets/on_generic.py", *MODELS]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_generic_target(file):
    """A process has one platform, so the model tests run again in one of their own."""
    options = ["-q", "-p", "no:cacheprovider"]
    left_out = ["sharded"]  # It has one device.
    if not os.environ.get("TESTS_EVERYTHING"):
        # The CPU's run of the first has no kernels either. The others are slow, and add no op.
        left_out += [
            "change_no_bit",
            "an_export_trains",
            "torch_compile",
            "as_near_float32",
            "lora_on",
        ]
    options += ["-k", " and ".join(f"not {words}" for words in left_out)]
    result = run_python("-m", "pytest", *options, file, cwd=ROOT, TESTS_PLATFORM="generic")
    assert result.returncode == 0, result.stdout[-8000:]


def test_only_targets_ask_which_platform_they_are_on():
    sources = [*(ROOT / "src").rglob("*.cpp"), *(ROOT / "python/wholeop/engine").rglob("*.py")]
    asking = [
        path.relative_to(ROOT)
        for path in sources
        if re.search(r'platform(\(\))? (==|!=|in) \(?"', path.read_text())
    ]
    assert asking
    assert [path for path in asking if "targets" not in path.parts] == []


def test_the_target_in_the_how_to_compiles():
    page = (ROOT / "docs/how-to/adding-a-target.md").read_text()
    (source,) = re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'src'}", "-x", "c++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr
