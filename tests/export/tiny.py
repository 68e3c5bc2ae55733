"""A small transformer to export, and its training step."""

import functools

import torch
import transformers


class Trainer:
    def __init__(self):
        config = transformers.LlamaConfig(
            vocab_size=31,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            tie_word_embeddings=True,
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.model = transformers.LlamaForCausalLM(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, eps=1e-6)

    def batch(self, seed=0):
        ids = torch.randint(31, (2, 6), generator=torch.Generator().manual_seed(seed))
        return ids, torch.ones_like(ids)

    def step(self, ids, mask):
        loss = self.model(ids, attention_mask=mask, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@functools.cache
def eager_losses(steps):
    """On the sample batch."""
    trainer = Trainer()
    return [trainer.step(*trainer.batch()).item() for _ in range(steps)]
