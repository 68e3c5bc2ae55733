"""What only a real card can show. `make gpu` runs it."""

import shutil
import subprocess
import sys

from support import ROOT, run_python


def test_the_example_kernel_agrees_with_its_decomposition(tmp_path):
    folder = shutil.copytree(ROOT / "examples/cuda_kernel", tmp_path / "example")
    subprocess.run(["make", f"PYTHON={sys.executable}"], cwd=folder, check=True)
    result = run_python("-m", "wholeop", "check", folder / "train.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_cuda_backward_pass_works_or_names_the_cause():
    script = "import torch, wholeop; torch.ones(2).cuda().requires_grad_().sum().backward()"
    result = run_python("-c", script)
    assert result.returncode == 0 or "a process that has imported wholeop" in result.stderr


def test_the_card_is_the_default_and_is_not_preallocated():
    script = """
import torch, wholeop
torch.ones(2).to("wholeop").sum().item()
print(wholeop._native.platform(), torch.accelerator.memory_reserved() < 2**30)
"""
    assert run_python("-c", script, PJRT_DEVICE="", WHOLEOP_PLATFORM="").stdout == "cuda True\n"
