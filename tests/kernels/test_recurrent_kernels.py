"""Recurrent layers and cells, and their gradients."""

import pytest
import torch

from support import INF, NAN, sample

pytestmark = pytest.mark.both_ways

LAYERS = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def kernels_of(name):
    name = name.partition("_")[0]
    return {name, f"{name}_backward"}


def layer(name, lengths=None):
    """In both directions, with the last states in the result."""

    def run(x, h, *weights):
        state = (h, h.flip(0)) if name == "lstm" else h
        settings = [list(weights), True, 1, 0.0, True, True]
        if lengths is None:
            results = getattr(torch, name)(x, state, *settings, False)
        else:
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths)
            results = getattr(torch, name)(packed.data, packed.batch_sizes, state, *settings)
        return torch.cat([each.flatten() for each in results])

    return run


def inputs_for(name, function, time, batch, features, hidden):
    gates = LAYERS[name] * hidden
    shapes = [(gates, features), (gates, hidden), (gates,), (gates,)] * 2
    inputs = [sample(time, batch, features), sample(2, batch, hidden)]
    inputs += [sample(*shape) / (features + hidden) ** 0.5 for shape in shapes]
    return [sample(*function(*inputs).shape), *inputs]


# The last are too wide for a thread to keep its rows to itself.
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (7, 53, 5, 70), (3, 2, 9, 530)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, sizes, check_accuracy, with_gradients):
    inputs = inputs_for(name, layer(name), *sizes)
    check_accuracy(with_gradients(layer(name)), inputs, kernels_of(name))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_sequences_of_different_lengths(name, dtype, check_accuracy, with_gradients):
    function = layer(name, torch.tensor([6, 6, 3, 2, 1]))
    inputs = inputs_for(name, function, 6, 5, 4, 19)
    check_accuracy(with_gradients(function), inputs, kernels_of(name), dtype)


def projected(lengths):
    def run(x, h, c, *weights):
        settings = [(h, c), list(weights), True, 1, 0.0, True, True]
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths)
        results = torch.lstm(packed.data, packed.batch_sizes, *settings)
        return torch.cat([each.flatten() for each in results])

    return run


@pytest.mark.parametrize(("batch", "hidden", "state"), [(1, 2, 1), (53, 90, 70), (2, 530, 150)])
def test_projections(batch, hidden, state, dtype, check_accuracy, with_gradients):
    function = projected(torch.linspace(5, 1, batch).long())
    shapes = [(4 * hidden, 6), (4 * hidden, state), (4 * hidden,), (4 * hidden,), (state, hidden)]
    inputs = [sample(5, batch, 6), sample(2, batch, state), sample(2, batch, hidden)]
    inputs += [sample(*shape) / hidden**0.5 for shape in shapes * 2]
    inputs.insert(0, sample(*function(*inputs).shape))
    check_accuracy(with_gradients(function), inputs, kernels_of("lstm"), dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_extremes(name, check_extremes):
    _, x, *others = inputs_for(name, layer(name), 2, 5, 1, 3)
    x[0, :, 0] = torch.tensor([INF, -INF, NAN, 1e30, -200])
    check_extremes(lambda *given: [layer(name)(*given)], [x, *others], {name.partition("_")[0]})


@pytest.mark.parametrize("name", ["lstm_cell", "gru_cell"])
def test_cells(name, check_accuracy, with_gradients):
    def run(x, h, *weights):
        found = getattr(torch, name)(x, (h, -h) if name == "lstm_cell" else h, *weights)
        return torch.cat(found) if name == "lstm_cell" else found

    gates = 37 * LAYERS[name.partition("_")[0]]
    inputs = [sample(300, 20), sample(300, 37)]
    inputs += [sample(*shape) / 6 for shape in ((gates, 20), (gates, 37), (gates,), (gates,))]
    gradient = sample(*run(*inputs).shape)
    check_accuracy(with_gradients(run), [gradient, *inputs], {name, f"{name}_backward", "mm"})
