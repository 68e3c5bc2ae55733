"""A very long program that has to be compiled runs in pieces, most of which are alike."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, interpreting
from wholeop import engine

pytestmark = pytest.mark.compiled

LAYERS = 350


class Trainer:
    """Each layer has about 20 ops in the two passes. Its frozen weights keep the update short."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.frozen = [(torch.randn(4, 4) / 4).to(device) for _ in range(2 * LAYERS + 40)]
        self.scale, self.head = (torch.rand(n, 4).to(device).requires_grad_() for n in (1, 5))
        self.x, self.labels = torch.randn(3, 4).to(device), torch.arange(3).to(device)
        self.optimizer = torch.optim.AdamW([self.scale, self.head], 0.01)

    def step(self, layers):
        """The gradients are never zeroed, so each step adds to them in place."""
        x = self.x
        for a, b in zip(self.frozen[:layers], self.frozen[-layers:], strict=True):
            x = x + ((x @ a).tanh() * self.scale + (x @ b).sin()) / 256
        loss = F.cross_entropy(F.linear(x, self.head), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def state(self):
        return [x.detach().cpu() for x in (self.scale, self.head, self.scale.grad, self.head.grad)]


def test_a_long_step_trains_as_eager_and_a_longer_one_shares_its_pieces(programs):
    ours, eager = Trainer(DEVICE), Trainer("cpu")
    compiles = []
    with wholeop.options(strict=True):
        for layers in (LAYERS, LAYERS, LAYERS, LAYERS + 20):
            wholeop.reset_metrics()
            assert ours.step(layers) == pytest.approx(eager.step(layers), rel=1e-5)
            compiles.append(wholeop.metrics().compiles)
    assert wholeop.metrics().executions > 10
    assert wholeop.metrics().kernels["linear_cross_entropy"] == 1
    assert compiles[0] < 10
    assert compiles[2] == 0
    assert compiles[3] < 4
    assert max(text.count("stablehlo.sine") for text in programs) < LAYERS / 2
    assert {text.count('"composite.adamw"') for text in programs} == {0, 2}
    torch.testing.assert_close(ours.state(), eager.state())


def test_a_piece_that_fails_undoes_the_whole_backward_pass():
    ours, eager = Trainer(DEVICE), Trainer("cpu")
    ours.step(1)
    eager.step(1)

    def refuse(_):
        # By then, the head has its new gradient.
        if wholeop.metrics().kernels["linear_cross_entropy"] > 0:
            raise RuntimeError("no compile")

    wholeop.reset_metrics()
    engine.observers.append(refuse)
    try:
        with pytest.raises(RuntimeError, match="no compile"):
            ours.step(LAYERS + 1)
    finally:
        engine.observers.pop()
    torch.testing.assert_close(ours.state(), eager.state())
    assert ours.step(1) == pytest.approx(eager.step(1))
    torch.testing.assert_close(ours.state(), eager.state())


def test_an_interpreted_program_stays_whole():
    ours = Trainer(DEVICE)
    with interpreting("always"):
        ours.step(1)
        wholeop.reset_metrics()
        ours.step(LAYERS)
    assert wholeop.metrics().executions == 1
