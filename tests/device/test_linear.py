"""A linear layer has one autograd node, and behaves as eager's four do."""

import pytest
import torch
import torch.nn.functional as F

from support import DEVICE, assert_parity, sample


@pytest.mark.parametrize("shape", [(3,), (5, 3), (2, 5, 3), (1, 1, 2, 3)], ids=str)
def test_values_and_gradients_in_any_layout(shape):
    def run(x, w, b):
        flipped = x.transpose(0, -2) if x.dim() > 2 else x
        plain = [F.linear(x, w), F.linear(x, w, b).relu_(), F.linear(x, w.detach(), b)]
        return [
            *plain,
            F.linear(flipped, w.T.contiguous().T, b),
            F.linear(x.detach(), w[1:]).mT if x.dim() > 1 else b,
        ]

    assert_parity(run, sample(*shape), sample(4, 3), sample(4))


def test_second_and_batched_derivatives():
    def run(x, w, b):
        y = F.linear(x, w, b).square()
        seeds = torch.stack([torch.ones_like(y), y.detach()])
        batched = torch.autograd.grad(y, (x, w, b), seeds, True, is_grads_batched=True)
        return [*batched, *torch.autograd.grad(y.sum(), (x, w, b), create_graph=True)]

    assert_parity(run, sample(2, 5, 3), sample(4, 3), sample(4), rtol=1e-4, atol=1e-4)


def test_it_saves_what_eager_saves():
    x, w = sample(2, 5, 3).to(DEVICE), sample(4, 3).to(DEVICE).requires_grad_()
    y = F.linear(x, w)
    with torch.no_grad():
        w.add_(1)
    y.sum().backward(retain_graph=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_an_update_between_the_passes_is_noticed(kind):
    x, w = (sample(3, 3).to(DEVICE).requires_grad_() for _ in range(2))
    y = F.linear(x, w).sum()
    y.backward(retain_graph=True)
    kind([w]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)], ids=str)
def test_data_that_is_replaced_between_the_passes(shape, create_graph):
    def run(device):
        x, w = (each.to(device).requires_grad_() for each in (given.clone(), weight.clone()))
        y = F.linear(x, w).square().sum()
        x.data, w.data = x.data * 2, w.data * 3
        first = torch.autograd.grad(y, (x, w), create_graph=create_graph)
        if create_graph:
            first += torch.autograd.grad(sum(each.square().sum() for each in first), (x, w))
        return [each.cpu() for each in first]

    given, weight = sample(*shape), sample(4, 3)
    torch.testing.assert_close(run(DEVICE), run("cpu"), rtol=1e-4, atol=1e-3)


def test_data_of_another_shape_is_refused_in_the_backward_pass():
    x, w = (sample(3, 3).to(DEVICE).requires_grad_() for _ in range(2))
    y = F.linear(x, w).sum()
    w.data = w.data.new_empty(0)
    with pytest.raises(RuntimeError):
        y.backward()


def test_a_backward_pass_under_autocast_multiplies_as_eager_does():
    def run(device):
        x, w = (each.to(device).requires_grad_() for each in (given.clone(), weight.clone()))
        y = F.linear(x, w).square().sum()
        with torch.autocast(device, torch.bfloat16):
            return [each.cpu() for each in torch.autograd.grad(y, (x, w))]

    given, weight = sample(2, 5, 3), sample(4, 3)
    torch.testing.assert_close(run(DEVICE), run("cpu"))


def test_a_transposed_operand_has_a_transposed_gradient():
    def strides(device):
        x, w = (torch.ones(3, 4, device=device).T.requires_grad_() for _ in range(2))
        return [each.stride() for each in torch.autograd.grad(F.linear(x, w).sum(), (x, w))]

    assert strides(DEVICE) == strides("cpu")
