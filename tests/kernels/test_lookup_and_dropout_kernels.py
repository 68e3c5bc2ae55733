import functools
from functools import partial
from math import inf

import pytest
import torch
from torch.nn import functional

import wholeop
from support import DEVICE


@pytest.mark.parametrize("p", [0.0, 0.1, 1.0])
def test_dropout_gives_the_bits_of_its_decomposition(p, variant, dtype, with_gradients, on_device):
    def dropout(x):
        torch.manual_seed(2**40 + 3)
        return torch.native_dropout(x, p, True)[0]

    inputs = torch.randn(2, 211, 173).to(dtype)
    inputs[:, 0] = inf
    kernels = {"dropout", "dropout_backward"}
    found, expected = (on_device(with_gradients(dropout), inputs, k) for k in (kernels, set()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("index_type", [torch.int64, torch.int32])
@pytest.mark.parametrize("settings", [{}, {"padding_idx": 3, "scale_grad_by_freq": True}], ids=str)
def test_embedding_backward(settings, index_type, dtype, with_gradients, check_accuracy):
    indices = (torch.randint(50, (7, 60)) ** 2 + 3).to(index_type)
    inputs = [torch.randn(7, 60, 131), indices, torch.randn(2405, 131)]
    function = with_gradients(partial(functional.embedding, **settings))
    check_accuracy(function, inputs, {"embedding_backward"}, dtype)


def test_a_tied_table_is_added_to_in_place(with_gradients, check_accuracy):
    function = with_gradients(lambda ids, table: functional.embedding(ids, table) @ table.T)
    inputs = [torch.randn(39, 20), torch.randint(20, (39,)), torch.randn(20, 7)]
    results = function(*(x.to(DEVICE) for x in inputs))
    assert "stablehlo.add" not in wholeop.stablehlo(results, stage="final")
    del results
    check_accuracy(function, inputs, {"embedding_backward", "mm"})


@pytest.mark.both_ways
def test_sums_with_an_embeddings_gradient(check_accuracy):
    def totals(addend, gradient, ids, alpha):
        def table():
            return torch.ops.aten.embedding_dense_backward(gradient, ids, 5, -1, False)

        twice = table()
        sums = [addend.T.add(table(), alpha=alpha), table().add(addend.T * 2, alpha=alpha)]
        return [*sums, table() + table() + table(), twice + twice, table() + addend[:, 0]]

    inputs = [torch.randn(7, 5), torch.randn(9, 7), torch.randint(5, (9,))]
    for alpha in (1, 3, 1):
        check_accuracy(functools.partial(totals, alpha=alpha), inputs, {"embedding_backward"})


@pytest.mark.both_ways
def test_an_addend_that_lives_on_is_not_overwritten(check_accuracy):
    def total(addend, gradient, ids):
        return [
            addend + torch.ops.aten.embedding_dense_backward(gradient, ids, 5, -1, False),
            addend,
        ]

    inputs = [torch.randn(5, 7), torch.randn(9, 7), torch.randint(5, (9,))]
    check_accuracy(total, inputs, {"embedding_backward"})
