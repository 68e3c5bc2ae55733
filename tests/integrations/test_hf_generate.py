"""generate() gives eager's tokens."""

import copy

import pytest
import torch
from hub_models import gpt2, llama, t5

import wholeop
from support import DEVICE

NEW = 2
PADDED = torch.tensor([[0, 0, 7, 31], [12, 40, 5, 9]])
# Large weights, or a random model repeats its last token.
MODELS = {
    "gpt2": lambda: gpt2(initializer_range=1.0),
    "llama": lambda: llama(initializer_range=0.5),
    "t5": lambda: t5(initializer_factor=5.0),
}


def generate(model, device, **settings):
    model, ids = copy.deepcopy(model).to(device).eval(), PADDED.to(device)
    settings |= {"max_new_tokens": NEW, "eos_token_id": None}
    with wholeop.options(strict=True):
        return model.generate(ids, attention_mask=(ids != 0).long(), **settings).tolist()


@pytest.mark.parametrize(("name", "beams"), [("gpt2", 1), ("llama", 1), ("t5", 1), ("gpt2", 2)])
def test_tokens_of_a_padded_batch(name, beams):
    model = MODELS[name]()
    expected = generate(model, "cpu", num_beams=beams)
    assert any(row[-1] != row[-2] for row in expected)
    assert generate(model, DEVICE, num_beams=beams) == expected


def test_sampling_follows_the_seed_and_keeps_to_the_likeliest():
    model = MODELS["gpt2"]()

    def sample(seed):
        torch.manual_seed(seed)
        return generate(model, DEVICE, do_sample=True, top_k=3, top_p=0.99, temperature=20.0)

    tokens = sample(1)
    assert tokens == sample(1) != sample(2)
    unpadded = torch.tensor(tokens[1])
    likeliest = model.eval()(unpadded[None]).logits[0, -NEW - 1 : -1].topk(3).indices
    assert (likeliest == unpadded[-NEW:, None]).any(1).all()
