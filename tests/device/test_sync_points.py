"""Ops whose shapes depend on the data."""

import pytest
import torch

import wholeop
from support import DEVICE, assert_parity, sample

IDS = torch.tensor([3, 1, 1, 0, 3, 3])


def assign(x, mask, values):
    x = x.clone()
    x[mask] = values
    return x


CASES = {
    "nonzero": lambda x, ids: [(x > 0).nonzero(), *torch.where(x < 0), (x > 9).nonzero()],
    "masked_select": lambda x, ids: [x.masked_select(x > 0), x.masked_select(x[0] > 0)],
    "mask": lambda x, ids: [x[x > 0], x[ids == 3], x[:, x[0] > 0], x[ids == 1, 1:], x[x > 9]],
    "mask beside indices": lambda x, ids: x[ids == 1, ids[:2]],
    "assignment": lambda x, ids: [assign(x, x > 0, x[x > 0] * 2), assign(x, ids == 3, x[0])],
    "unique": lambda x, ids: [
        *ids.unique(return_inverse=True, return_counts=True),
        *ids.unique_consecutive(return_counts=True),
        ids.view(3, 2).unique(dim=0),
    ],
    "bincount": lambda x, ids: [ids.bincount(), ids.bincount(x[:, 0].detach(), minlength=6)],
    "repeat_interleave": lambda x, ids: x.repeat_interleave(ids, dim=0),
}


@pytest.mark.parametrize("name", CASES)
def test_they_are_counted_and_strict_mode_allows_them(name):
    assert_parity(CASES[name], sample(6, 4), IDS)
    assert wholeop.metrics().sync_points


def test_one_value_through_a_mask_needs_no_read():
    x = sample(6, 4).to(DEVICE)
    x[x > 0] = 0.0
    assert wholeop.metrics().executions == 0
    assert not wholeop.metrics().sync_points


def test_a_mask_of_the_wrong_shape_is_an_index_error():
    x = sample(6, 4).to(DEVICE)
    with pytest.raises(IndexError, match="shape of the mask"):
        x[x[0] > 0]
