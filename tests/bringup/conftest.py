import pytest
import torch
from torch import nn

import wholeop


@pytest.fixture(scope="package")
def export_network(tmp_path_factory):
    """Exports a step with a few kinds of composite, some of them twice."""

    def export(**settings):
        torch.manual_seed(0)
        hidden = [nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()]
        model = nn.Sequential(nn.Embedding(11, 8), *hidden, nn.Dropout(0.2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

        def step(ids):
            loss = model(ids).tanh().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        path = tmp_path_factory.mktemp("bringup") / "export"
        wholeop.export(step, torch.arange(6), path, model=model, optimizer=optimizer, **settings)
        return path

    return export


@pytest.fixture(scope="package")
def network(export_network):
    return export_network()
