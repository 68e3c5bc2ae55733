"""The layers that wholeop takes over from transformers, as functions of any random tensors."""

import importlib
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def function_of(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def in_float32(function):
    """These compute in float32, and some refuse float64."""

    def run(*inputs, **settings):
        dtype = inputs[0].dtype
        narrow = [x.float() if dtype == torch.float64 else x for x in inputs]
        results = function(*narrow, **settings)
        return tuple(y.to(dtype) for y in results)

    return run


def causal_convolution(x, weight, bias=None, **settings):
    """`x` is (batch, length, channels)."""
    return function_of("mamba2", "causal_conv1d_fn")(x.mT, weight, bias, **settings).mT


@in_float32
def gated_delta_rule(query, key, value, g, beta, state=None, normalizes=True, decay=0.2):
    """`g` has a number for each head, or for each channel of its keys."""
    by_channel = function_of("kimi_linear", "chunk_kimi_delta_attention")
    by_head = function_of("qwen3_next", "torch_chunk_gated_delta_rule")
    return (by_channel if g.dim() == 4 else by_head)(
        query,
        key if normalizes else key / 8,
        value,
        g=-decay * g.float().square(),
        beta=beta.float().sigmoid(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalizes,
    )


@in_float32
def mamba2_scan(x, dt, a, b, c, d=None, state=None):
    scan = function_of("mamba2", "mamba2_chunk_scan")
    settings = {"dt_softplus": True, "return_final_states": True}
    return scan(x, dt.float(), -a.float().square(), b, c, 16, d, initial_states=state, **settings)


@in_float32
def selective_scan(x, dt, a, b, c, d=None):
    """`x`, `dt`, `b` and `c` are (batch, length, width)."""
    scan = function_of("mamba", "mamba_selective_scan")
    settings = {"delta_softplus": True, "return_last_state": True}
    output, state = scan(x.mT, dt.mT.float(), -a.float().square(), b.mT, c.mT, d, **settings)
    return output.mT, state


class Experts(SimpleNamespace):
    limit, alpha = 0.875, 1.702
    _apply_gate = property(lambda self: (self.gate or moe()._default_apply_gate).__get__(self))


def moe():
    return importlib.import_module("transformers.integrations.moe")


def experts(
    x, indices, weights, up, down, *biases, activation="silu", is_transposed=False, gate=None
):
    """The CPU takes `batched_mm`, which has no rules for widths and dtypes."""
    is_gated = up.shape[1] != down.shape[2]
    first = "gate_up_proj" if is_gated else "up_proj"
    if is_transposed:
        up, down = up.mT.contiguous(), down.mT.contiguous()
    module = Experts(
        **{first: up, "down_proj": down},
        **dict(zip((f"{first}_bias", "down_proj_bias"), biases, strict=False)),
        act_fn=importlib.import_module("transformers.activations").ACT2FN[activation],
        gate=gate,
        num_experts=len(up),
        has_gate=is_gated,
        has_bias=bool(biases),
        is_transposed=is_transposed,
        has_post_expert_norm=False,
        _is_expert_parallel=True,
    )
    return moe().ALL_EXPERTS_FUNCTIONS["batched_mm"](module, x, indices, weights)


def divergence(x, weight, teacher_x, teacher_weight, temperature=2, **settings):
    student = F.linear(x, weight) / temperature
    teacher = F.linear(teacher_x.detach(), teacher_weight.detach()) / temperature
    target = teacher.log_softmax(-1) if settings.get("log_target") else teacher.softmax(-1)
    return F.kl_div(student.log_softmax(-1), target, **{"reduction": "sum"} | settings)


def and_gradients(function):
    """Gives its results, and the gradients of its floats under uneven cotangents."""

    def run(*inputs):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        waves = [torch.arange(y.numel()).sin().view(y.shape).bfloat16().to(y) for y in results]
        torch.autograd.backward(results, waves)
        return [y.detach() for y in results] + [x.grad for x in leaves if x.grad is not None]

    return run
