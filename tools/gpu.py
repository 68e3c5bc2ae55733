"""Builds, tests and times wholeop on an NVIDIA GPU, offline, with this Python's own packages.

It writes one report as it goes. A stage that fails or runs out of time does not stop the others.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# How the stages share the time that is left. The build takes what it needs.
SHARES = {"build": 0, "parity": 1.5, "conformance": 1, "kernels": 2.5, "bench": 4}
OPS = "nn.functional.*,*mm,matmul,*softmax,sum,mean,sort,topk,cumsum,gather,scatter*,index_*"
MOST_WORKERS = 8
SECONDS_TO_STOP = 5
LINES_IN_REPORT = 40


class Command(NamedTuple):
    words: list[object]
    environment: dict[str, str]


class Stages:
    def __init__(self, folder: Path, rehearses: bool) -> None:
        self._folder, self._site, self._rehearses = folder, folder / "site", rehearses
        self._cores = len(os.sched_getaffinity(0))
        self._workers = min(self._cores, MOST_WORKERS)
        paths = filter(None, [str(self._site), os.environ.get("PYTHONPATH")])
        self._environment = {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "JAX_PLATFORMS": "cpu",
            "HF_HUB_OFFLINE": "1",
            "PJRT_DEVICE": "GENERIC" if rehearses else "CUDA",
            "TESTS_PLATFORM": "simulated" if rehearses else "cuda",
        }
        # Eager on the CPU is the reference, and it has no TF32.
        self._testing = self._environment | {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "1"}

    def build(self) -> list[Command]:
        """With CMake alone, since the machine's build backend may be older than ours needs."""
        self._lay_out_package()
        objects = self._folder / "objects"
        settings = [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Release"]
        beside = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        return [
            Command(["cmake", "-S", ROOT, "-B", objects, "-G", "Ninja", *settings], beside),
            Command(["cmake", "--build", objects, "--parallel", self._cores], beside),
            Command(["cmake", "--install", objects, "--prefix", self._site], beside),
            Command([sys.executable, "-m", "wholeop", "doctor"], self._environment),
        ]

    def parity(self) -> list[Command]:
        return [self._pytest("tests/ops/test_parity.py", "-k", "test_float32 or test_bfloat16")]

    def conformance(self) -> list[Command]:
        words: list[object] = [sys.executable, "tests/conformance/run.py", "--suites", "op"]
        words += ["--ops", OPS, "--dtypes", "float32", "--checks", "forward,backward"]
        words += ["--samples", 1, "--jobs", self._workers]
        return [Command([*words, "--results", self._folder / "conformance.jsonl"], self._testing)]

    def kernels(self) -> list[Command]:
        on_card = [] if self._rehearses else ["tests/gpu/on_card.py"]
        return [self._pytest("tests/gpu/on_cuda.py", "tests/gpu/on_cuda_attention.py", *on_card)]

    def bench(self) -> list[Command]:
        small = ["--rehearse"] if self._rehearses else []
        return [Command([sys.executable, "bench/on_gpu.py", "llama", *small], self._environment)]

    def _pytest(self, *words: str) -> Command:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"-n{self._workers}"]
        return Command([sys.executable, "-m", "pytest", *options, *words], self._testing)

    def _lay_out_package(self) -> None:
        shutil.rmtree(self._site, ignore_errors=True)
        shutil.copytree(ROOT / "python/wholeop", self._site / "wholeop")
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        facts = self._site / f"wholeop-{project['version']}.dist-info"
        facts.mkdir()
        (facts / "METADATA").write_text(f"Name: wholeop\nVersion: {project['version']}\n")
        backend = project["entry-points"]["torch_dynamo_backends"]["wholeop"]
        (facts / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nwholeop = {backend}\n")
        # PyTorch's op database imports it for a base class, and uses no more of it.
        if importlib.util.find_spec("expecttest") is None:
            (self._site / "expecttest.py").write_text("from unittest import TestCase\n")


def outcome_of(make: Callable[[], list[Command]], log: Path, deadline: float) -> str:
    with log.open("w") as output:
        try:
            for words, environment in make():
                arguments = list(map(str, words))
                print(f"$ {shlex.join(arguments)}", file=output, flush=True)
                with subprocess.Popen(
                    arguments,
                    cwd=ROOT,
                    env=os.environ | environment,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                ) as process:
                    try:
                        if process.wait(deadline - time.monotonic()):
                            return "failed"
                    finally:
                        stop(process)
        except subprocess.TimeoutExpired:
            return "ran out of time"
        except OSError as error:
            print(error, file=output)
            return "failed"
    return "passed"


def stop(process: subprocess.Popen[bytes]) -> None:
    """With its children. Ctrl-C comes first, on which pytest prints what has failed so far."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(SECONDS_TO_STOP)


def heading(rehearses: bool) -> str:
    card = "No card: this is a rehearsal on the CPU."
    if not rehearses:
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"]
        card = subprocess.getoutput(shlex.join(query))
    found = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    packages = ("torch", "jaxlib", "jax-cuda13-pjrt", "nvidia-cudnn-cu13", "transformers")
    versions = ", ".join(f"{name} {found.get(name, 'missing')}" for name in packages)
    return f"# wholeop on a GPU\n\n{card}\n\nPython {sys.version.split()[0]}, {versions}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"some of {', '.join(SHARES)}")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with stand-ins")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all stages together")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/gpu", help="for the build")
    parser.add_argument("--output", type=Path, help="for report.md and the logs, if not there")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(SHARES):
        parser.error(f"there is no stage named {min(unknown)}")
    folder = arguments.folder.resolve()
    names = [name for name in SHARES if name in (arguments.stages or SHARES)]
    if "build" not in names and not (folder / "site/wholeop/_build_info.py").exists():
        names.insert(0, "build")
    output = arguments.output or folder
    for each in (folder, output):
        each.mkdir(parents=True, exist_ok=True)

    def report(text: str) -> None:
        print(text, flush=True)
        with (output / "report.md").open("a") as file:
            print(text, file=file)

    report(heading(arguments.rehearse))
    stages, end = Stages(folder, arguments.rehearse), time.monotonic() + 60 * arguments.minutes
    outcomes = []
    for place, name in enumerate(names):
        start, log = time.monotonic(), output / f"{name}.log"
        share = 1 if name == "build" else SHARES[name] / sum(map(SHARES.__getitem__, names[place:]))
        outcomes.append(outcome_of(getattr(stages, name), log, start + share * (end - start)))
        last = "\n".join(log.read_text(errors="replace").splitlines()[-LINES_IN_REPORT:])
        report(
            f"## {name}: {outcomes[-1]}, in {time.monotonic() - start:.0f} s\n\n```\n{last}\n```\n"
        )
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
