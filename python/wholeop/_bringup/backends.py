"""What runs a module: XLA on the CPU, a PJRT plugin, or a command."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from wholeop import engine
from wholeop._io import stablehlo_files

Backend = Callable[[stablehlo_files.Module, list[Tensor]], list[Tensor]]
_LONGEST_MESSAGE = 2000


class BackendError(Exception):
    """The backend gave no results for a module."""


@functools.cache
def _platform(name: str) -> Any:
    return engine.bare_platform(name)


def xla(module: stablehlo_files.Module, inputs: list[Tensor]) -> list[Tensor]:
    """It inlines every composite."""
    return list(_platform("cpu").run(module.text(), inputs))


def default(module: stablehlo_files.Module, inputs: list[Tensor]) -> list[Tensor]:
    """XLA, as the backend that is being tested."""
    try:
        return xla(module, inputs)
    except RuntimeError as error:
        raise BackendError(str(error)[:_LONGEST_MESSAGE]) from None


def save(tensors: dict[int, Tensor], file: Path) -> None:
    """Each under its place. safetensors has no complex128, so that is a last dimension of 2."""
    named = {
        str(place): (torch.view_as_real(x) if x.dtype == torch.complex128 else x)
        .clone()
        .contiguous()
        for place, x in tensors.items()
    }
    file.write_bytes(safetensors.torch.save(named))


def load(file: Path, types: list[tuple[list[int], bytes]]) -> dict[int, Tensor]:
    """Those that it has of the tensors with these types in a module."""
    named, found = safetensors.torch.load(file.read_bytes()), {}
    for place, (shape, dtype) in enumerate(types):
        if (x := named.get(str(place))) is not None:
            is_pairs = dtype == b"complex<f64>" and (x.dtype, [*x.shape]) == (
                torch.float64,
                [*shape, 2],
            )
            found[place] = torch.view_as_complex(x) if is_pairs else x
    return found


class Command:
    """It gets the paths of an artifact, of its inputs, and of the file to put its results in."""

    def __init__(self, line: str, seconds: float, version: str | None) -> None:
        self._words, self._seconds, self._version = shlex.split(line), seconds, version
        if not self._words:
            raise ValueError("the command is empty")

    def __call__(self, module: stablehlo_files.Module, inputs: list[Tensor]) -> list[Tensor]:
        with tempfile.TemporaryDirectory(prefix="wholeop-check-") as folder:
            names = ("module.mlirbc", "inputs.safetensors", "results.safetensors")
            artifact, given, found = (Path(folder, name) for name in names)
            artifact.write_bytes(module.artifact(self._version))
            artifact.with_suffix(".mlir").write_bytes(module.text().encode())
            save(dict(enumerate(inputs)), given)
            self._run([*self._words, str(artifact), str(given), str(found)])
            try:
                results = load(found, types := module.parsed.interface()[1])
                return [results[place] for place in range(len(types))]
            except KeyError as error:
                raise BackendError(f"its results file has no tensor named {error}") from None
            except (OSError, safetensors.SafetensorError) as error:
                raise BackendError(f"it left no results that can be read: {error}") from None

    def _run(self, words: list[str]) -> None:
        pipes: Any = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        try:
            process = subprocess.Popen(words, process_group=0, errors="replace", **pipes)
        except OSError as error:
            raise ValueError(f"cannot start the command {words[0]!r}: {error.strerror}") from None
        with process:
            try:
                output = process.communicate(timeout=self._seconds)[0]
            except subprocess.TimeoutExpired:
                raise BackendError(f"it took more than {self._seconds:g} s") from None
            finally:
                # With what it has started, such as a compiler.
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise BackendError(
                f"it exited with {process.returncode}:\n{output.strip()[-_LONGEST_MESSAGE:]}"
            )


class Plugin:
    """It runs in a process of its own, since a young plugin may crash or hang."""

    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        self._worker: Any = None

    def __call__(self, module: stablehlo_files.Module, inputs: list[Tensor]) -> list[Tensor]:
        if self._worker is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other = context.Pipe()
            self._worker = context.Process(target=_serve, args=(self._name, other), daemon=True)
            self._worker.start()
            other.close()
            try:
                self._receive()
            except BackendError as error:
                raise ValueError(f"the plugin did not start: {error}") from None
        self._pipe.send_bytes(pickle.dumps((module.text(), inputs)))
        return list(self._receive())

    def close(self) -> None:
        if self._worker is not None:
            self._worker.kill()
            self._worker.join()
            self._worker = None

    def _receive(self) -> Any:
        worker = self._worker
        try:
            if not self._pipe.poll(self._seconds):
                self.close()
                raise BackendError(f"it took more than {self._seconds:g} s")
            answer = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            worker.join(1)
            self.close()
            raise BackendError(f"its process ended with {worker.exitcode}") from None
        if isinstance(answer, str):
            raise BackendError(answer[:_LONGEST_MESSAGE])
        return answer


def _serve(name: str, pipe: Any) -> None:
    """Answers once when it has started, and then with each module's results or a message."""

    def answer(work: Callable[[], object]) -> bool:
        try:
            found = work()
        except Exception as error:
            found = str(error) or type(error).__name__
        pipe.send_bytes(pickle.dumps(found))
        return not isinstance(found, str)

    if answer(lambda: _platform(name) and None):
        with contextlib.suppress(EOFError):
            while True:
                answer(functools.partial(_platform(name).run, *pickle.loads(pipe.recv_bytes())))
