"""Device tensors are ordinary tensors."""

import copy
import io

import pytest
import torch
from torch import nn

import wholeop
from support import DEVICE, assert_parity, sample

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"]
DTYPES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@pytest.mark.parametrize("name", DTYPES)
def test_each_dtype_goes_there_and_back(name):
    dtype = getattr(torch, name)
    x = torch.randint(2 if name == "bool" else 120, (3, 2 * dtype.itemsize)).byte().view(dtype)
    moved = x.to(DEVICE)
    assert type(moved) is torch.Tensor
    assert torch.equal(moved.cpu(), x)
    assert torch.equal(moved.T.contiguous().cpu(), x.T)
    assert torch.equal(torch.ones(2, dtype=dtype, device=DEVICE).cpu(), torch.ones(2, dtype=dtype))


def test_printing_runs_one_program():
    x = sample(4, 8)
    with wholeop.options(strict=True):
        text = str(x.to(DEVICE) * 1)
    assert text.split("device")[0].rstrip(", \n") == str(x).removesuffix(")")
    assert wholeop.metrics().executions == 1


def test_in_place_and_out_variants():
    def function(x, y):
        out = x.new_empty(0)
        torch.add(x, y, alpha=2, out=out)
        half = x.bfloat16().add_(y)
        return out, half, x.clone().tanh_(), x.clone().gt_(y), torch.sum(x, 0, out=y.clone())

    assert_parity(function, sample(3, 4), sample(4), differentiate=False)


def test_a_module_moves_in_place():
    model = nn.Linear(2, 2)
    weight = model.weight
    model(torch.ones(2)).sum().backward()
    model.to(DEVICE)
    assert model.weight is weight
    assert (weight.device.type, weight.grad.device.type) == (DEVICE, DEVICE)
    assert weight.grad.tolist() == [[1, 1], [1, 1]]


def test_saving_loading_and_copying():
    model = nn.Linear(3, 2).to(DEVICE)
    with torch.no_grad():
        model.weight.mul_(2)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    expected = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    for place in (None, "cpu"):
        file.seek(0)
        loaded = torch.load(file, map_location=place)
        assert loaded["bias"].device.type == (place or DEVICE)
        torch.testing.assert_close(loaded, expected, check_device=False)
    twin = copy.deepcopy(model)
    torch.testing.assert_close({k: v.cpu() for k, v in twin.state_dict().items()}, expected)


def test_a_pinning_data_loader_still_works():
    batches = list(torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True))
    assert [batch.to(DEVICE, non_blocking=True).tolist() for batch in batches] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_histc_takes_integers_as_accelerators_do(mode):
    experts = torch.tensor([0, 3, 3, 6, 7, 1, 3], dtype=torch.int32)
    with mode(), wholeop.options(strict=True):
        counts = torch.histc(experts.to(DEVICE), bins=7, min=0, max=6)
    torch.testing.assert_close(counts.cpu(), experts.bincount()[:7].int())


@pytest.mark.both_ways
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
@pytest.mark.parametrize("settings", [(7, 0, 6), (3, -5, 100), (64, 0, 63)])
def test_counting_integers_needs_no_float64(dtype, settings):
    x = torch.randint(-9, 110, (3, 40), dtype=dtype)
    counts = torch.histc(x.to(DEVICE), *settings)
    assert "f64>" not in wholeop.stablehlo(counts)
    assert counts.cpu().equal(torch.histc(x.double(), *settings).to(dtype))


def test_a_copy_on_the_host_has_not_been_changed():
    x = torch.ones(4, 4, device=DEVICE)
    assert [each.cpu()._version for each in (x, x[1], x.view(16))] == [0, 0, 0]
