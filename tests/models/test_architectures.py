"""Small models of many kinds train in step with eager PyTorch, in strict mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import wholeop
from support import DEVICE, sample

pytestmark = [pytest.mark.compiled, pytest.mark.both_ways]

STEPS = 3
VOCABULARY = 23


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def own_loss(model, batch):
    return model(**batch).loss


def resnet(memory_format=torch.contiguous_format):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, embedding_size=4, hidden_sizes=[4, 6, 8, 10]
    )
    model = transformers.ResNetForImageClassification(config).to(memory_format=memory_format)

    def batch():
        images = sample(4, 3, 40, 36).contiguous(memory_format=memory_format)
        return {"pixel_values": images, "labels": torch.randint(2, (4,))}

    return model, batch, own_loss


def vit():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "image_size": 12, "patch_size": 4}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)

    def batch():
        return {"pixel_values": sample(2, 3, 12, 12), "labels": torch.randint(2, (2,))}

    return transformers.ViTForImageClassification(config), batch, own_loss


def t5():
    sizes = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=1, dropout_rate=0, decoder_start_token_id=0)

    def batch():
        mask = torch.arange(7) < torch.randint(3, 7, (2, 1))
        labels = tokens(2, 5).masked_fill(~mask[:, 1:6], -100)
        return {"input_ids": tokens(2, 7), "attention_mask": mask.long(), "labels": labels}

    return transformers.T5ForConditionalGeneration(config), batch, own_loss


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=VOCABULARY,
        d_model=16,
        num_mel_bins=6,
        max_source_positions=5,
        max_target_positions=8,
    )

    def batch():
        return {"input_features": sample(2, 6, 10), "labels": tokens(2, 4)}

    return transformers.WhisperForConditionalGeneration(config), batch, own_loss


def mixture_of_experts():
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
        output_router_logits=True,
        initializer_range=0.2,
    )

    def batch():
        return {"input_ids": tokens(2, 7), "labels": tokens(2, 7)}

    return transformers.MixtralForCausalLM(config), batch, own_loss


class UNet(nn.Module):
    """It goes up once by a transposed convolution and once by interpolation."""

    def __init__(self):
        super().__init__()
        self.top = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.middle = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.SiLU())
        self.bottom = nn.Sequential(nn.Conv2d(6, 6, 3, 2, 1), nn.ConvTranspose2d(6, 2, 2, 2))
        self.head = nn.Conv2d(12, 3, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        middle = torch.cat([middle, self.bottom(middle)], 1)
        return self.head(
            torch.cat([top, F.interpolate(middle, scale_factor=2, mode="bilinear")], 1)
        )


def unet():
    def batch():
        return {"x": sample(2, 1, 8, 12), "y": torch.randint(3, (2, 8, 12))}

    return UNet(), batch, lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"])


def recurrent(kind, **settings):
    model = kind(3, 4, num_layers=2, batch_first=True, **settings)

    def loss(model, batch):
        output, state = model(batch["x"])
        return output.sin().mean() + state[-1].square().mean()

    return model, lambda: {"x": sample(2, 3, 3)}, loss


def encoder(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0 if training else 0.3, batch_first=True)

    def batch():
        return {"x": sample(3, 5, 8), "padding": torch.arange(5) >= torch.randint(1, 6, (3, 1))}

    def loss(model, batch):
        return F.mse_loss(model(batch["x"], None, batch["padding"]), batch["x"].flip(2))

    return nn.TransformerEncoder(layer, 2).train(training), batch, loss


MODELS = {
    "resnet18": resnet,
    "resnet18_channels_last": lambda: resnet(torch.channels_last),
    "vit": vit,
    "t5": t5,
    "whisper": whisper,
    "mixture_of_experts": mixture_of_experts,
    "unet": unet,
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU, bidirectional=True),
    "encoder_train": lambda: encoder(True),
    "encoder_eval": lambda: encoder(False),
}


def train(model, batches, loss_of, device):
    model = copy.deepcopy(model).to(device)
    # Adam would blow the rounding error of a gradient that should be 0 up to a whole step.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    losses, compiles = [], []
    for batch in batches:
        wholeop.reset_metrics()
        loss = loss_of(model, {key: value.to(device) for key, value in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        compiles.append(wholeop.metrics().compiles)
    return losses, model.state_dict(), compiles


@pytest.mark.parametrize("name", MODELS)
def test_trains_as_eager_does(name):
    model, make_batch, loss_of = MODELS[name]()
    batches = [make_batch() for _ in range(STEPS)]
    expected_losses, expected_state, _ = train(model, batches, loss_of, "cpu")
    with wholeop.options(strict=True):
        losses, state, compiles = train(model, batches, loss_of, DEVICE)
    assert losses == pytest.approx(expected_losses, abs=1e-4, rel=0)
    torch.testing.assert_close(state, expected_state, rtol=1e-4, atol=1e-5, check_device=False)
    assert [x.stride() for x in state.values()] == [x.stride() for x in expected_state.values()]
    assert compiles[1:] == [0] * (STEPS - 1)
