"""Small models, and the ways to shard them."""

import torch
import transformers

import wholeop

STEPS = 10


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=64,
    )
    return transformers.LlamaForCausalLM(config)


def batches(count=STEPS):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(64, (4, 12), generator=generator) for _ in range(count)]


def optimizer_for(model):
    # With the default eps, Adam makes whole steps of gradients that are only rounding noise.
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)


def train(model, optimizer, data, place=lambda ids: ids):
    losses = []
    for ids in data:
        ids = place(ids.to(next(model.parameters()).device))
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def eager(count=STEPS):
    model = llama()
    return train(model, optimizer_for(model), batches(count)), model.state_dict()


def assert_like_eager(model, losses=None, count=STEPS):
    expected, state = eager(count)
    if losses is not None:
        torch.testing.assert_close(losses, expected[-len(losses) :], atol=1e-5, rtol=0)
    actual = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(actual, state, atol=1e-5, rtol=0)
    assert not wholeop.metrics().fallbacks


def shard(model, mesh):
    """By the names of the mesh's axes. Gives what places a batch."""
    for name, parameter in model.named_parameters():
        spec = [None] * parameter.dim()
        if "model" in mesh.shape and "_proj" in name:
            spec[int("o_proj" in name or "down_proj" in name)] = "model"
        if "fully" in mesh.shape:
            spec[spec.index(None)] = "fully"
        if any(spec):
            wholeop.shard(parameter, mesh, spec)
    rows = [axis for axis in ("data", "fully") if axis in mesh.shape]
    return lambda ids: wholeop.shard(ids, mesh, [rows])
