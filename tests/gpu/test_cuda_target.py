"""The cuda target, with no GPU. A process has one platform, so most tests start another."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import CUDA_PACKAGES, ROOT, run_python
from wholeop.integrations import cuda_backward

HERE = Path(__file__).parent
SCRIPT = """
import torch, torch.nn.functional as F, wholeop
x = torch.ones(1, 2, 8, 16, device="wholeop")
results = [F.scaled_dot_product_attention(y, y, y) for y in (x.double(), x.bfloat16())]
results.append(F.gelu(x))
open("step.mlir", "w").write(wholeop.stablehlo(results))
wholeop.sync()
"""


@pytest.mark.parametrize(
    ("file", "platform"),
    [
        ("on_cuda", "simulated"),
        ("on_cuda_attention", "simulated"),
        ("on_faulty_card", "simulated"),
        ("on_h100", "h100"),
    ],
)
@pytest.mark.in_turns
def test_on_a_stand_in(file, platform):
    options = ["-q", "-p", "no:cacheprovider", HERE / f"{file}.py"]
    result = run_python("-m", "pytest", *options, cwd=ROOT, TESTS_PLATFORM=platform)
    assert result.returncode == 0, result.stdout[-8000:]


@pytest.mark.in_turns
def test_each_card_gets_a_rank(tmp_path):
    (tmp_path / "dev").mkdir()
    for card in range(8):
        (tmp_path / f"dev/nvidia{card}").touch()
    script = HERE / "eight_ranks.py"
    result = run_python(script, tmp_path, PJRT_DEVICE="CUDA", PYTHONPATH=str(HERE.parent))
    assert result.returncode == 0, result.stderr[-8000:]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(8)]
    assert [rank["cards"] for rank in ranks] == [[card] for card in range(8)]
    assert ranks[0]["groups"] == ["{{0,1,2,3,4,5,6,7}}"]


def test_the_commands_show_what_a_card_would_get(tmp_path):
    def command(*words):
        result = run_python("-m", "wholeop", *words, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    (tmp_path / "script.py").write_text(SCRIPT)
    for target in ("script.py", "step.mlir"):
        rows = json.loads(command("report", "--json", "--platform", "CUDA", target))["composites"]
        assert [(row["name"][:6], row["reason"]) for row in rows] == [
            ("gelu", "the kernel is for the platform cpu, not cuda"),
            ("scaled", "no kernel takes float64"),
            ("scaled", "a kernel takes it"),
        ]
    text = command("opt", "--platform", "cuda", "--kernels", "*", "step.mlir")
    assert text.count("custom_call") == text.count("__cudnn$fmhaSoftmax") == 1


def test_the_example_kernel_compiles(tmp_path):
    folder = shutil.copytree(ROOT / "examples/cuda_kernel", tmp_path / "example")
    words = ["make", f"PYTHON={sys.executable}", f"TOOLKIT={CUDA_PACKAGES}/nvidia/cu13"]
    build = subprocess.run(
        words,
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert build.returncode == 0, build.stderr
    library = ctypes.CDLL(str(folder / "libsoftcap.so"))
    assert library.Softcap
    assert library.SoftcapBackward
    # Here its kernels are registered, and declined for their platform.
    result = run_python(folder / "train.py")
    assert result.returncode == 0, result.stderr
    assert "the kernel is for the platform cuda, not cpu" in result.stdout


def test_a_failed_cuda_backward_pass_names_its_cause():
    def failing(message):
        raise RuntimeError(message)

    library = (Path(torch.__file__).parent / "lib/libtorch_cpu.so").read_bytes()
    assertion = "opt_ready_stream && opt_parent_stream INTERNAL ASSERT FAILED at "
    assert assertion.encode() in library
    with pytest.raises(RuntimeError, match="a process that has imported wholeop"):
        cuda_backward.explain(failing, assertion + '"engine.cpp"')
    with pytest.raises(RuntimeError, match=r"^another error$"):
        cuda_backward.explain(failing, "another error")
