import pytest

from wholeop import cli


@pytest.fixture
def command(capfdbinary):
    """Runs the command in this process, and gives what it printed."""

    def run(*arguments):
        cli.main([str(argument) for argument in arguments])
        return capfdbinary.readouterr().out.decode(errors="replace")

    return run


@pytest.fixture
def opt(command, tmp_path):
    def run(source, *flags):
        (tmp_path / "in.mlir").write_bytes(source.encode() if isinstance(source, str) else source)
        return command("opt", tmp_path / "in.mlir", *flags)

    return run
