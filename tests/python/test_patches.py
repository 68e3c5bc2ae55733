"""The table of what wholeop replaces in other libraries is complete, and still fits them."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import upstream

from support import ROOT, run_python
from wholeop import _patches

STAGES = {
    "import": ("on import", "under wholeop run"),
    "composite": ("once a user's composite has run",),
    "export": ("during wholeop.export",),
    "after export": (),
    "torch_xla": ("once the stand-in for torch_xla is imported",),
    "compare": ("under wholeop compare", "in the eager run of wholeop compare"),
}


def test_the_table_is_just_what_is_replaced(tmp_path):
    modules = sorted({target.partition(":")[0] for target in upstream.TARGETS})
    modules = [name.replace("*", "mamba2") for name in modules]
    result = run_python(Path(__file__).with_name("replaced.py"), *modules, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "cannot adapt" not in result.stderr
    replaced = dict(map(json.loads, result.stdout.splitlines()))
    assert replaced.keys() == STAGES.keys()
    assert {patch.when for patch in _patches.TABLE} == set(sum(STAGES.values(), ()))
    for stage, times in STAGES.items():
        patches = [patch for patch in _patches.TABLE if patch.when in times]
        listed = {target for patch in patches for target in patch.targets}
        needed = {target for patch in patches if not patch.is_optional for target in patch.targets}
        assert set(replaced[stage]) <= listed, stage
        assert needed <= set(replaced[stage]), stage


def test_what_is_not_listed_cannot_be_patched():
    original = torch.cat
    with pytest.raises(LookupError, match=r"torch:cat is not in table\.toml"):
        _patches.around("torch:cat")(print)
    with pytest.raises(LookupError), _patches.temporarily("torch:cat", print):
        pass
    assert torch.cat is original


def test_what_is_patched_has_not_changed_upstream():
    """It fails for a release that is pinned or was accepted. Any other gets a warning."""
    accepted = json.loads(upstream.ACCEPTED.read_text())
    binding = {*accepted["releases"], *(ROOT / "requirements.txt").read_text().split()}
    failures = []
    for patch in upstream.PATCHES:
        for target in patch.targets:
            code, release = upstream.code_of_target(target), upstream.release_of(target)
            if (code or patch.is_optional) and upstream.digest(code) in accepted.get(target, ()):
                continue
            name = target.removesuffix(".func").replace(":", ".").rpartition(".")[2]
            message = (
                f"{target} is new or has changed in {release}. It is patched because: "
                f"{patch.reason} Read it beside the patch (`git grep {name} python`). Once they "
                "fit, accept it with `python tests/python/upstream.py`."
            )
            if release in binding:
                failures.append(message)
            else:
                warnings.warn(message, stacklevel=1)
    assert not failures, "\n".join(failures)


def test_only_a_change_of_code_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    bodies = ["return 1", '"""Text."""\n  # More.\n  return 1', "return 2"]
    for index, body in enumerate(bodies):
        (tmp_path / f"release_{index}.py").write_text(f"class A:\n def f(self):\n  {body}\n")
    first, reworded, changed = (upstream.code_of_target(f"release_{i}:A.f") for i in range(3))
    assert first == reworded != changed
