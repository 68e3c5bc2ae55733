"""An index out of range always raises, though StableHLO would clamp it."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, sample

USES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "nll_loss": lambda x, i: F.cross_entropy(x[:2], i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "index_select": lambda x, i: x.index_select(0, i),
    "index": lambda x, i: x[:, i],
}


@pytest.mark.parametrize("bad", [5, -6])
@pytest.mark.parametrize("name", USES)
def test_indices_from_the_host_raise_at_once(name, bad):
    x = sample(5, 5).to(DEVICE)
    with pytest.raises(IndexError, match=f"{name}: index {bad} is out of range"):
        USES[name](x, torch.tensor([1, bad]).to(DEVICE))


@pytest.mark.parametrize("bad", [5, -6])
@pytest.mark.parametrize("name", USES)
def test_computed_indices_raise_at_the_next_read(name, bad):
    x = sample(5, 5).to(DEVICE)
    result = USES[name](x, torch.tensor([0, bad - 1]).to(DEVICE) + 1)
    unrelated = x * 2
    message = rf"{name}: index {bad} is out of range.*\n  recorded at .*test_bounds.py:\d+"
    with pytest.raises(IndexError, match=message):
        wholeop.sync()
    with pytest.raises(IndexError, match=message):
        result.cpu()
    torch.testing.assert_close(unrelated.cpu(), x.cpu() * 2)


def test_a_bad_label_beside_ignored_ones_costs_no_state():
    x = sample(3, 4).to(DEVICE)
    labels = F.pad(torch.tensor([9, 2, -1]).to(DEVICE), (0, 1), value=-100)
    with pytest.raises(IndexError, match="index -1 is out of range for 4 classes"):
        F.cross_entropy(x, labels[1:])
    assert x.isnan().sum().item() == 0


def test_only_the_indices_that_are_used_count():
    table = sample(3, 2)
    found = F.embedding(torch.tensor([7, 2, 0]).to(DEVICE)[1:], table.to(DEVICE))
    torch.testing.assert_close(found.cpu(), table[[2, 0]])
