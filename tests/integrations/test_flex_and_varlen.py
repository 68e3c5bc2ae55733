"""PyTorch has no gradient of either on the CPU, so both are held to attention in small ops."""

import itertools

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen

import wholeop
from support import DEVICE, INF, outputs_and_gradients, sample

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

ENTRY = "scaled_dot_product_attention"
LENGTH = 40
DOCUMENTS = torch.arange(LENGTH) // 15


def attention(q, k, v, scores_of, scale=None):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = scores_of(q @ k.mT * (scale or q.shape[-1] ** -0.5))
    return torch._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def assert_alike(on_device, on_cpu, *inputs):
    with wholeop.options(strict=True):
        found = outputs_and_gradients(on_device, inputs, DEVICE)
    torch.testing.assert_close(found, outputs_and_gradients(on_cpu, inputs, "cpu"))


def mods(name, slopes):
    documents = DOCUMENTS.to(slopes.device)
    return {
        "plain": (None, None),
        "causal": (None, lambda b, h, q, k: q >= k),
        "documents": (None, lambda b, h, q, k: (documents[q] == documents[k]) & (q - k < 9)),
        "empty rows": (None, lambda b, h, q, k: q > k + 3),
        "alibi": (lambda s, b, h, q, k: s + slopes[h] * (k - q) / 8, lambda b, h, q, k: q >= k),
        "capped": (lambda s, *_: 2 * torch.tanh(s / 2), lambda b, h, q, k: q >= k),
        "masking": (lambda s, b, h, q, k: torch.where(q > k, s, -INF), None),
        "hiding": (lambda s, b, h, q, k: torch.where(q < k, -INF, s), None),
        "filling": (lambda s, b, h, q, k: s.masked_fill(q < k, -INF), None),
        "other": (lambda s, *_: s * s.sigmoid(), None),
    }[name]


def flex_pair(name, call=flex.flex_attention, with_lse=False):
    def on_device(q, k, v, slopes):
        score_mod, mask_mod = mods(name, slopes)
        mask = mask_mod and flex.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, DEVICE)
        wanted = flex.AuxRequest(lse=with_lse)
        output, more = call(q, k, v, score_mod, mask, enable_gqa=True, return_aux=wanted)
        return (output, more.lse) if with_lse else output

    def on_cpu(q, k, v, slopes):
        score_mod, mask_mod = mods(name, slopes)
        place = torch.meshgrid(*map(torch.arange, (*q.shape[:3], LENGTH)), indexing="ij")

        def scores_of(scores):
            scores = score_mod(scores, *place) if score_mod else scores
            return scores.where(mask_mod(*place), -INF) if mask_mod else scores

        return attention(q, k, v, scores_of)[: 1 + with_lse]

    return on_device, on_cpu


def flex_inputs():
    return sample(2, 4, LENGTH, 16), sample(2, 2, LENGTH, 16), sample(2, 2, LENGTH, 16), sample(4)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "causal",
        "documents",
        "empty rows",
        "alibi",
        "capped",
        "masking",
        "hiding",
        "filling",
        "other",
    ],
)
def test_flex_attention(name):
    assert_alike(*flex_pair(name), *flex_inputs())
    counts = wholeop.metrics().composites
    assert counts[ENTRY] == counts[f"{ENTRY}_backward"] == (name != "other")


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("name", ["plain", "causal", "documents", "capped"])
def test_flex_attention_holds_no_scores(name):
    output = flex_pair(name)[0](*(x.to(DEVICE) for x in flex_inputs()))
    assert f"{LENGTH}x{LENGTH}" not in wholeop.stablehlo(output).partition("func.func private")[0]


@pytest.mark.usefixtures("fresh_dynamo")
def test_flex_attention_gives_its_logsumexp_with_a_gradient():
    assert_alike(*flex_pair("capped", with_lse=True), *flex_inputs())


@pytest.mark.usefixtures("fresh_dynamo")
def test_compiled_flex_attention():
    assert_alike(*flex_pair("alibi", torch.compile(flex.flex_attention)), *flex_inputs())
    assert wholeop.metrics().composites[f"{ENTRY}_backward"] == 1


@pytest.mark.usefixtures("fresh_dynamo")
def test_flex_attention_under_autocast():
    inputs = flex_inputs()
    on_device, on_cpu = flex_pair("causal")
    with torch.autocast(DEVICE):
        found = on_device(*(x.to(DEVICE) for x in inputs))
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.cpu().float(), on_cpu(*inputs)[0], rtol=2**-6, atol=2**-5)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 4)], ids=str)
@pytest.mark.parametrize("key_ends", [None, [0, 3, 3, 30, 50]], ids=["same", "other"])
def test_varlen_attention(window, key_ends):
    ends = [0, 7, 9, 9, 40]

    def on_device(q, k, v):
        of_queries = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
        of_keys = of_queries.new_tensor(key_ends) if key_ends else of_queries
        settings = {"window_size": window, "scale": 0.3, "enable_gqa": True}
        return varlen.varlen_attn(q, k, v, of_queries, of_keys, 31, 31, **settings)

    def windowed(scores):
        queries, keys = scores.shape[-2:]
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        left, right = (side if side >= 0 else 99 for side in window)
        return scores.masked_fill((ahead < -left) | (ahead > right), -INF)

    def on_cpu(*tensors):
        q, k, v = (x.transpose(0, 1) for x in tensors)
        parts = zip(*map(itertools.pairwise, (ends, key_ends or ends)), strict=True)
        outputs = [
            attention(q[:, a:b], k[:, c:d], v[:, c:d], windowed, 0.3)[0] for (a, b), (c, d) in parts
        ]
        return torch.cat(outputs, 1).transpose(0, 1)

    keys = (key_ends or ends)[-1]
    assert_alike(on_device, on_cpu, sample(40, 4, 8), sample(keys, 2, 8), sample(keys, 2, 8))
    assert wholeop.metrics().kernels[f"{ENTRY}_backward"] == 1


def test_varlen_attention_refuses_what_does_not_fit():
    x, ends = sample(6, 2, 8).to(DEVICE), torch.tensor([0, 2, 6], device=DEVICE)
    with pytest.raises(ValueError, match="must be \\(tokens, heads, width\\)"):
        varlen.varlen_attn(x, x, x[1:], ends, ends, 4, 4)
    with pytest.raises(ValueError, match="integer vectors of one length"):
        varlen.varlen_attn(x, x, x, ends, ends[1:], 4, 4)
    with pytest.raises(NotImplementedError, match="seqused_k"):
        varlen.varlen_attn(x, x, x, ends, ends, 4, 4, seqused_k=ends[1:])
