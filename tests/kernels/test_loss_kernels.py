import itertools
from functools import partial
from math import inf, nan

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.both_ways

KERNELS = {"cross_entropy", "cross_entropy_backward"}
SETTINGS = [
    {},
    {"reduction": "sum", "weighted": True, "ignore_index": 2},
    {"reduction": "none", "label_smoothing": 0.2},
    {"weighted": True, "label_smoothing": 0.3},
]


def loss(logits, target, weight, weighted=False, **settings):
    return functional.cross_entropy(logits, target, weight if weighted else None, **settings)


def loss_inputs(rows, classes, settings):
    """The loss's gradient, the target and the class weights."""
    target = torch.randint(classes, (rows,))
    target[1::5] = settings.get("ignore_index", -100)
    shape = (rows,) if settings.get("reduction") == "none" else ()
    return torch.rand(shape) + 0.5, target, torch.rand(classes) + 0.5


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("shape", [(9, 5), (13, 9001)], ids=str)
def test_cross_entropy_is_accurate(shape, settings, dtype, with_gradients, check_accuracy):
    gradient, *rest = loss_inputs(*shape, settings)
    function = with_gradients(partial(loss, **settings), (0,))
    check_accuracy(function, [gradient, 3 * torch.randn(shape), *rest], KERNELS, dtype)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_of_extreme_values(smoothing, with_gradients, check_extremes):
    logits = torch.randn(9, 91)
    logits[0, 7], logits[1, 7], logits[2, 7], logits[3, 0] = inf, nan, -inf, -inf
    logits[4], logits[5], logits[6, 3] = -inf, logits[5] + 1e6, nan
    target = torch.tensor([0, 0, 0, 0, 0, 0, -100, -100, 90])
    function = partial(functional.cross_entropy, reduction="none", label_smoothing=smoothing)
    check_extremes(with_gradients(function), [torch.randn(9), logits, target], KERNELS)


def test_a_class_that_never_occurs_may_weigh_infinitely(with_gradients, check_extremes):
    target = torch.tensor([1, -100, 2, 2])
    weight = 1 / target[target >= 0].bincount(minlength=4)
    inputs = [torch.ones(()), torch.randn(4, 4), target, weight]
    check_extremes(with_gradients(functional.cross_entropy, (0,)), inputs, KERNELS)


def test_all_targets_ignored(with_gradients, check_extremes):
    inputs = [torch.ones(()), torch.randn(4, 5), torch.full((4,), -100)]
    check_extremes(with_gradients(functional.cross_entropy), inputs, KERNELS)


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [*itertools.product([(9, 7, 5), (301, 45, 1031)], SETTINGS), ((33, 9, 4500), SETTINGS[0])],
    ids=str,
)
def test_linear_cross_entropy_is_accurate(sizes, settings, dtype, with_gradients, check_accuracy):
    def head(x, weight, bias, *rest):
        return loss(functional.linear(x, weight, bias), *rest, **settings)

    rows, width, classes = sizes
    gradient, *rest = loss_inputs(rows, classes, settings)
    layer = [
        torch.randn(rows, width),
        torch.randn(classes, width) / width**0.5,
        torch.randn(classes),
    ]
    function = with_gradients(head, (0, 1, 2))
    check_accuracy(function, [gradient, *layer, *rest], {"linear_cross_entropy"}, dtype)


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("sizes", [(150, 7, 33), (1, 7, 5), (9, 1, 5), (6, 6, 6)], ids=str)
def test_a_weight_of_width_by_classes(sizes, wanted, with_gradients, check_accuracy):
    rows, width, classes = sizes
    function = with_gradients(lambda x, w, target: functional.cross_entropy(x @ w, target), wanted)
    inputs = [
        torch.randn(rows, width),
        torch.randn(width, classes),
        torch.randint(classes, (rows,)),
    ]
    check_accuracy(function, [torch.ones(()), *inputs], {"linear_cross_entropy"})


IGNORED_ROWS = {
    "most": lambda row: row % 7 != 3,
    "prompts": lambda row: row % 150 < 40,
    "the end": lambda row: row > 350,
}


def head_of(**settings):
    def loss_of(x, weight, bias, target):
        return functional.cross_entropy(functional.linear(x, weight, bias), target, **settings)

    return loss_of


def head_inputs(is_ignored, rows=450):
    target = torch.randint(300, (rows,)).masked_fill(is_ignored(torch.arange(rows)), -100)
    return [torch.randn(rows, 20), torch.randn(300, 20) / 4, torch.randn(300), target]


@pytest.mark.both_ways
@pytest.mark.parametrize("ignored", IGNORED_ROWS)
@pytest.mark.parametrize("settings", [{"label_smoothing": 0.1}, {"reduction": "none"}], ids=str)
def test_a_head_with_many_ignored_rows(ignored, settings, dtype, with_gradients, check_accuracy):
    inputs = head_inputs(IGNORED_ROWS[ignored])
    gradient = torch.randn_like(head_of(**settings)(*inputs))
    function = with_gradients(head_of(**settings))
    check_accuracy(function, [gradient, *inputs], {"linear_cross_entropy"}, dtype)


@pytest.mark.parametrize("place", [None, 0, 1, 2], ids=["finite", "input", "weight", "bias"])
def test_ignored_rows_keep_their_nan(place, with_gradients, check_extremes):
    inputs = head_inputs(lambda row: row >= 0, rows=60)
    if place is not None:
        inputs[place].view(-1)[45] = inf
    function = with_gradients(head_of(reduction="sum"))
    check_extremes(function, [torch.tensor(1.0), *inputs], {"linear_cross_entropy"})
