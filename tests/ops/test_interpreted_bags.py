"""Bags of embeddings whose number of indices changes with each batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import wholeop
from support import DEVICE, assert_parity, sample

pytestmark = pytest.mark.interpreted


def offsets_into(count, bags):
    offsets = torch.randint(count + 1, (bags,)).sort().values
    offsets[0] = 0
    return offsets


@pytest.mark.parametrize("has_end", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_changing_sizes(mode, has_end):
    def bags(table, indices, offsets):
        return functional.embedding_bag(
            indices, table, offsets, mode=mode, include_last_offset=has_end
        )

    # The first has as many bags as the table has columns, and the next compare as it does.
    for count, number, width in [(90, 8, 8), (91, 10, 8), (95, 11, 8), (9000, 40, 33), (6, 40, 1)]:
        offsets = offsets_into(count, number)
        if has_end:
            offsets = functional.pad(offsets, (0, 1), value=count)
        inputs = sample(50, width), torch.randint(50, (count,)), offsets
        assert_parity(bags, *inputs, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("has_offsets", [False, True])
def test_offsets_that_are_known_to_ascend_leave_a_step_in_one_program(has_offsets):
    layer = nn.EmbeddingBag(50, 8).to(DEVICE)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    flat = [torch.randint(50, (40,)), offsets_into(40, 9)]
    batch = [each.to(DEVICE) for each in (flat if has_offsets else [flat[0].view(8, 5)])]
    layer(*batch).sum().backward()
    optimizer.step()
    assert wholeop.metrics().executions == 1


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5]], ids=str)
def test_bad_offsets_are_refused_after_good_ones(offsets):
    table, indices = sample(9, 3).to(DEVICE), torch.arange(4).to(DEVICE)
    given = torch.arange(len(offsets)).to(DEVICE)
    functional.embedding_bag(indices, table, given).cpu()
    given.copy_(torch.tensor(offsets))
    with pytest.raises(RuntimeError, match="offsets"):
        functional.embedding_bag(indices, table, given).cpu()
