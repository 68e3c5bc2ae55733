"""Indices and values that eager refuses, and the ranges that spare a check."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, INF, assert_parity, sample

# Each gets a matrix of 3 by 3 and the indices [0, 1, 3].
REFUSED = {
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, -i[None, :2], 1.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "amax"),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x[0].index_add(0, i, x[1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "index_fill": lambda x, i: x.index_fill(0, -i - 1, 0),
    "take": lambda x, i: x.take(3 * i),
    "sorter": lambda x, i: torch.searchsorted(x[0], x, sorter=i),
    "masked_scatter": lambda x, i: x.masked_scatter(i > 0, x[0]),
    "histc": lambda x, i: (x * INF).histc(),
    "nll_loss2d": lambda x, i: F.nll_loss(x[None, :, None], i[None, None]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[0], i),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x.abs() + 1.5, x.sigmoid()),
    "bag_index": lambda x, i: F.embedding_bag(i, x, i[:2]),
    "bag_offset": lambda x, i: F.embedding_bag(i[:2], x, i),
    "segment_lengths": lambda x, i: torch.segment_reduce(x, "sum", lengths=i),
    "ctc_length": lambda x, i: F.ctc_loss(x[:, None], i[None, 1:2], [4], [1]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_have_eagers_type(name):
    x, i = sample(3, 3), torch.tensor([0, 1, 3])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        REFUSED[name](x, i)
    with wholeop.options(strict=True), pytest.raises(expected.type) as found:
        REFUSED[name](x.to(DEVICE), i.to(DEVICE)).cpu()
    assert not isinstance(found.value, NotImplementedError)


def test_too_many_categories_are_refused_as_in_eager():
    with pytest.raises(RuntimeError, match="number of categories"):
        torch.ones(2**24 + 1, device=DEVICE).multinomial(1).cpu()


def test_a_ctc_label_out_of_range_raises():
    with pytest.raises(IndexError, match="3 classes"):
        F.ctc_loss(sample(4, 1, 3).to(DEVICE), torch.tensor([[3]]).to(DEVICE), [4], [1]).cpu()


def test_other_ctc_lengths_need_no_new_program(programs):
    scores, labels = sample(5, 2, 3).to(DEVICE), torch.tensor([[1, 2], [2, 2]]).to(DEVICE)
    first = F.ctc_loss(scores, labels, [5, 4], [2, 1]).item()
    compiled = len(programs)
    assert F.ctc_loss(scores, labels, [3, 5], [1, 1]).item() != first
    assert len(programs) == compiled


def test_places_are_used_without_a_check():
    x = sample(6).to(DEVICE)
    places = [
        x.argsort(),
        x.topk(2).indices,
        x.argmax(0, keepdim=True),
        x.max(0, keepdim=True).indices,
        torch.bucketize(x, x[:5]),
        torch.randperm(6, device=DEVICE),
        torch.randint(6, (3,), device=DEVICE),
    ]
    picked = [x[i] for i in places]
    assert wholeop.metrics().executions == 0
    assert "stablehlo.or" not in wholeop.stablehlo(picked).split("func.func private")[0]


def test_topk_gives_ties_to_the_lowest_index():
    x = torch.tensor([1.0, 0.0, 2.0, -0.0, 2.0, 1.0, 0.0] * 30)
    for dtype in (torch.float32, torch.int64):
        for largest in (True, False):
            found = x.to(DEVICE, dtype).topk(70, largest=largest).indices.cpu()
            assert torch.equal(found, x.argsort(stable=True, descending=largest)[:70])


def test_large_tensors():
    def run(table, words):
        starts = torch.arange(0, 301, 50, device=words.device)
        return [
            table.topk(5, 0).values,
            F.glu(table),
            F.pdist(table.view(4, -1), INF),
            *(
                F.embedding_bag(words, table, starts, mode=mode, include_last_offset=True)
                for mode in ("sum", "mean", "max")
            ),
        ]

    assert_parity(run, sample(9000, 8), torch.randint(9000, (300,)))


@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.T.index_select(1, i),
        lambda x, i: F.embedding(i, x),
    ],
)
def test_an_empty_result_still_needs_good_indices(look_up, is_pending):
    x, i = sample(3, 0), torch.tensor([0, 3])
    assert_parity(look_up, x, i // 2)
    with pytest.raises(RuntimeError):
        look_up(x, i)
    index = i.to(DEVICE).abs() if is_pending else i.to(DEVICE)
    with pytest.raises(RuntimeError, match="index 3 is out of range"):
        (look_up(x.to(DEVICE), index), wholeop.sync(wait=True))
