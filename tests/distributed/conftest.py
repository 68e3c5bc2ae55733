import re

import pytest

from wholeop.engine.compiler import Compiler


class Compiled:
    """A program as XLA has partitioned and optimized it."""

    def __init__(self, executable):
        self.text = executable.hlo_modules()[0].to_string()

    def count(self, op):
        return len(re.findall(rf" {op}\(", self.text))


@pytest.fixture
def compiled(monkeypatch):
    found = []
    make = Compiler.executable

    def noted(*arguments):
        executable, was_stored = make(*arguments)
        found.append(Compiled(executable))
        return executable, was_stored

    monkeypatch.setattr(Compiler, "executable", noted)
    return found
