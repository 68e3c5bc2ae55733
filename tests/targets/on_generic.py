"""Run by test_generic_target.py, on the generic target over XLA's CPU client."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholeop
from support import DEVICE, assert_parity, interpreting, sample
from wholeop import _native
from wholeop.engine import xla


@pytest.fixture
def modules(monkeypatch):
    """What XLA is given."""
    found = []
    make = xla.Engine.compile

    def noted(engine, module, *rest):
        found.append(module)
        return make(engine, module, *rest)

    monkeypatch.setattr(xla.Engine, "compile", noted)
    return found


def test_no_pass_or_option_of_the_cpus_applies(modules):
    assert _native.platform() == "generic"
    assert _native.compile_options("generic") == {"xla_disable_hlo_passes": "constant_folding"}
    assert_parity(lambda a, b: (a * b + a).exp().softmax(0), sample(3, 5), sample(3, 5))
    assert modules
    for module in modules:
        assert "custom_call" not in module
        assert "stablehlo.select" not in module
    assert "for the platform cpu, not generic" in wholeop.metrics().declined["softmax"]


def test_only_light_programs_of_changing_shapes_run_on_the_host():
    with interpreting("until earned"):
        for size in range(2, 8):
            assert_parity(lambda x: x @ x, sample(size, size), differentiate=False)
        assert wholeop.metrics().interpreted == 0
        for size in range(2, 8):
            assert_parity(lambda x: x.tanh().cosh(), sample(size), differentiate=False)
        assert wholeop.metrics().interpreted == 4


def counts_of_reads(monkeypatch):
    downloads = []
    download = xla.Engine.download
    monkeypatch.setattr(xla.Engine, "download", lambda *x: downloads.append(download(*x)))
    return downloads


@pytest.mark.parametrize("use_cache", [True, False])
def test_what_transformers_reads_of_a_batch_waits_for_no_step(use_cache, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    ids = torch.randint(64, (2, 6))
    masks = [(torch.arange(6) < torch.tensor([[6], [n]])).long() for n in (6, 4, 6, 3)]

    def losses(device):
        own = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        found = []
        for mask in masks:
            batch = {"input_ids": ids.to(device), "labels": ids.to(device)}
            batch |= {"attention_mask": mask.to(device)} if use_cache else {}
            found.append(own(**batch, use_cache=use_cache).loss)
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found).detach()

    downloads = counts_of_reads(monkeypatch)
    with interpreting("until earned"), wholeop.options(strict=True):
        found = losses(DEVICE)
    metrics = wholeop.metrics()
    assert not downloads
    assert metrics.interpreted >= metrics.executions - metrics.interpreted == len(masks)
    torch.testing.assert_close(found.cpu(), losses("cpu"))


def test_integers_are_read_on_the_host_only_while_it_has_them(monkeypatch):
    downloads = counts_of_reads(monkeypatch)
    with interpreting("until earned"):
        counts = torch.arange(5).to(DEVICE)
        doubled = counts * 2
        # More often than would earn it a compile.
        assert {(doubled + 1).sum().item() for _ in range(3000)} == {25}
        assert (doubled * 0.5).sum().item() == 10
        assert (doubled.tolist(), len(downloads)) == ([0, 2, 4, 6, 8], 1)
        doubled.add_(1)
        wholeop.sync()
        assert ((doubled + 1).sum().item(), len(downloads)) == (30, 2)
        assert (counts.tolist(), len(downloads)) == ([0, 1, 2, 3, 4], 2)


# With equal batches, one case would find some of its programs left by the other.
@pytest.mark.parametrize(
    ("options", "rows"), [({}, 2), ({"repetition_penalty": 1.3}, 3)], ids=["greedy", "penalty"]
)
def test_decoding_with_a_static_cache_reuses_its_programs(options, rows, modules):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, pad_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    ids = torch.randint(3, 64, (rows, 5))
    mask = (torch.arange(5) >= 2 * torch.arange(rows)[:, None]).long()
    compiled = []

    def count(*_, **__):
        compiled.append(len(modules))
        return False

    def generate(device):
        compiled.clear()
        return (
            model.to(device)
            .generate(
                ids.to(device),
                attention_mask=mask.to(device),
                min_new_tokens=30,
                max_new_tokens=30,
                cache_implementation="static",
                stopping_criteria=[count],
                **options,
            )
            .cpu()
        )

    expected = generate("cpu")
    vars(model).pop("_cache", None)
    with interpreting("until earned"), wholeop.options(strict=True), warnings.catch_warnings():
        warnings.simplefilter("error", wholeop.RecompileWarning)
        torch.testing.assert_close(generate(DEVICE), expected)
    # Each part that grows is found, and then compiled twice, during the first tokens.
    assert 0 < compiled[9] == compiled[-1], compiled
    # The model itself runs on the device for each token.
    assert wholeop.metrics().executions - wholeop.metrics().interpreted >= 30


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_are_barriers_in_one_program(use_reentrant, modules, programs):
    size = 6 + use_reentrant  # Both ways would otherwise share one program.
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(size, size), nn.Tanh()) for _ in range(3))

    def run(x):
        for block in copy.deepcopy(blocks).to(x.device):
            x = checkpoint(block, x, use_reentrant=use_reentrant)
        return x.square()

    assert_parity(run, sample(4, size))
    assert wholeop.metrics().executions == 1
    # For each block: its input, its weight and its bias.
    assert modules[-1].count("optimization_barrier") == 3 * len(blocks)
    assert "optimization_barrier" not in programs[-1]


def test_a_refused_batch_changes_nothing():
    model = nn.Linear(4, 1).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    before = model.weight.cpu()
    x = torch.ones(2, 4).to(DEVICE)
    loss = nn.functional.binary_cross_entropy(model(x).sigmoid(), 255 * x[:, :1])
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        loss.backward()
    optimizer.step()
    torch.testing.assert_close(model.weight.cpu(), before, rtol=0, atol=0)
