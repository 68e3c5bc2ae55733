"""Recurrent layers against eager."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import wholeop
from support import DEVICE, assert_parity, composites, sample

pytestmark = [pytest.mark.filterwarnings("ignore:LSTM with projections"), pytest.mark.both_ways]

LAYERS = {
    "packed_lstm": lambda: nn.LSTM(3, 4, proj_size=2, bidirectional=True),
    "projected_lstm": lambda: nn.LSTM(3, 4, 2, bias=False, proj_size=3),
    "lstm_without_bias": lambda: nn.LSTM(3, 4, bias=False),
    # Dropping everything is the one mask that both devices draw alike.
    "gru": lambda: nn.GRU(3, 4, 2, dropout=1.0),
    "packed_gru_without_bias": lambda: nn.GRU(3, 4, bias=False),
    "packed_lstm_both_ways": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "packed_gru_both_ways": lambda: nn.GRU(3, 4, 2, bidirectional=True, batch_first=True),
    "packed_rnn": lambda: nn.RNN(3, 4, bidirectional=True),
    "lstm_batch_first": lambda: nn.LSTM(3, 4, 2, batch_first=True),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    packs = name.startswith("packed")
    layer = LAYERS[name]()
    parameters = dict(layer.named_parameters())

    def run(x, *weights):
        if packs:
            x = pack_padded_sequence(x, torch.tensor([1, 5, 3]), enforce_sorted=False)
        y, state = functional_call(layer, dict(zip(parameters, weights, strict=True)), (x,))
        states = state if isinstance(state, tuple) else [state]
        return [pad_packed_sequence(y)[0] if packs else y, *states]

    assert_parity(run, sample(5, 3, 3), *parameters.values())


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


KINDS = {
    "lstm": nn.LSTM,
    "lstm projected": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "rnn": nn.RNN,
}


@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_is_one_loop_each_way_however_long(kind, is_cast):
    name = kind.split()[0]

    def emitted(length):
        layer = KINDS[kind](3, 4).to(DEVICE)
        with torch.autocast(DEVICE, enabled=is_cast):
            output = layer(sample(length, 2, 3).to(DEVICE))[0]
        output.sum().backward()
        return wholeop.stablehlo([weight.grad for weight in layer.parameters()])

    short, long = emitted(5), emitted(500)
    assert composites(long) == [name, f"{name}_backward"]
    assert long.count("stablehlo.while") == 2
    assert len(long.splitlines()) == len(short.splitlines())


@pytest.mark.parametrize("name", KINDS)
def test_second_derivatives_of_a_layer_that_is_called_twice(name):
    layer = KINDS[name](3, 4)
    names = [name for name, _ in layer.named_parameters()]

    def run(x, *weights):
        named = dict(zip(names, weights, strict=True))
        packed = pack_padded_sequence(x, torch.tensor([3, 2]))
        y = functional_call(layer, named, (packed, functional_call(layer, named, (x,))[1]))[0]
        return torch.autograd.grad(y.data.square().sum(), (x, *weights), create_graph=True)

    assert_parity(run, sample(3, 2, 3), *layer.parameters(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_gives_eagers_types_and_at_most_its_error(kind, packs, dtype):
    def run(device, is_cast=True):
        model = copy.deepcopy(layer).to(device)
        x = given.to(device, dtype if is_cast else torch.float32, copy=True).requires_grad_()
        packed = pack_padded_sequence(x, torch.tensor([6, 4, 1])) if packs else x
        with torch.autocast(device, enabled=is_cast), wholeop.options(strict=True):
            output, state = model(packed)
        results = [output.data if packs else output, *tree_leaves(state)]
        sum(each.float().square().sum() for each in results).backward()
        return [each.cpu() for each in (*results, x.grad, *(p.grad for p in model.parameters()))]

    def error(tensors):
        return sum((x - y).square().sum() for x, y in zip(tensors, exact, strict=True)).sqrt()

    layer, given = KINDS[kind](3, 4, 2, bidirectional=True), sample(6, 3, 3).bfloat16()
    exact, eager, found = run("cpu", is_cast=False), run("cpu"), run(DEVICE)
    assert [each.dtype for each in found] == [each.dtype for each in eager]
    assert error(found) <= 2 * error(eager)


def test_second_derivatives_under_autocast():
    def run(device):
        x = given.to(device, copy=True).requires_grad_()
        with torch.autocast(device):
            output = copy.deepcopy(layer).to(device)(x)[0]
        torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().sum().backward()
        return x.grad.cpu()

    layer, given = nn.GRU(3, 4), sample(4, 2, 3)
    torch.testing.assert_close(run(DEVICE), run("cpu"), atol=0.02, rtol=0.05)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_saves_nothing(mode):
    layer, x = nn.LSTM(3, 4), sample(6, 3)
    with mode():
        expected = layer(x)
    layer.to(DEVICE)
    with mode():
        found = layer(x.to(DEVICE))
        assert '"workspace"' not in wholeop.stablehlo(found[0])
    torch.testing.assert_close(found, expected, check_device=False)
    assert wholeop.metrics().composites["lstm"] == 1


def test_weights_of_the_wrong_shape_get_eagers_error():
    x, h, w = (sample(*shape).to(DEVICE) for shape in ((5, 2, 3), (1, 2, 4), (12, 4)))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.gru(x, h, [w, w], False, 1, 0.0, False, False, False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_what_may_change_between_the_passes_is_as_in_eager(kind, is_frozen):
    def run(device):
        model = copy.deepcopy(layer).to(device).requires_grad_(not is_frozen)
        x = given.clone().to(device).requires_grad_()
        loss = model(x)[0].sum()
        model.weight_hh_l0.data = model.weight_hh_l0.data * 3
        if is_frozen and kind is not nn.LSTM:
            with torch.no_grad():
                x.mul_(2)
        loss.backward()
        return x.grad.cpu()

    layer, given = kind(3, 4), sample(5, 2, 3)
    torch.testing.assert_close(run(DEVICE), run("cpu"))
