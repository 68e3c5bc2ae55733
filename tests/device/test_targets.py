"""In-place and `out=` targets that are also arguments, and scalars that a plan must not hide."""

import pytest
import torch

import wholeop
from support import DEVICE, assert_parity, sample


def test_an_out_that_is_an_operand_is_not_resized():
    x = torch.ones(1, device=DEVICE)
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        torch.add(x, torch.ones(3, device=DEVICE), out=x)
    assert x.tolist() == [1]
    y = torch.ones(2, 3, device=DEVICE)
    torch.mm(y, torch.ones(3, 4, device=DEVICE), out=y)
    wholeop.sync()
    assert y.tolist() == [[3] * 4] * 2


def test_a_tensor_may_be_filled_with_its_own_element():
    def function(x, index):
        a, b, c = x.clone(), x.clone(), x.clone()
        a[a > 0] = a[0, 0]
        return a, b.masked_fill_(b > 0, b[0, 0]), c.index_fill_(0, index, c[0, 0])

    assert_parity(function, sample(3, 4), torch.tensor([2]), differentiate=False)


def test_a_refused_scalar_is_refused_after_one_that_was_taken():
    x = torch.tensor([200], dtype=torch.uint8).to(DEVICE)
    assert (x // 300).item() == 200 // 44
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (x // 256).cpu()
    chances = torch.empty(3, device=DEVICE).bernoulli_(torch.tensor(0.5))
    with pytest.raises(RuntimeError):
        chances.bernoulli_(torch.tensor(1.5)).cpu()
