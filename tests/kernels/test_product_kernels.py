import functools
import math
import random
from math import inf, nan

import pytest
import torch
from torch.nn import functional

import wholeop
from support import DEVICE

pytestmark = pytest.mark.both_ways

# Rows, depth and columns: single lines, ragged tiles and panels, and several blocks of each.
SIZES = [
    (1, 1, 1),
    (1, 35, 7),
    (9, 1, 17),
    (7, 33, 1),
    (13, 19, 83),
    (203, 1101, 331),
    (17, 40, 2100),
    # A few rows with a large matrix, which is read where it lies.
    (1, 203, 4203),
    (3, 4001, 17),
    (7, 1, 66001),
    (16, 131, 531),
    (2, 1700, 150),
    # As few columns.
    (531, 131, 3),
    (70, 1700, 16),
]


def final_text(function, *inputs):
    return wholeop.stablehlo(function(*(x.to(DEVICE) for x in inputs)), stage="final")


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_products_in_every_layout(sizes, dtype, check_accuracy):
    def products(a, a_turned, b, b_turned):
        return [x @ y for x in (a, a_turned.mT) for y in (b, b_turned.mT)]

    rows, depth, columns = sizes
    shapes = [(rows, depth), (depth, rows), (depth, columns), (columns, depth)]
    batch = 4096 // math.prod(sizes) + 1  # Any less is left to XLA.
    check_accuracy(products, [torch.randn(batch, *shape) for shape in shapes], {"mm"}, dtype)


@pytest.mark.parametrize("sizes", [(16, 16, 16), (5000, 20, 16)], ids=str)
def test_tiny_and_narrow_products_are_left_to_xla(sizes):
    a, b = torch.randint(3, sizes[:2]).float(), torch.randint(3, sizes[1:]).float()
    assert torch.equal((a.to(DEVICE) @ b.to(DEVICE)).cpu(), a @ b)
    assert not wholeop.metrics().kernels
    assert wholeop.metrics().declined["mm"].startswith("XLA is faster")


def test_views_give_exact_products(variant, dtype, on_device):
    """Small whole numbers have exact sums, so any misplaced element shows."""

    def view(base, rows, columns, rng):
        base = base.permute(rng.sample(range(3), 3))
        for dim, size in enumerate((3, rows, columns)):
            step = rng.choice([1, 1, 1, 2])
            start = rng.randrange(base.size(dim) - size * step)
            base = base[(slice(None),) * dim + (slice(start, start + size * step, step),)]
        if rng.random() < 0.3:
            base = base.narrow(rng.randrange(3), 0, 1).expand(3, rows, columns)
        return base

    def products(a, b):
        rng = random.Random(0)
        sizes = [rng.choices(range(7, 19), k=3) for _ in range(40)]
        return [view(a, m, k, rng) @ view(b, k, n, rng) for m, k, n in sizes]

    inputs = list(torch.randint(-3, 4, (2, 41, 38, 39)).to(dtype))
    torch.testing.assert_close(
        on_device(products, inputs, {"mm"}), products(*inputs), rtol=0, atol=0
    )


