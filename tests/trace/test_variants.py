"""Programs whose shapes or scalars keep changing: what is compiled, and what the user is told."""

import inspect
import warnings

import pytest
import torch
import transformers
from torch import nn

import wholeop
from support import DEVICE, interpreting, sample

pytestmark = pytest.mark.compiled


@pytest.fixture(autouse=True)
def as_by_default():
    wholeop.sync()  # What earlier tests left pending would join the first program.
    with interpreting("until earned"):
        yield


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_a_changing_shape_is_named_once():
    layer = nn.Linear(3, 2).to(DEVICE)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def train():
        for rows in range(101, 125):
            y, recorded = layer(sample(rows, 3).to(DEVICE)), this_line()
            _, ran = y.tanh().sinh().sum().item(), this_line()
            y.cosh().sum().backward()
            optimizer.step()
        return recorded, ran

    with pytest.warns(wholeop.RecompileWarning) as caught:
        recorded, ran = train()
    (warning,) = caught
    assert f"{warning.filename}:{warning.lineno}" == ran
    cause = f"`addmm` at {recorded} has `mat1` of shape [107, 3] and then [108, 3]"
    assert cause in str(warning.message)
    assert "pad inputs" in str(warning.message)


def test_a_shape_that_only_a_slice_reads_is_named():
    def run():
        for size in range(11, 20):
            torch.ones(size).to(DEVICE)[-2:].cosh().atan().cpu()

    cause = r"A slice or other view has `base` of shape \[17\] and then \[18\]\. .*pad inputs"
    with pytest.warns(wholeop.RecompileWarning, match=cause):
        run()


def test_a_shape_that_only_a_slice_writes_is_named():
    def run():
        for size in range(11, 20):
            x = torch.ones(size).to(DEVICE)
            x[-2:] = torch.ones(2).to(DEVICE).sinh().atan()
            x.cpu()

    cause = r"A write to a slice or other view has `base` of shape \[17\] and then \[18\]"
    with pytest.warns(wholeop.RecompileWarning, match=cause):
        run()


def test_a_changing_attribute_is_named_once():
    x = sample(5)

    def run():
        for slope in range(1, 20):
            found = nn.functional.leaky_relu(x.to(DEVICE), slope / 8).sinh().cpu()
            torch.testing.assert_close(found, nn.functional.leaky_relu(x, slope / 8).sinh())

    cause = (
        r"`leaky_relu` at .*test_variants.py:\d+ has `negative_slope` = 0.875 and then 1\. .*fixed"
    )
    with pytest.warns(wholeop.RecompileWarning, match=cause) as caught:
        run()
    assert len(caught) == 1


def test_scalars_that_begin_to_change_one_by_one_are_named():
    x = torch.ones(2).to(DEVICE)

    def run():
        for step in range(10):
            y = x.sinh()
            for place in range(10):
                y = y + (3 if place < step else 2)
            y.cpu()

    with pytest.warns(wholeop.RecompileWarning, match="`add` has the scalar 2 and then 3"):
        run()


def test_a_few_shapes_and_a_schedule_warn_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(40):
            (sample(step % 4 + 1).to(DEVICE).cosh().sinh() * step).cpu()


def test_a_warning_that_is_raised_loses_nothing():
    def run():
        for size in range(1, 20):
            results.append(torch.zeros(size).to(DEVICE).cosh().cosh().acosh())
            wholeop.sync()

    results = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(wholeop.RecompileWarning):
            run()
        torch.testing.assert_close(results[-1].cpu(), torch.ones(8))


def test_new_shapes_are_interpreted_until_one_settles():
    def compiles_for(size):
        wholeop.reset_metrics()
        x = sample(size)
        torch.testing.assert_close(x.to(DEVICE).sinh().asinh().cosh().cpu(), x.cosh())
        return wholeop.metrics().compiles, wholeop.metrics().interpreted

    compiled, interpreted, reused = (1, 0), (0, 1), (0, 0)
    assert [compiles_for(size) for size in (1, 1)] == [compiled, reused]
    assert [compiles_for(size) for size in (2, 3, 4, 5)] == [compiled] * 2 + [interpreted] * 2
    assert [compiles_for(size) for size in (4, 1, 4, 4)] == [
        interpreted,
        reused,
        *[interpreted] * 2,
    ]
    assert [compiles_for(size) for size in (4, 4, 5)] == [compiled, reused, interpreted]
    alternating = [compiles_for(size) for size in (6, 1) * 110][::2]
    assert alternating == [interpreted] * 99 + [compiled] + [reused] * 10


def test_shapes_that_come_once_each_cost_one_compile():
    for size in range(1, 6):
        x = sample(size)
        torch.testing.assert_close(x.to(DEVICE).asinh().sinh().cosh().cpu(), x.cosh())
    assert (wholeop.metrics().compiles, wholeop.metrics().interpreted) == (1, 4)


@pytest.mark.filterwarnings("ignore::wholeop.RecompileWarning")
def test_dynamic_padding_and_generation_match_eager_with_few_compiles():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
    )

    def run(device):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
        losses = []
        for width in range(5, 20):
            mask = (torch.arange(width) >= torch.tensor([[0], [2]])).long().to(device)
            ids = torch.randint(1, 64, (2, width)).to(device)
            loss = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if width == 10:
                wholeop.reset_metrics()
        compiles = wholeop.metrics().compiles
        tokens = model.generate(ids, attention_mask=mask, min_new_tokens=40, max_new_tokens=40)
        return compiles, [losses, tokens.cpu(), [p.detach().cpu() for p in model.parameters()]]

    _, expected = run("cpu")
    with wholeop.options(strict=True):
        compiles_in_training, found = run(DEVICE)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert compiles_in_training == 0
    assert wholeop.metrics().compiles < 25 < 40 < wholeop.metrics().interpreted
    assert wholeop.metrics().kernels["adamw"] > 0
