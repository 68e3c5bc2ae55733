"""When a program is interpreted, and when it has earned its compile."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import wholeop
from support import DEVICE, interpreting, run_python, sample
from wholeop.engine import cache, xla


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.setattr(cache, "current", None)
    wholeop.sync()  # What earlier tests left pending would join the first program.
    wholeop.reset_metrics()


def chain(x, factor=0.5):
    """XLA makes one pass over memory of this, and ATen forty."""
    for _ in range(20):
        x = x.abs() * factor
    return x


def was_compiled(function, *arguments):
    before = wholeop.metrics().interpreted
    result = function(*arguments)
    wholeop.sync()
    return result, wholeop.metrics().interpreted == before


def test_a_program_is_compiled_once_it_has_earned_that():
    x = sample(2**20 + 1)
    ours = x.to(DEVICE)
    ways = []
    for step in range(16):
        result, is_compiled = was_compiled(chain, ours, 1 + step / 16)
        torch.testing.assert_close(result.cpu(), chain(x, 1 + step / 16))
        ways.append(is_compiled)
    assert not ways[0]
    assert ways[-1]
    assert ways == sorted(ways)
    # It has learned by then that the factor varies.
    assert wholeop.metrics().compiles == 1


def test_the_choice_is_the_same_in_a_process_that_finds_the_program_on_disk(tmp_path):
    script = """
import torch, wholeop
x = torch.ones(2**20).to("wholeop")
for _ in range(16):
    y = x
    for _ in range(40):
        y = y * 1.5
    wholeop.sync()
found = wholeop.metrics()
print(found.interpreted, found.compiles, found.cache_hits)
"""
    first, second = (run_python("-c", script, WHOLEOP_CACHE_DIR=str(tmp_path)) for _ in range(2))
    interpreted = int(first.stdout.split()[0])
    assert 0 < interpreted < 16
    assert (first.stdout, second.stdout) == (f"{interpreted} 1 0\n", f"{interpreted} 0 1\n")


@pytest.mark.parametrize(
    ("function", "size"),
    [(chain, 8), (lambda x: x.sort().values * 2 + 1, 2**15)],
    ids=["too small to pay for a launch", "slower in XLA"],
)
def test_a_program_that_xla_would_not_speed_up_stays_interpreted(function, size):
    x = sample(size).to(DEVICE)
    assert not any(was_compiled(function, x)[1] for _ in range(300))


def test_a_compile_that_fails_costs_nothing(monkeypatch, caplog):
    def refuse(*_):
        tries.append(1)
        raise RuntimeError("no compiler today")

    tries = []
    monkeypatch.setattr(xla.Engine, "compile", refuse)
    x = sample(2**20 + 2)
    for _ in range(16):
        torch.testing.assert_close(chain(x.to(DEVICE)).cpu(), chain(x))
    assert len(tries) == 1
    assert "no compiler today" in caplog.text


def test_a_step_that_recurs_is_found_without_fusing():
    model = nn.Linear(8, 40).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())

    def events():
        with torch.profiler.profile() as profile:
            x, labels = sample(6, 8).to(DEVICE), torch.arange(6).to(DEVICE)
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return {event.name for event in profile.events()}

    slow = {"wholeop::plan", "wholeop::fuse", "wholeop::prepare"}
    first, _, third = events(), events(), events()
    assert slow <= first
    assert not slow & third
    assert "wholeop::kernel::linear_cross_entropy" in third


def test_a_recurring_step_follows_new_options_and_kernels():
    x = sample(9).to(DEVICE)
    for _ in range(3):
        expected = F.gelu(x).tolist()
    with wholeop.kernel("composite.gelu")(lambda x, approximate: x * 0):
        assert F.gelu(x).tolist() == [0] * 9
    assert F.gelu(x).tolist() == expected
    wholeop.reset_metrics()
    with wholeop.options(kernels=False):
        F.gelu(x).tolist()
    assert not wholeop.metrics().kernels


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        torch.optim.RMSprop,
        torch.optim.Adagrad,
        lambda params: torch.optim.Adam(params, foreach=False),
        lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, dampening=0.5),
    ],
)
def test_the_first_step_has_the_program_of_the_later_ones(make, programs):
    def train(device):
        torch.manual_seed(0)
        model = nn.Linear(7, 11).to(device)
        optimizer = make(model.parameters())
        for _ in range(3):
            model(sample(5, 7).to(device)).tanh().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(wholeop.metrics().compiles)
        return [parameter.detach().cpu() for parameter in model.parameters()]

    counts = []
    with interpreting("never"):
        torch.testing.assert_close(train(DEVICE), train("cpu"))
    assert counts[0] == counts[2]
    assert sum("dot_general" in text for text in programs) == 1


def test_many_batches_are_joined_by_a_few_programs():
    parts = [sample(2, 13) for _ in range(1300)]
    with interpreting("never"):
        found = torch.cat([part.to(DEVICE) for part in parts]).cpu()
    torch.testing.assert_close(found, torch.cat(parts), rtol=0, atol=0)
    assert wholeop.metrics().compiles == 3


def test_very_many_pending_tensors_are_joined_with_their_gradients():
    def run(x):
        torch.stack([row * i for i, row in enumerate(x)], 1).square().sum().backward()
        return x.grad.cpu()

    x = sample(300, 3)
    torch.testing.assert_close(run(x.to(DEVICE).requires_grad_()), run(x.requires_grad_()))


def test_dynamic_padding_and_generation_match_eager_with_no_compile_or_warning():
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
        settings = {"attention_mask": mask, "min_new_tokens": 40, "max_new_tokens": 40}
        tokens = [
            model.generate(ids, cache_implementation=kind, **settings).cpu()
            for kind in (None, "static")
        ]
        return [losses, tokens, [p.detach().cpu() for p in model.parameters()]]

    expected = run("cpu")
    with wholeop.options(strict=True), warnings.catch_warnings():
        warnings.simplefilter("error", wholeop.RecompileWarning)
        torch.testing.assert_close(run(DEVICE), expected, rtol=1e-5, atol=1e-5)
    assert wholeop.metrics().compiles == 0
    assert wholeop.metrics().kernels["adamw"] > 0
