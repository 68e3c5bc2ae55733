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


def test_steps_that_outgrow_the_card_lose_no_weight():
    script = """
import torch, wholeop
weight, done = torch.ones(256, 256).to("wholeop"), 0
for share in (0.1, 0.2, 0.3, 0.45, 0.7, 0.9, 2, 0.1):
    rows = int(share * torch.accelerator.get_memory_info()[1]) // 1024
    hidden = torch.rand(rows, 256, device="wholeop")
    weight.add_((hidden.T @ hidden).sign())
    del hidden
    try:
        wholeop.sync(wait=True)
        done += 1
    except torch.OutOfMemoryError:
        pass
print(3 < done < 8, weight[0, 0].item() - done)
"""
    result = run_python("-c", script, XLA_CLIENT_MEM_FRACTION="0.02")
    assert result.stdout == "True 1.0\n", result.stderr[-2000:]
