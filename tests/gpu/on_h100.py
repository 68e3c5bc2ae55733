"""What XLA makes of our programs for an H100. They are compiled, and nothing runs."""

import functools
import json
import operator
import re

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

import current_layers as layers
import wholeop
from gpu import figures, h100, simulated
from support import DEVICE, rotating
from wholeop.engine import mlir

FORWARD, BACKWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"
TRITON = "__gpu$xla.gpu.triton"
MIB = 2**20


def leaves(*shapes, dtype=torch.bfloat16):
    return [torch.empty(shape, dtype=dtype).to(DEVICE).requires_grad_() for shape in shapes]


def compiled(function, *inputs):
    """Both passes."""
    result = function(*inputs)
    result.backward(torch.empty(result.shape, dtype=result.dtype).to(DEVICE))
    wholeop.sync()
    return h100.engine().last()


@pytest.mark.parametrize(("family", "grouped"), [("llama", 0), ("experts", 12)])
def test_a_step(family, grouped):
    model = figures.placed(family, "two layers")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    step = figures.compiled_step(model, 2, 4096)
    metrics = wholeop.metrics()
    assert [step.calls(name) for name in (FORWARD, BACKWARD, TRITON)] == [2, 2, grouped]
    assert (metrics.composites["linear_cross_entropy"], metrics.fallbacks) == (1, {})
    # The weights and both moments are updated in place. Only the gradients are new.
    assert step.memory.alias_size_in_bytes == 3 * weights
    assert step.memory.output_size_in_bytes < 4 * weights + MIB
    # All temporaries together are smaller than the float32 logits, or one layer's scores.
    assert step.memory.temp_size_in_bytes < 2 * 4096 * model.config.vocab_size * 4
    # One program, no read, and two uploads: the batch, and all scalars.
    assert (metrics.executions, h100.engine().downloads) == (1, 0)
    assert [dtype for dtype, _ in h100.engine().uploads] == ["i64", "ui32"]


@pytest.mark.parametrize("kernels", [True, False])
def test_the_memory_of_attention_is_linear(kernels):
    def temporaries(length):
        with wholeop.options(kernels=kernels):
            found = compiled(
                lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
                *leaves(*[(1, 32, length, 64)] * 3),
            )
        assert found.calls(FORWARD) == found.calls(BACKWARD) == kernels
        assert not re.search(r"dot_general.*: \(tensor<[\dx]*f32>", found.module)
        return found.memory.temp_size_in_bytes

    short, long = temporaries(4096), temporaries(16_384)
    assert long <= 4.1 * short
    assert short < (100 if kernels else 1024) * MIB


def test_the_memory_of_the_loss_does_not_grow_with_all_logits():
    def temporaries(rows):
        labels = torch.zeros(rows, dtype=torch.long).to(DEVICE)
        inputs = leaves((rows, 1024), (65_536, 1024))
        found = compiled(lambda x, w: F.cross_entropy(F.linear(x, w).float(), labels), *inputs)
        return found.memory.temp_size_in_bytes

    assert temporaries(32_768) - temporaries(8192) < (32_768 - 8192) * 1024 * 8


def two_passes(function, *shapes, extra=()):
    """`extra` goes after the first input."""

    def total(*inputs):
        results = function(*inputs[:1], *extra, *inputs[1:])
        return results[0] if isinstance(results, tuple) else results

    return compiled(total, *leaves(*shapes))


def experts(n):
    choices = torch.zeros(n, 4, dtype=torch.long).to(DEVICE)
    shapes = (n, 512), (n, 4), (32, 512, 512), (32, 512, 256)
    return two_passes(layers.experts, *shapes, extra=[choices])