def test_a_few_rows_give_exact_products_with_a_large_view(variant, dtype, on_device):
    def products(a, b, c):
        lefts = [
            a[:, :1, 2:],
            a[:, 1:6, :259],
            a[:, :259, 3:12].mT,
            a[:1, :4, :1].expand(2, 4, 259),
        ]
        rights = [b[:, 1:260, 3:], b[:, 2:, :259].mT, b[:1, :1, :258].expand(2, 259, 258)]
        sums = [torch.baddbmm(c, x, rights[0], beta=2) for x in lefts]
        return [*sums, *(x @ y for x in lefts for y in rights)]

    a, b = torch.randint(-1, 2, (2, 2, 261, 261)).to(dtype)
    inputs = [a, b, torch.randint(-3, 4, (2, 1, 258)).to(dtype)]
    found = on_device(products, inputs, {"mm", "baddbmm"})
    torch.testing.assert_close(found, products(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("bias", [(), (83,), (13, 1), (13, 83)], ids=str)
def test_addmm_with_any_bias(bias, dtype, with_gradients, check_accuracy):
    function = with_gradients(lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2))
    inputs = [torch.randn(shape) for shape in [(13, 83), bias, (13, 19), (19, 83)]]
    check_accuracy(function, inputs, {"addmm", "mm"}, dtype)


@pytest.mark.parametrize("depth", [70, 2100])
def test_a_bfloat16_product_is_rounded_once_after_its_bias(depth, variant, on_device):
    """The sums are exact in float32, and have more digits than bfloat16 holds."""

    def products(bias, a, b):
        return [torch.addmm(bias, a[:rows], b) for rows in (97, 144, 145, 301)]

    inputs = [torch.randint(-30, 31, shape) for shape in [(221,), (301, depth), (depth, 221)]]
    found = on_device(products, [x.bfloat16() for x in inputs], {"addmm"})
    torch.testing.assert_close(found, [x.bfloat16() for x in products(*inputs)], rtol=0, atol=0)


def test_few_columns_take_a_bias_and_a_sum(variant, on_device):
    def products(a, b, c):
        return [torch.addmm(c[0], a, b) + c, torch.addmm(c, a, b, beta=2, alpha=-1)]

    inputs = [torch.randint(-3, 4, shape).float() for shape in [(9000, 40), (40, 4), (9000, 4)]]
    found = on_device(products, inputs, {"addmm"})
    torch.testing.assert_close(found, products(*inputs), rtol=0, atol=0)


def test_baddbmm(dtype, with_gradients, check_accuracy):
    inputs = [torch.randn(shape) for shape in [(50, 70, 21), (50, 1, 21), (50, 70, 9), (50, 9, 21)]]
    check_accuracy(with_gradients(torch.baddbmm), inputs, {"baddbmm", "mm"}, dtype)


@pytest.mark.parametrize(("rows", "size"), [(21, 21), (7, 261)])
def test_extreme_values_stay_in_their_rows_and_columns(rows, size, dtype, check_extremes):
    def function(a, b):
        top, turned = a[:rows], a.T[:rows]
        return [top @ b, top @ b.T, turned @ b.T, torch.addmm(top * nan, top, b, beta=0)]

    a, b = torch.randint(-1, 2, (2, size, size)).to(dtype)
    a[3, -1], a[5, 0], b[-1, 7] = inf, nan, -inf
    check_extremes(function, [a, b], {"mm", "addmm"})


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("gelu", functional.gelu),
        ("gelu", lambda x: functional.gelu(x, approximate="tanh")),
        ("silu", functional.silu),
        ("relu", functional.relu),
    ],
)
@pytest.mark.parametrize(("rows", "columns"), [(1, 150), (70, 150), (70, 3)])
@pytest.mark.compiled
def test_bias_and_activation_are_one_call(rows, columns, name, activation, dtype, check_accuracy):
    def layer(x, weight, bias):
        linear = functional.linear(x, weight, bias)
        return [activation(linear), linear]

    inputs = [torch.randn(3, rows, 1100), torch.randn(columns, 1100) / 30, torch.randn(columns)]
    text = final_text(layer, *inputs)
    assert text.count("custom_call") == 1
    assert "transpose" not in text
    check_accuracy(layer, inputs, {"addmm", name}, dtype)


@pytest.mark.parametrize(
    ("function", "sums_left"),
    [
        (lambda a, b: [a @ b + (b @ a + a)], 0),
        (lambda a, b: [b.sin() + torch.addmm(b[0], a, b)], 0),
        (lambda a, b: [(a @ b).T + a], 1),
        (lambda a, b: [a @ b + a[0]], 1),
        (lambda a, b: [(c := a @ b) + c], 1),
        (lambda a, b: [(c := a @ b) + a, c], 1),
        (lambda a, b: [(c := a @ b) + c.cos()], 1),
    ],
)
def test_a_sum_joins_a_product_that_nothing_else_reads(function, sums_left, check_accuracy):
    inputs = list(torch.randn(2, 21, 21))
    assert final_text(function, *inputs).count("stablehlo.add") == sums_left
    kernels = {"addmm" if "addmm" in final_text(function, *inputs) else "mm"}
    check_accuracy(function, inputs, kernels)


@pytest.mark.parametrize(
    "options",
    [{"kernels": False}, {"kernels": "-mm"}, {"composites": False}, {"decompose": True}],
    ids=str,
)
def test_without_its_kernel_mm_is_a_plain_dot_general(options):
    with wholeop.options(**options):
        text = final_text(torch.mm, *torch.randn(2, 21, 21))
    assert "dot_general" in text
    assert "custom_call" not in text
    assert "composite" not in text


@pytest.mark.parametrize("stage", ["emitted", "final"])
def test_mm_is_never_a_composite(stage):
    a = torch.randn(21, 21, dtype=torch.float64).to(DEVICE)
    assert "composite" not in wholeop.stablehlo(a @ a, a.float() @ a.float(), stage=stage)


