"""Jobs as users start them: by torchrun, and by torch_xla's own launcher."""

import re

import jobs
import pytest
import torch
from torch.testing import assert_close

from support import ROOT, run_python


def launch(*command, cwd, **environment):
    result = run_python(*command, cwd=cwd, **jobs.ENVIRONMENT | environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.in_turns
def test_trainer_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(jobs.INTEGRATIONS)
    import hub_models

    script = jobs.SCRIPTS / "trainer.py"
    launch(jobs.SCRIPTS / "torchrun.py", "--nproc-per-node=2", script, cwd=tmp_path)
    first, second = (torch.load(tmp_path / f"results{rank}.pt") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first["resumed"], first["unbroken"], atol=1e-6, rtol=0)

    hub_models.forget_device()
    try:
        model = hub_models.gpt2()
        alone = hub_models.trainer(model, tmp_path, use_cpu=True, optim="sgd", learning_rate=0.5)
        alone.train()
        evaluation = alone.evaluate()["eval_loss"]
    finally:
        hub_models.forget_device()
    assert_close(first["plain"]["weights"], hub_models.weights(model), atol=1e-5, rtol=0)
    assert first["plain"]["losses"] == pytest.approx(hub_models.logged(alone), abs=1e-5)
    assert first["plain"]["evaluation"] == pytest.approx(evaluation, abs=1e-5)


def test_the_example_in_the_docs(tmp_path):
    page = (ROOT / "docs/how-to/data-parallel.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    ending = 'torch.save(model.module.weight.cpu(), f"weight{rank}.pt")'
    script = tmp_path / "train.py"
    script.write_text(f'import os\nrank = os.environ["RANK"]\n{code}{ending}')
    launch(jobs.SCRIPTS / "torchrun.py", "--nproc-per-node=2", script, cwd=tmp_path)
    assert torch.equal(*(torch.load(tmp_path / f"weight{rank}.pt") for rank in range(2)))


def test_torch_xla_replicas(tmp_path):
    script = jobs.SCRIPTS / "xla_replicas.py"
    launch("-m", "wholeop", "run", script, cwd=tmp_path, CPU_NUM_DEVICES="2")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["finished0", "finished1"]


def test_torch_xla_spmd(tmp_path):
    launch("-m", "wholeop", "run", jobs.SCRIPTS / "xla_spmd.py", cwd=tmp_path, CPU_NUM_DEVICES="4")
