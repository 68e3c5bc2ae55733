"""Each kernel on shards: with every dimension split, and with those that its entry allows."""

import re
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F

import current_layers as layers
import wholeop
from support import DEVICE, assert_parity, outputs_and_gradients, sample
from wholeop._catalogue import signatures


class Case(NamedTuple):
    function: Any
    inputs: list
    """The shape of each. A size follows a letter if that dimension may be split."""
    kernels: str


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos.detach() + torch.cat((-high, low), -1) * sin.detach()


def batch_norm(x, weight, bias, mean, variance, training=True):
    mean, variance = mean.detach().clone(), variance.detach().abs() + 1
    return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance


def loss(logits, target, weight, **settings):
    return F.cross_entropy(logits, target, weight.detach().abs(), ignore_index=3, **settings)


def with_documents_and_sinks(q, k, v, labels, sinks):
    mask = torch.where(labels[:, None, :, None] == labels[:, None, None, :], 0, -torch.inf)
    scores = torch.cat([q @ k.mT + mask, sinks.view(4, 1, 1).expand(2, 4, 6, 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v


def stepped(optimizer, **settings):
    def step(weights, gradient):
        weights = weights.detach().clone()
        weights.grad = gradient.detach()
        optimizer([weights], lr=0.1, **settings).step()
        return weights

    return step


def recurrent(layer):
    def run(x, h, w, b):
        state = (h, h) if layer is torch.lstm else h
        return layer(x, state, [w, w, b, b], True, 1, 0.0, True, False, False)

    return run


CASES = {
    "layer_norm": Case(
        lambda x, w, b: F.layer_norm(x, [8], w, b), ["a4 b6 8", "8", "8"], "layer_norm+"
    ),
    "rms_norm": Case(lambda x, w: F.rms_norm(x, [6, 8], w), ["a4 6 8", "6 8"], "rms_norm+"),
    "batch_norm": Case(batch_norm, ["4 a6 4 4", *["a6"] * 4], "batch_norm+"),
    "batch_norm in evaluation": Case(
        lambda *given: batch_norm(*given, training=False),
        ["b4 a6 4 4", *["a6"] * 4],
        "batch_norm_backward",
    ),
    "group_norm": Case(
        lambda x, w, b: F.group_norm(x, 2, w, b), ["a4 4 8", "4", "4"], "group_norm+"
    ),
    "convolution": Case(
        lambda x, w, b: F.conv2d(x, w, b, padding=1), ["a4 2 6 6", "4 2 3 3", "4"], "convolution+"
    ),
    "softmax": Case(lambda x: x.softmax(1), ["a4 6 b8"], "softmax+"),
    "log_softmax": Case(lambda x: x.log_softmax(-1), ["a4 b6 8"], "log_softmax+"),
    "gelu": Case(F.gelu, ["a4 b6"], "gelu+"),
    "silu": Case(F.silu, ["a4 b6"], "silu+"),
    "swiglu": Case(lambda gate, up: F.silu(gate) * up, ["a4 b6"] * 2, "swiglu+"),
    "rope": Case(rope, ["a2 b4 c6 8", "a2 1 c6 8", "c6 8"], "rope+"),
    "embedding": Case(
        lambda ids, table: F.embedding(ids, table, padding_idx=2),
        ["long a4 b6", "10 c8"],
        "embedding_backward",
    ),
    "embedding by frequency": Case(
        lambda ids, table: F.embedding(ids, table, scale_grad_by_freq=True),
        ["long 4 6", "10 c8"],
        "embedding_backward",
    ),
    "mean loss": Case(loss, ["a8 10", "long a8", "10"], "cross_entropy+"),
    "each row's loss": Case(
        lambda *given: loss(*given, reduction="none", label_smoothing=0.1),
        ["a8 10", "long a8", "10"],
        "cross_entropy+",
    ),
    "linear and loss": Case(
        lambda x, w, b, *rest: loss(F.linear(x, w, b), *rest, label_smoothing=0.1),
        ["a8 6", "10 6", "10", "long a8", "10"],
        "linear_cross_entropy",
    ),
    "mm": Case(torch.mm, ["a24 b28", "b28 c32"], "mm"),
    "bmm": Case(torch.bmm, ["d2 a24 b28", "d2 b28 c32"], "mm"),
    "addmm": Case(F.linear, ["a24 28", "c32 28", "c32"], "addmm mm"),
    "baddbmm": Case(torch.baddbmm, ["1 a24 c32", "d2 a24 28", "d2 28 c32"], "baddbmm mm"),
    "max_pool2d": Case(lambda x: F.max_pool2d(x, 3, 1), ["a2 b4 6 6"], "max_pool2d+"),
    "max_pool3d": Case(lambda x: F.max_pool3d(x, 2), ["a2 b2 4 4 4"], "max_pool3d+"),
    "avg_pool2d": Case(lambda x: F.avg_pool2d(x, 3, 1), ["a2 b4 6 6"], "avg_pool2d+"),
    "avg_pool3d": Case(lambda x: F.avg_pool3d(x, 2), ["a2 b2 4 4 4"], "avg_pool3d+"),
    "attention": Case(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        ["a2 b4 6 8", "a2 b2 6 8", "a2 b2 6 8"],
        "scaled_dot_product_attention+",
    ),
    "attention with a bias": Case(
        F.scaled_dot_product_attention,
        [*["a2 b4 6 8"] * 3, "1 b4 6 6"],
        "scaled_dot_product_attention+",
    ),
    "attention with a fill": Case(
        lambda q, k, v, mask: (q @ k.mT).masked_fill(mask > 0, -1e9).softmax(-1) @ v,
        [*["a2 4 6 8"] * 3, "a2 1 6 6"],
        "scaled_dot_product_attention+",
    ),
    "attention with documents and sinks": Case(
        with_documents_and_sinks,
        [*["a2 b4 6 8"] * 3, "long a2 6", "b4"],
        "scaled_dot_product_attention+",
    ),
    "linear and log-probabilities": Case(
        lambda x, w, ids: (x @ w.T).tanh().log_softmax(1).gather(1, ids),
        ["a8 6", "10 6", "long a8 1"],
        "linear_cross_entropy",
    ),
    "linear and divergence": Case(
        layers.divergence, ["a8 6", "10 6", "a8 3", "10 3"], "linear_kl_div"
    ),
    "experts": Case(layers.experts, ["a6 4", "long a6 2", "a6 2", "9 2 4", "9 4 1"], "experts+"),
    "causal_conv1d": Case(layers.causal_convolution, ["a2 5 b4", "b4 3", "b4"], "causal_conv1d+"),
    "gated_delta_rule": Case(
        layers.gated_delta_rule,
        [*["a2 5 b2 3"] * 2, "a2 5 b4 3", *["a2 5 b4"] * 2],
        "gated_delta_rule+",
    ),
    "mamba2_scan": Case(
        layers.mamba2_scan,
        ["a2 5 b4 3", "a2 5 b4", "b4", *["a2 5 1 3"] * 2, "b4"],
        "mamba2_scan+",
    ),
    "selective_scan": Case(
        layers.selective_scan,
        [*["a2 5 b4"] * 2, "b4 3", *["a2 5 3"] * 2, "b4"],
        "selective_scan+",
    ),
    "rmsprop": Case(stepped(torch.optim.RMSprop, momentum=0.5), ["a4 b6"] * 2, "rmsprop"),
    "adafactor": Case(stepped(torch.optim.Adafactor), ["4 6"] * 2, "adafactor"),
    "lstm": Case(recurrent(torch.lstm), ["3 a4 2", "1 a4 2", "8 2", "8"], "lstm+"),
    "gru": Case(recurrent(torch.gru), ["3 a4 2", "1 a4 2", "6 2", "6"], "gru+"),
    "rnn": Case(recurrent(torch.rnn_tanh), ["3 a4 2", "1 a4 2", "2 2", "2"], "rnn+"),
    "lstm_cell": Case(
        lambda x, w, b: torch.lstm_cell(x, (x, x), w, w, b, b), ["a4 2", "8 2", "8"], "lstm_cell+"
    ),
    "gru_cell": Case(
        lambda x, w, b: torch.gru_cell(x, x, w, w, b, b), ["a4 2", "6 2", "6"], "gru_cell+"
    ),
    "adamw": Case(stepped(torch.optim.AdamW), ["a4 b6"] * 2, "adamw"),
    "adam": Case(stepped(torch.optim.Adam, amsgrad=True), ["a4 b6"] * 2, "adam"),
    "sgd": Case(stepped(torch.optim.SGD, weight_decay=0.1), ["a4 b6"] * 2, "sgd"),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def dimensions(text):
    return text.removeprefix("long ").split()


def inputs_of(case):
    return [
        sample(
            *(int(word.lstrip("abcd")) for word in dimensions(text)),
            dtype=torch.int64 if text.startswith("long") else torch.float32,
        )
        for text in case.inputs
    ]


def kernels_of(case):
    """A plus stands for the backward twin."""
    return {name for word in case.kernels.split() for name in twins(word)}


def twins(word):
    return [word[:-1], f"{word[:-1]}_backward"] if word.endswith("+") else [word]


def split(function, specs):
    def on_shards(*inputs):
        if not inputs[0].is_cpu:
            # XLA's partitioner takes other paths if an axis is left over.
            mesh = wholeop.Mesh({"x": 2, "spare": 2})
            for tensor, spec in zip(inputs, specs, strict=True):
                wholeop.shard(tensor, mesh, spec)
        return function(*inputs)

    return on_shards


@each_case
@pytest.mark.in_turns
def test_any_split_gives_eagers_values(case):
    given = inputs_of(case)
    choices = [
        [[None] * dim + ["x"] if other is tensor else [] for other in given]
        for tensor in given
        for dim in range(tensor.dim())
        if tensor.shape[dim] % 2 == 0
    ]

    def in_one_program(*copies):
        results = []
        for i, specs in enumerate(choices):
            made = split(case.function, specs)(*copies[i * len(given) : (i + 1) * len(given)])
            results += made if isinstance(made, tuple) else [made]
        return results

    assert_parity(in_one_program, *given * len(choices), atol=2e-5, rtol=1.3e-6)


def kernel_calls(program):
    return len(re.findall(r'custom_call_target="wholeop_(?!keep_denormals)', program.text))


@pytest.mark.compiled
@each_case
def test_an_allowed_split_keeps_the_kernel_and_gathers_nothing(case, compiled):
    words = [dimensions(text) for text in case.inputs]
    for letter in sorted({word[0] for each in words for word in each if word[0].isalpha()}):
        specs = [["x" if word[0] == letter else None for word in each] for each in words]
        function = split(case.function, specs)
        wholeop.reset_metrics()
        compiled.clear()
        assert_parity(function, *inputs_of(case), atol=2e-5, rtol=1.3e-6)
        assert set(wholeop.metrics().kernels) == kernels_of(case), letter
        calling = [program for program in compiled if kernel_calls(program)]
        assert sum(kernel_calls(each) for each in calling) >= len(kernels_of(case))
        assert not any(each.count("all-gather") + each.count("all-to-all") for each in calling)


@pytest.mark.compiled
def test_another_split_decomposes_and_says_why(compiled):
    assert_parity(split(lambda x: x.softmax(1), [[None, "x"]]), sample(4, 8))
    metrics = wholeop.metrics()
    assert not metrics.kernels
    assert "sharded along a dimension that its kernel needs whole" in metrics.declined["softmax"]
    assert not any(kernel_calls(program) for program in compiled)


@pytest.mark.parametrize("spec", [["x"], [None, "x"]], ids=str)
@pytest.mark.parametrize(
    "function",
    [F.dropout, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)],
    ids=["dropout", "attention"],
)
def test_a_split_changes_no_mask(function, spec):
    x, found = sample(2, 4, 6, 8), []
    for each in (function, split(function, [spec])):
        torch.manual_seed(0)
        found.append(outputs_and_gradients(each, [x], DEVICE))
    torch.testing.assert_close(*found)


def test_every_kernel_has_a_case_and_a_rule_if_it_can():
    with_kernels = [entry for entry in signatures.entries() if entry["kernels"]]
    # Dropout's mask follows the index in the whole tensor, and the others need sums over all of it.
    whole = {"dropout", "adafactor", "muon", "clip_grad_norm", "grouped_mm"}
    # The gradient names the whole shape in an attribute.
    whole.update(twins("upsample_nearest2d+"))
    assert {entry["name"] for entry in with_kernels if not entry["splits"]} == whole
    covered = set().union(*map(kernels_of, CASES.values()), twins("dropout+"), whole)
    assert {entry["name"] for entry in with_kernels} - covered == set()