@pytest.mark.parametrize("depth", [50, 900])
def test_large_layers_with_residuals(depth, check_accuracy):
    def layers(x, weight, bias, residual, alpha):
        def layer():
            return functional.linear(x, weight, bias)

        twice = layer()
        return [
            residual.add(layer(), alpha=alpha),
            layer().add(residual, alpha=alpha),
            layer() + functional.linear(x, weight) + layer(),
            layer() + residual.mT.contiguous().mT,
            layer() + residual[:1, :1].expand_as(residual),
            layer().mT + residual.mT,
            (twice + residual) + twice,
            residual,
        ]

    shapes = [(3, 70, depth), (201, depth), (201,), (3, 70, 201)]
    inputs = [torch.randn(shape) for shape in shapes]
    for alpha in (1, 3):
        check_accuracy(functools.partial(layers, alpha=alpha), inputs, {"addmm", "mm"})


def test_a_large_residual_takes_no_pass_of_its_own():
    x, weight = torch.randn(2, 200, 200).to(DEVICE)
    with torch.profiler.profile() as profile:
        (x.view(2, 100, 200) + functional.linear(x.view(2, 100, 200), weight)).cpu()
    inside = [
        e.name for e in profile.events() if e.cpu_parent and e.cpu_parent.name.endswith("run")
    ]
    assert not [name for name in inside if name.startswith("aten::add")]
    assert wholeop.metrics().kernels == {"mm": 1}


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(210, 900, 201), (4100, 300, 9), (8, 40, 4100)]
)
def test_a_widened_product_keeps_its_rounding(rows, depth, columns):
    # Whole numbers, so that every order of a sum gives the same before it is rounded.
    a, b = (torch.randint(-9, 10, shape).bfloat16() for shape in ((rows, depth), (depth, columns)))
    a[rows // 2 :] = 0
    exact = a.float() @ b.float()
    assert not torch.equal(exact.bfloat16().float(), exact)
    x, y = a.to(DEVICE), b.to(DEVICE)
    with torch.profiler.profile() as profile:
        found = [(x @ y).float(), (x.T.contiguous().T @ y).view(1, rows, columns).float()]
        wholeop.sync()
    for each in found:
        assert torch.equal(each.cpu().view_as(exact), exact.bfloat16().float())
    inside = [e for e in profile.events() if e.cpu_parent and e.cpu_parent.name.endswith("run")]
    assert "aten::to" not in [e.name for e in inside]
    assert wholeop.metrics().kernels == {"mm": 2}


def with_zero_rows(rows, columns, kept):
    """Small whole numbers, so that every order of a sum gives the same."""
    values = torch.randint(-1, 2, (rows, columns)).float()
    return values * kept(torch.arange(rows))[:, None]


KEPT_ROWS = {
    "padding": lambda row: row % 150 < 95,
    "one in many": lambda row: row % 197 == 0,
    "every other": lambda row: row % 2 == 1,
    "none": lambda row: row < 0,
}


def layer_gradients(gradient, x, weight, bias, residual):
    return [
        gradient @ weight,
        gradient @ weight.T.contiguous().T + residual,
        functional.relu(torch.addmm(bias, gradient, weight)),
        torch.addmm(residual, gradient, weight, alpha=2),
        gradient.T @ x,
        x.T @ gradient,
    ]


@pytest.mark.parametrize("kept", KEPT_ROWS)
def test_rows_of_zeros_give_exact_products(kept, variant, dtype):
    gradient = with_zero_rows(901, 130, KEPT_ROWS[kept])
    # This row only starts with zeros.
    gradient[100, -1] = kept != "none"
    others = [(901, 150), (130, 150), (150,), (901, 150)]
    inputs = [x.to(dtype) for x in (gradient, *(torch.randint(-1, 2, shape) for shape in others))]
    with wholeop.options(strict=True):
        found = [x.cpu() for x in layer_gradients(*(x.to(DEVICE) for x in inputs))]
    assert {"mm", "addmm"} <= wholeop.metrics().kernels.keys()
    torch.testing.assert_close(found, layer_gradients(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("spoiled", ["gradient", "x", "weight"])
@pytest.mark.parametrize("value", [inf, nan])
def test_a_row_of_zeros_times_infinity_is_nan(spoiled, value, check_extremes):
    def products(gradient, x, weight):
        return [gradient @ weight, gradient.T @ x, x.T @ gradient]

    inputs = {
        "gradient": with_zero_rows(300, 130, KEPT_ROWS["padding"]),
        "x": torch.ones(300, 140),
        "weight": torch.ones(130, 140),
    }
    inputs[spoiled][120, -1] = value
    check_extremes(products, list(inputs.values()), {"mm"})
