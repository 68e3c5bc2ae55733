"""Exports for backends that have no 64-bit integers."""

import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tiny import Trainer

import wholeop

WIDE = re.compile(r"(?<!> : )tensor<(\d+x)*u?i64>")


def draws(x):
    heads = x.view(1, 2, -1, 4)
    return [
        F.dropout(x, 0.3),
        F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.4),
        torch.rand_like(x),
        torch.randn_like(x),
        torch.randperm(9, device=x.device),
        *(torch.randint(-3, top, (50,), device=x.device) for top in (-2, 5, 1000, 2**31 - 4)),
        x[torch.tensor([5, 0, 3] * 40).to(x.device)].argmax(),
    ]


@pytest.mark.parametrize("seed", [7, 2**31 - 1])
def test_random_numbers_keep_their_bits(tmp_path, seed):
    x = torch.randn(6, 8)
    torch.manual_seed(seed)
    wholeop.export(draws, x, tmp_path, int64=False)
    assert not WIDE.search((tmp_path / "step.mlir").read_text())
    loaded = wholeop.load(tmp_path)
    for _ in range(2):
        torch.testing.assert_close(loaded(x), [each.cpu() for each in draws(x.to("wholeop"))])


def test_a_transformer_without_guards_or_wide_integers(tmp_path):
    trainer = Trainer()
    settings = {"model": trainer.model, "optimizer": trainer.optimizer}
    wholeop.export(trainer.step, trainer.batch(), tmp_path, guards=False, int64=False, **settings)
    assert not WIDE.search((tmp_path / "step.mlir").read_text())
    assert load_file(tmp_path / "sample.safetensors")["args.ids"].dtype == torch.int32
    step, (ids, mask) = wholeop.load(tmp_path), trainer.batch()
    assert "guards" not in {entry["role"] for entry in step.manifest["results"]}
    with pytest.raises(IndexError, match="index 31 is out of range"):
        step(ids * 0 + 31, mask)
    with pytest.raises(ValueError, match=r"args\.ids holds a number that needs more than"):
        step(ids + 2**32, mask)
    for _ in range(2):
        torch.testing.assert_close(step(ids, mask), trainer.step(ids, mask))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda n: n * 2**40, "the constant 1099511627776"),
        (lambda n: n.view(torch.float64), "a reinterpretation of bits"),
    ],
)
def test_what_needs_64_bits_is_refused(tmp_path, step, cause):
    with pytest.raises(ValueError, match=f"cannot do without 64-bit integers: {cause}"):
        wholeop.export(step, torch.arange(4), tmp_path, int64=False)
