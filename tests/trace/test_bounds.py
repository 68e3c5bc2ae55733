"""An index out of range always raises, though StableHLO would clamp it."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, sample

USES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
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
def test_indices_from_pending_floats_raise_at_the_next_read(name, bad):
    x = sample(5, 5).to(DEVICE)
    result = USES[name](x, (torch.tensor([0.0, bad - 1]).to(DEVICE) + 1).long())
    unrelated = x * 2
    message = rf"{name}: index {bad} is out of range.*\n  recorded at .*test_bounds.py:\d+"
    with pytest.raises(IndexError, match=message):
        wholeop.sync()
    with pytest.raises(IndexError, match=message):
        result.cpu()
    torch.testing.assert_close(unrelated.cpu(), x.cpu() * 2)


COMPUTED = {
    "arange": (lambda i: torch.arange(1, 5, device=DEVICE) + 1, True),
    "descending": (lambda i: torch.arange(5, 0, -2, device=DEVICE), True),
    "scaled_sum": (lambda i: torch.full_like(i, 5).add(i, alpha=-2), True),
    "masked_fill": (lambda i: i.masked_fill(i > 1, 5), True),
    "gather": (lambda i: (i + 3).gather(0, i), True),
    "difference": (lambda i: torch.full_like(i, 5).sub(i, alpha=2), True),
    "product": (lambda i: i * i + 1, True),
    "quotient": (lambda i: (i + 15) // 3, True),
    "rounded_quotient": (lambda i: torch.div(i + 9, 2, rounding_mode="trunc"), True),
    "remainder": (lambda i: (i - 1) % 6, True),
    "quotient_of_negatives": (lambda i: (i - 5) // -1, False),
    "cumsum": (lambda i: (i > -1).cumsum(0) + 2, False),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_integer_arithmetic_is_checked_at_the_call(name):
    compute, is_known_on_the_host = COMPUTED[name]  # Each gives indices up to 5.
    table, i = sample(6, 2).to(DEVICE), torch.tensor([0, 2, 1]).to(DEVICE)
    F.embedding(compute(i), table)
    assert wholeop.metrics().executions == (0 if is_known_on_the_host else 1)
    with pytest.raises(IndexError, match="index 5 is out of range for a table of 5 rows"):
        F.embedding(compute(i), table[:5])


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


def test_a_view_of_computed_indices_is_checked_with_no_program():
    table = sample(6, 2).to(DEVICE)
    tokens = (torch.tensor([[2, 1, 2]]).to(DEVICE) + 0).cumsum(1)
    wholeop.sync()
    wholeop.reset_metrics()
    found = F.embedding(tokens[:, -1:], table)
    assert wholeop.metrics().executions == 0
    torch.testing.assert_close(found.cpu(), table.cpu()[None, 5:])
    with pytest.raises(IndexError, match="index 5 is out of range for a table of 5 rows"):
        F.embedding(tokens[:, -1:], table[:5])
    torch.testing.assert_close(F.embedding(tokens[0, :2], table[:5]).cpu(), table.cpu()[2:4])


def test_a_step_with_a_check_keeps_its_loss_fused():
    head = torch.nn.Linear(8, 50).to(DEVICE)
    x = sample(6, 8).to(DEVICE)
    loss = F.cross_entropy(head(x[(x[:, 0] > 0).long()]), torch.arange(6).to(DEVICE)) / 2
    loss.backward()
    assert wholeop.metrics().composites == {"index": 1, "linear_cross_entropy": 1}
