import pytest
import torch
from tiny import Trainer

import wholeop


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The export of a fresh Trainer. Tests copy it before they change it."""
    torch.manual_seed(0)
    trainer, path = Trainer(), tmp_path_factory.mktemp("exports") / "llama"
    wholeop.export(
        trainer.step, trainer.batch(), path, model=trainer.model, optimizer=trainer.optimizer
    )
    return path
