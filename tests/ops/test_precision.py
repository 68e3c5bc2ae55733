"""Products ask for the precision that PyTorch's flags allowed when they were called."""

import re

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, assert_parity, sample
from wholeop import _native

PRODUCTS = {
    "mm": lambda x: x @ x,
    "addmm": lambda x: F.linear(x, x, x[0]),
    "bmm": lambda x: x[None] @ x[None],
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "grouped_mm": lambda x: torch._grouped_mm(x[None], x[None]),
    "loss": lambda x: F.cross_entropy(F.linear(x, x), torch.arange(8, device=x.device)),
}


@pytest.fixture(autouse=True)
def restored_flags():
    yield
    torch.set_float32_matmul_precision("highest")


def precisions(*results):
    return set(re.findall(r"precision = \[(\w+)", wholeop.stablehlo(results)))


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_flag_at_the_call_counts(name):
    x = sample(8, 8).to(DEVICE)
    results = {}
    for flag in ("highest", "high", "medium"):
        torch.set_float32_matmul_precision(flag)
        results[flag] = PRODUCTS[name](x)
    assert [precisions(y) for y in results.values()] == [{"HIGHEST"}, {"HIGH"}, {"DEFAULT"}]
    assert precisions(*results.values()) == {"HIGHEST", "HIGH", "DEFAULT"}


def test_the_tf32_flag_means_high():
    torch.backends.cuda.matmul.allow_tf32 = True
    assert precisions(PRODUCTS["mm"](sample(8, 8).to(DEVICE))) == {"HIGH"}


def test_float64_and_linear_algebra_keep_all_bits():
    torch.set_float32_matmul_precision("medium")
    x = sample(40, 40).to(DEVICE)
    assert precisions(x @ x, torch.linalg.matrix_exp(x)) == {"DEFAULT", "HIGHEST"}
    assert precisions(x.double() @ x.double(), torch.linalg.matrix_exp(x)) == {"HIGHEST"}


@pytest.mark.parametrize("kernels", [True, False])
def test_the_cpu_rounds_nothing_under_high(kernels):
    torch.set_float32_matmul_precision("high")
    with wholeop.options(kernels=kernels):
        assert_parity(torch.mm, sample(64, 64), sample(64, 64))


@pytest.mark.parametrize("name", ["mm", "addmm", "attention", "loss"])
def test_only_medium_lets_a_kernel_round(name):
    x = sample(*(8, 8) if name == "loss" else (32, 32)).to(DEVICE)
    allowed = []
    for flag in ("highest", "high", "medium"):
        torch.set_float32_matmul_precision(flag)
        allowed.append("may_round" in wholeop.stablehlo(PRODUCTS[name](x), stage="final"))
    assert allowed == [False, False, True]


@pytest.mark.both_ways
def test_medium_rounds_the_operands_where_the_cpu_multiplies_bfloat16():
    a, b = sample(2, 64, 64)
    has_unit = _native.active_variant() == "avx512" and torch.cpu._is_avx512_bf16_supported()
    expected = a.bfloat16().float() @ b.bfloat16().float() if has_unit else a @ b
    torch.set_float32_matmul_precision("medium")
    torch.testing.assert_close((a.to(DEVICE) @ b.to(DEVICE)).cpu(), expected)
    assert wholeop.metrics().kernels == {"mm": 1}


@pytest.mark.parametrize("name", [*PRODUCTS, "convolution"])
def test_halves_stay_half_and_accumulate_in_float32(name):
    x = sample(8, 8, dtype=torch.bfloat16).to(DEVICE).requires_grad_()
    result = PRODUCTS.get(name, lambda x: F.conv1d(x[None], x[:, :, None]))(x)
    text = wholeop.stablehlo(result, *torch.autograd.grad(result, x, torch.ones_like(result)))
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).* : (.*)", text)
    assert {tuple(re.findall(r"x(b?f\d+)>", types)) for types in products} == {
        ("bf16", "bf16", "f32")
    }


@pytest.mark.parametrize("name", ["sum", "cumsum", "prod", "cumprod"])
def test_a_narrower_dtype_rounds_the_operand_first(name):
    x = torch.tensor([1.003, -1.0] if "sum" in name else [1.003] * 64)
    found = getattr(x.to(DEVICE), name)(0, dtype=torch.bfloat16)
    assert found.cpu().equal(getattr(x, name)(0, dtype=torch.bfloat16))
