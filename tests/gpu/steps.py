"""The bfloat16 training steps that are tested, compiled and timed for a GPU."""

import torch
import transformers

SIZES = {
    # Width, layers, heads, key heads, inner width, vocabulary.
    "tiny": (64, 2, 4, 2, 128, 256),
    "deep": (512, 6, 8, 8, 2048, 256),
    "two layers": (2048, 2, 32, 8, 8192, 128_256),
    "six layers": (2048, 6, 32, 8, 8192, 32_000),
    "1B": (2048, 16, 32, 8, 8192, 128_256),
}


def model(family, size):
    width, layers, heads, key_heads, inner, vocabulary = SIZES[size]
    settings = {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2**15,
        "tie_word_embeddings": True,
    }
    if family == "llama":
        config = transformers.LlamaConfig(**settings, intermediate_size=inner)
        options = {}
    else:
        config = transformers.MixtralConfig(**settings, intermediate_size=inner // 4)
        options = {"experts_implementation": "grouped_mm"}
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)


class Step:
    def __init__(self, model, learning_rate=1e-4, **options):
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), learning_rate, **options)

    def __call__(self, tokens):
        tokens = tokens.to(next(self.model.parameters()).device)
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
