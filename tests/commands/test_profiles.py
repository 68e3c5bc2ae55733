"""Profiles give other compilers their own composites, with the same values."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from modules import execute, module_of

import wholeop
from support import legalize, sample
from wholeop._catalogue import encoding
from wholeop._io import stablehlo_files

HEADS, KEYS, IMAGES = (2, 4, 5, 8), (2, 2, 5, 8), (2, 4, 3, 5)
LONGER = (2, 2, 7, 8)
IDS = torch.tensor([[0, 3, 1], [2, 2, 0]])


def attention(q, k, v, mask=None, **settings):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **settings)


def trained(function, count):
    def run(*inputs):
        y = function(*inputs)
        return y, *torch.autograd.grad(y.sin().sum(), inputs[:count])

    return run


def causal(*inputs):
    return attention(*inputs, is_causal=True)


def filled(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask > 0, -1e9).softmax(-1) @ v


# The function, its inputs, and each composite with the shapes of its operands and its attributes.
TENSTORRENT = {
    "gelu": (
        trained(lambda x: F.gelu(F.gelu(x), approximate="tanh"), 1),
        [(3,)],
        [("gelu", [[3]], {}), ("gelu_tanh", [[3]], {})],
    ),
    "rms_norm": (
        trained(lambda x: F.rms_norm(x, [4], eps=0.5), 1),
        [(3, 4)],
        [("rms_norm", [[3, 4]], {"epsilon": 0.5, "normalized_shape": [4]})],
    ),
    "lone_bias": (
        trained(lambda x, b: F.layer_norm(x, [4], None, b, 0.5), 2),
        [(3, 4), (4,)],
        [("layer_norm", [[3, 4], [4], [4]], {"epsilon": 0.5, "normalized_shape": [4]})],
    ),
    "group_norm": (
        lambda x, w: F.group_norm(x, 2, w, eps=0.5),
        [IMAGES, (4,)],
        [("group_norm", [[*IMAGES], [4]], {"channel_dim": 1, "epsilon": 0.5, "num_groups": 2})],
    ),
    "inference": (
        lambda *x: attention(*x, scale=0.5),
        [HEADS, KEYS, KEYS, (5, 5)],
        [
            (
                "scaled_dot_product_attention",
                [[*HEADS], [*KEYS], [*KEYS], [5, 5]],
                {"is_causal": False, "scale": 0.5},
            )
        ],
    ),
    "training": (
        trained(causal, 3),
        [HEADS, KEYS, KEYS],
        [
            ("sdpa_fw", [[*HEADS], [*KEYS], [*KEYS]], {"dropout_probability": 0, "mask_type": 1}),
            (
                "sdpa_bw",
                [[*HEADS]] * 3 + [[*KEYS]] * 2 + [[2, 4, 5, 32]],
                {"dropout_probability": 0, "mask_type": 1},
            ),
        ],
    ),
    "another_scale": (trained(lambda *x: attention(*x, scale=0.5), 3), [HEADS, KEYS, KEYS], []),
    "spelled_out": (
        lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v,
        [HEADS, HEADS, HEADS, (5, 5)],
        [
            (
                "scaled_dot_product_attention",
                [[*HEADS]] * 3 + [[1, 1, 5, 5]],
                {"is_causal": False, "scale": 1},
            )
        ],
    ),
    "filled": (filled, [HEADS, HEADS, HEADS, (5, 5)], []),
    "training_with_a_mask": (trained(attention, 3), [HEADS, KEYS, KEYS, (5, 5)], []),
    "training_across": (trained(attention, 3), [HEADS, LONGER, LONGER], []),
    "causal_across": (causal, [HEADS, LONGER, LONGER], []),
    "mask_for_whole_rows": (attention, [HEADS, KEYS, KEYS, (5, 1)], []),
    "norms_of_two_dimensions": (
        lambda x: F.layer_norm(F.rms_norm(x, [3, 4]), [3, 4]),
        [(3, 4)],
        [],
    ),
    "selection": (
        lambda x: (x.gather(1, x.topk(2).indices), x.argmax(0), x.argmax()),
        [(3, 4)],
        [
            ("topk", [[3, 4]], {"dim": 1, "k": 2, "largest": True, "sorted": True}),
            ("gather", [[3, 4], [3, 2]], {"dim": 1}),
            ("argmax", [[3, 4]], {"dim": 0, "keepdim": False}),
        ],
    ),
}

IN_SEQUENCE = [[2, 5, 4, 8], [2, 5, 2, 8], [2, 5, 2, 8], [1, 1, 5, 5]]
LITERT = {
    "activations": (
        lambda x: F.hardswish(F.gelu(x)),
        [(3,)],
        [
            ("aten.gelu.default", [[3]], {"approximate": "none"}),
            ("aten.hardswish.default", [[3]], {}),
        ],
    ),
    "embedding": (
        lambda table, ids: F.embedding(ids, table),
        [(4, 5), IDS],
        [("embedding_lookup", [[6], [4, 5]], {})],
    ),
    "causal": (
        lambda *x: attention(*x, is_causal=True, scale=0.5),
        [HEADS, KEYS, KEYS],
        [("scaled_dot_product_attention", IN_SEQUENCE, {"scale": 0.5})],
    ),
    "filled": (filled, [HEADS, HEADS, HEADS, (5, 5)], []),
    "masked": (
        trained(lambda *x: attention(*x, scale=0.5), 3),
        [HEADS, KEYS, KEYS, (5, 5)],
        [("scaled_dot_product_attention", IN_SEQUENCE, {"scale": 0.5})],
    ),
    "rms_norm": (
        lambda x: F.rms_norm(x, [4]) + F.rms_norm(x, [3, 4]),
        [(3, 4)],
        [("rms_norm", [[3, 4], [4]], {"epsilon": 2**-23})],
    ),
    "group_norm": (
        lambda x, b: F.group_norm(x, 2, None, b, 0.5),
        [IMAGES, (4,)],
        [
            (
                "group_norm",
                [[2, 3, 5, 4], [4], [4]],
                {
                    "channel_axis": 3,
                    "epsilon": 0.5,
                    "num_groups": 2,
                    "reduction_axes": [1, 2, 3],
                    "sub_type": 0,
                },
            )
        ],
    ),
}
CASES = {"tenstorrent": TENSTORRENT, "litert": LITERT}


def described(text):
    return [
        (
            re.sub(r"^(odml|tenstorrent)\.", "", name),
            [shape for shape, _ in operands],
            {
                key: x if isinstance(x, list) else pytest.approx(x)
                for key, x in encoding.decode(attributes).items()
            },
        )
        for name, _, operands, _, attributes in stablehlo_files.read(
            text.encode(), "out"
        ).parsed.composites()
    ]


@pytest.mark.parametrize(("profile", "name"), [(p, name) for p in CASES for name in CASES[p]])
def test_forms_and_values(opt, profile, name):
    function, shapes, expected = CASES[profile][name]
    inputs = [x if isinstance(x, torch.Tensor) else sample(*x).requires_grad_() for x in shapes]
    text = opt(module_of(function, *inputs), "--profile", profile)
    legalize(text)
    assert described(text) == expected
    assert opt(text, "--profile", profile) == text
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if profile == "tenstorrent":
        results = [x.int() if x.dtype == torch.int64 else x for x in results]
    torch.testing.assert_close(execute(text, *inputs)[len(inputs) :], results)


ADAM = {"lr": 0.125, "beta1": 0.5, "beta2": 0.75, "eps": 0.25, "weight_decay": 0.5}


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adamw_with_constant_hyperparameters(opt, tmp_path, amsgrad):
    def update(*tensors):
        param, grad, average, square, largest = ([x.abs()] for x in tensors)
        step = [torch.full((), 2.0, device=tensors[0].device)]
        settings = ADAM | {"amsgrad": amsgrad, "maximize": False}
        torch._fused_adamw_(param, grad, average, square, largest * amsgrad, step, **settings)
        return *param, *average, *square, *largest

    inputs = [sample(3) for _ in range(5)]
    wholeop.export(update, inputs, tmp_path / "out", profile="tenstorrent")
    wanted = ADAM | {"beta1_pow": 0.25, "beta2_pow": 0.5625}
    wanted["epsilon"] = wanted.pop("eps")
    text = (tmp_path / "out/step.mlir").read_text()
    assert described(text) == [("adamw", [[3]] * (4 + amsgrad), wanted)]
    torch.testing.assert_close(wholeop.load(tmp_path / "out")(*inputs), update(*inputs))


def test_a_llama_step_is_within_tenstorrents_limits(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(ids):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    wholeop.export(step, IDS, tmp_path, model=model, optimizer=optimizer, profile="tenstorrent")
    loaded = wholeop.load(tmp_path)
    names = {each["name"].removeprefix("tenstorrent.") for each in loaded.manifest["composites"]}
    assert names == {"rms_norm", "sdpa_fw", "sdpa_bw"}
    version = [int(part) for part in loaded.manifest["stablehlo_version"].split(".")]
    assert version <= [1, 13, 1]
    assert not re.search(r"tensor<(\d+x)*u?i64>", (tmp_path / "step.mlir").read_text())
    for _ in range(2):
        torch.testing.assert_close(loaded(IDS), step(IDS))


def test_types_that_the_consumers_need(opt):
    lookup = opt(module_of(F.embedding, IDS, sample(4, 5)), "--profile", "litert")
    assert "(tensor<6xi32>, tensor<4x5xf32>) -> tensor<6x5xf32>" in lookup
    norm = opt(module_of(lambda x: F.group_norm(x, 2), sample(2, 4, 3)), "--profile", "litert")
    assert "channel_axis = 2 : i64" in norm
    assert "reduction_axes = dense<[1, 2]> : tensor<2xi32>" in norm
    inputs = [sample(*shape).requires_grad_() for shape in (HEADS, KEYS, KEYS)]
    training = opt(module_of(trained(causal, 3), *inputs), "--profile", "tenstorrent")
    assert "{dropout_probability = 0.000000e+00 : f32, mask_type = 1 : i32}" in training


def test_an_export_with_a_profile_of_the_users_own(tmp_path):
    profile = tmp_path / "mine.toml"
    profile.write_bytes(
        b'\xef\xbb\xbfkeep = ["composite.silu"]\r\n'
        b"[[rule]]\r\nfrom = 'acme.less'\r\nto = 'chip.minus'\r\nversion = 4\r\n"
        b"operands = [1, { from = 0, permute = [1, 0] }]\r\nwhen = { times = [2, 3] }\r\n"
        b"attributes = { factor = { from = 'times', type = 'i32' }, mode = 'fast' }\r\n"
    )
    less = wholeop.composite("acme.less")(lambda a, b, times: F.silu(a).softmax(0) - b * times)

    def function(a, b):
        return less(less(a, b, 2), b, 5)

    a, b = sample(2, 3), sample(3)
    wholeop.export(function, (a, b), tmp_path / "out", profile=profile)
    step = wholeop.load(tmp_path / "out")
    torch.testing.assert_close(step(a, b), function(a, b))
    assert step.manifest["composites"] == [
        {"name": "chip.minus", "version": 4, "count": 1},
        {"name": "composite.silu", "version": 1, "count": 2},
    ]
    assert '{factor = 2 : i32, mode = "fast"}' in (tmp_path / "out/step.mlir").read_text()


def test_an_unknown_profile(opt):
    with pytest.raises(SystemExit, match="none of litert, tenstorrent"):
        opt("module {}", "--profile", "tflite")


@pytest.mark.parametrize(
    ("source", "version", "function"),
    [
        ("rms_norm", 2, lambda x: F.normalize(x, dim=-1) * 8**0.5),
        (
            "scaled_dot_product_attention",
            3,
            lambda x: (torch.tanh(x @ x.mT / 3) * 3).softmax(-1) @ x,
        ),
    ],
)
def test_a_version_with_another_meaning_must_be_named(opt, tmp_path, source, version, function):
    module, profile = module_of(function, sample(*HEADS)), tmp_path / "chip.toml"
    assert f'"composite.{source}"' in module
    for line, fits in [("", False), (f"from_version = {version}", True)]:
        profile.write_text(f'[[rule]]\nfrom = "{source}"\nto = "chip.op"\n{line}')
        assert ('"chip.op"' in opt(module, "--profile", profile)) == fits
