"""wholeop leaves CPU PyTorch and the user's JAX as they were."""

import json
from pathlib import Path

from support import run_python


def views(folder, *steps):
    folder.mkdir()
    result = run_python(Path(__file__).with_name("neighbours.py"), folder, *steps)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_whichever_comes_first(tmp_path):
    alone, imported, used = views(tmp_path / "a", "look", "import", "look", "use", "look")
    assert alone["cached"]
    assert imported == alone
    assert used == alone
    assert views(tmp_path / "b", "import", "fork", "use", "look") == [alone]
