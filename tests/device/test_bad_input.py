"""What eager rejects raises eager's own error, and the process and its tensors live on."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, sample

attention = F.scaled_dot_product_attention

# Each takes a float32 tensor of shape (3, 4).
REJECTED = {
    "broadcast": lambda x: x + x.T,
    "in_place_broadcast": lambda x: x[0].clone().add_(x),
    "product_shapes": lambda x: x @ x,
    "product_dtypes": lambda x: x @ x.T.double(),
    "linear_dtypes": lambda x: F.linear(x, x.bfloat16(), x[:, 0]),
    "bias_shape": lambda x: F.linear(x, x, x[0]),
    "bias_larger_than_product": lambda x: torch.addmm(x[:, :3], x[:1], x.T),
    "integer_gelu": lambda x: F.gelu(x.long()),
    "gelu_mode": lambda x: F.gelu(x, approximate='"fast"'),
    "integer_softmax": lambda x: x.long().softmax(0),
    "softmax_dim": lambda x: x.softmax(2),
    "repeated_dim": lambda x: x.sum((0, -2)),
    "norm_shape": lambda x: F.layer_norm(x, (3,)),
    "norm_weight_shape": lambda x: F.layer_norm(x, (4,), x[:, 0]),
    "norm_weight_dtype": lambda x: F.layer_norm(x, (4,), x[0].double()),
    "batch_norm_channels": lambda x: F.batch_norm(x, None, None, x[:, 0], training=True),
    "target_dtype": lambda x: F.nll_loss(x, x[:, 0].int() * 0),
    "target_count": lambda x: F.cross_entropy(x, x[0].long() * 0),
    "float_indices": lambda x: F.embedding(x, x),
    "cat_shapes": lambda x: torch.cat([x, x.T]),
    "copy_shapes": lambda x: x.clone().copy_(x.T),
    "view_size": lambda x: x.view(5),
    "in_place_cast": lambda x: x.long().mul_(0.5),
    "bool_subtraction": lambda x: x.bool() - x.bool(),
    "overflowing_fill": lambda x: x.char().fill_(300),
    "overflowing_masked_fill": lambda x: [x.half().masked_fill(x > 0, v) for v in (-1.0, -1e9)],
    "empty_maximum": lambda x: x[:0].max(),
    "attention_widths": lambda x: attention(x[None, None], x.T[None, None], x[None, None]),
    "attention_dtypes": lambda x: attention(x[None, None], x[None, None].double(), x[None, None]),
    "attention_mask": lambda x: attention(*[x[None, None]] * 3, attn_mask=x),
    "attention_mask_rank": lambda x: attention(*[x[None, None]] * 3, attn_mask=x[:, 0]),
    "attention_lengths": lambda x: attention(x[None, None], x[None, None], x[None, None, :2, :2]),
    "arange_step": lambda x: torch.arange(0, 5, 0, device=x.device),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", REJECTED)
def test_rejected_as_eager_rejects_it(name, strict):
    source = sample(3, 4)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as eager:
        REJECTED[name](source)
    x = source.to(DEVICE) * 2
    with wholeop.options(strict=strict), pytest.raises(eager.type) as ours:
        REJECTED[name](x)
    if not name.startswith(("copy_shapes", "attention_mask")):  # These have messages of their own.
        assert str(ours.value).splitlines()[0] == str(eager.value).splitlines()[0]
    assert not wholeop.metrics().fallbacks
    torch.testing.assert_close(x.cpu(), source * 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, host: x + host,
        lambda x, host: host @ x,
        lambda x, host: host.add_(x),
        lambda x, host: torch.tensor(1.0).add_(x.sum()),
        lambda x, host: torch.add(x, x, out=host),
        lambda x, host: torch.cat([x, host]),
        lambda x, host: F.linear(host, x),
        lambda x, host: F.embedding(host.long() * 0, x),
        lambda x, host: torch.atan2(x, host),
        lambda x, host: attention(*[x[None, None]] * 3, attn_mask=host),
    ],
)
def test_mixed_devices(function):
    host = sample(3, 3)
    x = host.to(DEVICE)
    with pytest.raises(RuntimeError, match=r"same device, but found .*wholeop:0 and cpu"):
        function(x, host.clone())
    torch.testing.assert_close(x.cpu(), host)


def test_there_is_one_device():
    with pytest.raises(RuntimeError, match="no device wholeop:1"):
        torch.ones(1).to("wholeop:1")


def test_a_dtype_that_the_device_cannot_hold():
    with pytest.raises(TypeError, match="Float8_e5m2"):
        torch.ones(1).to(torch.float8_e5m2).to(DEVICE)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ([], {}, ValueError, "at least one tensor"),
        ([torch.ones(1)], {}, ValueError, "not cpu"),
        ([None], {}, TypeError, "not NoneType"),
        ([torch.ones(1)], {"stage": "last"}, ValueError, "'emitted' or 'final'"),
    ],
)
def test_stablehlo_arguments(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        wholeop.stablehlo(*arguments, **keywords)