def capped_window(n):
    def attend(query, key, value, sinks):
        places = torch.arange(n, device=DEVICE)
        seen = (places <= places[:, None]) & (places > places[:, None] - 256)
        scores = torch.tanh(query @ key.mT / 30) * 30 + torch.where(seen, 0, -torch.inf).to(query)
        scores = torch.cat([scores, sinks.expand(1, -1, n, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ value

    return two_passes(attend, *[(1, 8, n, 64)] * 3, (1, 8, 1, 1))


def packed(n):
    def attend(*inputs):
        ends = torch.arange(0, n + 1, 512, dtype=torch.int32).to(DEVICE)
        return varlen_attn(*inputs, ends, ends, 512, 512, window_size=(-1, 0))

    return two_passes(attend, *[(n, 8, 64)] * 3)


LONG = {
    "experts": experts,
    "causal_conv1d": lambda n: two_passes(layers.causal_convolution, (1, n, 512), (512, 4)),
    "gated_delta_rule": lambda n: two_passes(
        layers.gated_delta_rule, *[(1, n, 8, 64)] * 3, *[(1, n, 8)] * 2
    ),
    "mamba2_scan": lambda n: two_passes(
        layers.mamba2_scan, (1, n, 8, 64), (1, n, 8), (8,), *[(1, n, 1, 64)] * 2
    ),
    "selective_scan": lambda n: two_passes(
        layers.selective_scan, *[(1, n, 512)] * 2, (512, 16), *[(1, n, 16)] * 2
    ),
    "linear_kl_div": lambda n: two_passes(layers.divergence, *[(n, 256), (32_768, 256)] * 2),
    "scaled_dot_product_attention, capped": capped_window,
    "scaled_dot_product_attention, packed": packed,
}


@pytest.mark.parametrize("name", rotating(LONG, "long"))
def test_current_layers_take_linear_memory(name):
    """Beyond a fixed amount, a token may take 64 KiB. All its scores or logits would take more."""
    short, long = (LONG[name](n).memory.temp_size_in_bytes for n in (4096, 32_768))
    assert wholeop.metrics().composites[name.split(",")[0]] == 2
    assert long - short <= (32_768 - 4096) * 64 * 1024


def test_checkpointing_saves_memory():
    def temporaries(checkpoints):
        model = figures.placed("llama", "deep")
        if checkpoints:
            model.gradient_checkpointing_enable()
        step = figures.compiled_step(model, 8, 2048)
        # With no cache, transformers looks for packed documents, and this engine's reads find some.
        forward = step.calls(FORWARD) + step.hlo.count('name = "wholeop_attention"')
        assert forward == len(model.model.layers) * (1 + checkpoints)
        return step.memory.temp_size_in_bytes

    assert temporaries(True) < 0.5 * temporaries(False)


def test_checkpointing_saves_memory_in_an_export(tmp_path):
    with torch.device("meta"):
        blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)) for _ in range(12)
        )
    optimizer = torch.optim.SGD(blocks.parameters())

    def temporaries(call):
        def step(x):
            for block in blocks:
                x = call(block, x)
            x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        x = torch.empty(16384, 256, device="meta")
        wholeop.export(step, x, tmp_path, model=blocks, optimizer=optimizer)
        return h100.compile_module((tmp_path / "step.mlir").read_text()).memory.temp_size_in_bytes

    saving = temporaries(functools.partial(checkpoint, use_reentrant=False))
    assert saving < 0.3 * temporaries(operator.call)


def without_defaults(config):
    """As protobuf reads it."""
    if not isinstance(config, dict):
        return config
    unset = (0, "0", [], "PRIMITIVE_TYPE_INVALID")
    return {key: without_defaults(value) for key, value in config.items() if value not in unset}


def cudnn_calls(text):
    module = mlir.parse(text)
    return [
        {
            "types": [str(value.type) for value in (*call.operands, *call.results)],
            "config": without_defaults(json.loads(call.attributes["backend_config"].value)),
            **{
                name: str(call.attributes[name])
                for name in ("call_target_name", "api_version", "operand_layouts", "result_layouts")
            },
        }
        for call in simulated.calls_in(module)
    ]


@pytest.mark.parametrize(
    ("dtype", "key_heads", "is_causal"), [("bfloat16", 4, False), ("float16", 2, True)]
)
def test_cudnn_is_called_as_jax_calls_it(dtype, key_heads, is_causal):
    """XLA compiles wrong calls too, and only a card would refuse them."""
    shapes = [(2, 4, 48, 16), (2, key_heads, 80, 16), (2, key_heads, 80, 16)]
    inputs = leaves(*shapes, dtype=getattr(torch, dtype))
    keywords = {"is_causal": is_causal, "scale": 0.3, "enable_gqa": True}
    ours = compiled(lambda *x: F.scaled_dot_product_attention(*x, **keywords), *inputs)

    settings = {
        "scale": 0.3,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": jax_cudnn.MaskType.CAUSAL if is_causal else jax_cudnn.MaskType.NO_MASK,
        "layout": jax_cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }

    def both_passes(query, key, value, grad):
        operands = [query, key, value, *[jnp.zeros(0, dtype)] * 7]
        output, logsumexp = jax_cudnn._dot_product_attention_fwd_p.bind(
            *operands, **settings, is_training=True
        )
        return jax_cudnn._dot_product_attention_bwd_p.bind(
            *operands, logsumexp, output, grad, **settings
        )

    swapped = [(b, length, heads, width) for b, heads, length, width in shapes]
    kinds = [jax.ShapeDtypeStruct(shape, dtype) for shape in (*swapped, swapped[0])]
    theirs = jax.jit(both_passes).trace(*kinds).lower(lowering_platforms=("cuda",)).as_text()
    assert len(cudnn_calls(theirs)) == 2
    assert cudnn_calls(ours.module) == cudnn_calls(theirs)


def assert_own_kernels_are_fast(found, count, folder):
    """They multiply on tensor cores, and load whole vectors ahead of their use."""
    assert found.calls(TRITON) == count
    h100.compile_module(found.module, xla_dump_to=str(folder), xla_dump_emitter_re="llvm|ptx")
    text = "".join(path.read_text() for path in folder.glob("*.ptx"))
    kernels = [each for each in text.split(".entry ") if each.startswith("wholeop_")]
    assert len(kernels) == count
    for kernel in kernels:
        assert "wgmma.mma_async" in kernel
        assert "cp.async" in kernel
        assert "ld.global.b16" not in kernel


