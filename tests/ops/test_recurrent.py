"""Recurrent layers against eager."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import wholeop
from support import DEVICE, assert_parity, composites, sample

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "packed_lstm": lambda: nn.LSTM(3, 4, proj_size=2, bidirectional=True),
    "lstm_without_bias": lambda: nn.LSTM(3, 4, bias=False),
    # Dropping everything is the one mask that both devices draw alike.
    "gru": lambda: nn.GRU(3, 4, 2, dropout=1.0),
    "packed_gru_without_bias": lambda: nn.GRU(3, 4, bias=False),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    packs = name.startswith("packed")
    layer = LAYERS[name]()
    parameters = dict(layer.named_parameters())

    def run(x, *weights):
        if packs:
            x = pack_padded_sequence(x, torch.tensor([1, 2]), enforce_sorted=False)
        y, state = functional_call(layer, dict(zip(parameters, weights, strict=True)), (x,))
        states = state if isinstance(state, tuple) else [state]
        return [pad_packed_sequence(y)[0] if packs else y, *states]

    assert_parity(run, sample(2, 2, 3), *parameters.values())


@pytest.mark.parametrize(("kind", "name"), [(nn.LSTMCell, "lstm_cell"), (nn.GRUCell, "gru_cell")])
def test_a_cell_is_one_composite_each_way(kind, name):
    cell = kind(3, 4).to(DEVICE)
    cell(sample(2, 3).to(DEVICE))[-1].sum().backward()
    assert composites(wholeop.stablehlo(cell.bias_hh.grad)) == [name, f"{name}_backward"]


def test_second_derivatives():
    def run(x, w):
        y = torch.lstm_cell(x, (x, x), w, w)[0] + torch.gru_cell(x, x, w[:9], w[3:])
        return torch.autograd.grad(y.sum(), (x, w), create_graph=True)

    assert_parity(run, sample(2, 3), sample(12, 3))