def test_the_grouped_kernel_uses_tensor_cores_and_copies_no_weight(tmp_path):
    offsets = torch.zeros(8, dtype=torch.int32).to(DEVICE)
    inputs = leaves((8192, 1024), (8, 2048, 1024))
    found = compiled(lambda x, weights: torch._grouped_mm(x, weights.mT, offsets), *inputs)
    assert found.memory.temp_size_in_bytes < MIB
    assert_own_kernels_are_fast(found, 3, tmp_path)


def test_attention_with_dropout_uses_tensor_cores_and_stores_no_score(tmp_path):
    def attend(*inputs):
        heads = [x.transpose(1, 2) for x in inputs]
        return F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True).transpose(1, 2)

    inputs = leaves(*[(2, 4096, 8, 64)] * 3)
    found = compiled(attend, *inputs)
    assert found.memory.temp_size_in_bytes < 2 * inputs[0].nbytes
    assert_own_kernels_are_fast(found, 3, tmp_path)


def test_the_trials_compile():
    before = len(h100.engine().ran)
    offsets, mask = torch.zeros(3, dtype=torch.int32).to(DEVICE), torch.eye(56).bool().to(DEVICE)

    def both(x, weights):
        x = F.scaled_dot_product_attention(x, x, x, mask)
        return torch._grouped_mm(x.view(-1, 24), weights, offsets)

    compiled(both, *leaves((1, 3, 56, 24), (3, 24, 40)))
    trials = [program.compiled() for program in h100.engine().ran[before:-1]]
    # The gradient of attention has two kernels.
    assert sorted(each.calls(TRITON) for each in trials) == [1, 1, 1, 1, 2]


def test_a_half_layer_keeps_only_what_eager_saves():
    def layer(x, up, bias, down):
        return F.linear(F.gelu(F.linear(x, up, bias)), down)

    found = compiled(layer, *leaves((8192, 512), (4096, 512), (4096,), (512, 4096)))
    scheduled = found.hlo.partition("ENTRY")[2]
    assert "bf16[8192,4096]" in scheduled
    assert "f32[8192,4096]" not in scheduled


@pytest.mark.parametrize(("size", "padding"), [(1, 0), (3, 1)])
def test_a_strided_convolution_copies_no_input(size, padding):
    x, weight = (each.detach() for each in leaves((8, 32, 32, 64), (64, size, size, 64)))
    result = F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), stride=2, padding=padding)
    wholeop.sync()
    assert result.shape == (8, 64, 16, 16)
    assert not re.search(r" (pad|slice)\(", h100.engine().last().hlo)


def test_half_convolutions_stay_half():
    found = compiled(F.conv2d, *leaves((8, 64, 32, 32), (64, 64, 3, 3), (64,)))
    convolutions = re.findall(r"= \(?(\w+)\[.*(?:__cudnn\$conv| convolution\()", found.hlo)
    assert convolutions == ["bf16"] * 3


@pytest.mark.parametrize("allowed", [True, False])
def test_convolutions_follow_cudnns_tf32_flag(allowed):
    inputs = leaves((2, 8, 9, 9), (8, 8, 3, 3), dtype=torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        result = F.conv2d(*inputs)
    assert "precision HIGHEST" in wholeop.stablehlo(result)
    wholeop.sync()
    assert ("operand_precision={highest" in h100.engine().last().hlo) != allowed


def test_deterministic_algorithms_get_a_program_of_their_own():
    def options():
        (table,) = leaves((7, 64))
        indices = torch.zeros(99, dtype=torch.long).to(DEVICE)
        compiled(lambda x: F.embedding(indices, x), table)
        return dict(h100.engine().ran[-1].options)

    assert "xla_gpu_deterministic_ops" not in options()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        assert options()["xla_gpu_deterministic_ops"] is True
    finally:
        torch.use_deterministic_algorithms(False)
    assert "xla_gpu_deterministic_ops" not in options()


@pytest.mark.parametrize("axes", [{"data": 8}, {"data": 2, "model": 4}], ids=str)
def test_a_mesh_of_eight_cards(axes):
    mesh = wholeop.Mesh(tuple(axes.values()), tuple(axes))
    model = figures.placed("llama", "two layers")
    for name, parameter in model.named_parameters():
        if "model" in axes and name.endswith("proj.weight"):
            gathers = "o_proj" in name or "down_proj" in name
            wholeop.shard(parameter, mesh, (None, "model") if gathers else ("model", None))
    rows = 2 * axes["data"]
    step = figures.compiled_step(
        model, rows, 4096, lambda x: wholeop.shard(x, mesh, ("data", None))
    )
    # Each card attends over its own two rows and its own heads.
    heads = 32 // axes.get("model", 1)
    assert len(re.findall(rf"= \(bf16\[2,{heads},4096,64\].*fmhaSoftmax", step.hlo)) == 4
    assert "all-reduce" in step.hlo
    assert "all-gather" not in step.hlo
    assert step.memory.temp_size_in_bytes < 4096 * MIB
