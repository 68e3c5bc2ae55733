"""Training steps of Hugging Face models, built from configs with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from contenders import Contender, Run

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Task:
    model: Callable[[], torch.nn.Module]
    batch: Callable[[], Batch]


def language_model(kind: Any, config: Any, shape: tuple[int, int]) -> Task:
    def batch() -> Batch:
        ids = torch.randint(config.vocab_size, shape)
        return {"input_ids": ids, "labels": ids}

    return Task(lambda: kind(config), batch)


def gpt2(shape: tuple[int, int] = (4, 128), n_layer: int = 6, **sizes: int) -> Task:
    config = transformers.GPT2Config(n_layer=n_layer, **sizes)
    return language_model(transformers.GPT2LMHeadModel, config, shape)


def llama(length: int = 1024, vocabulary: int = 16_000) -> Task:
    config = transformers.LlamaConfig(
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        vocab_size=vocabulary,
        max_position_embeddings=length,
    )
    return language_model(transformers.LlamaForCausalLM, config, (1, length))


def long(length: int = 4096) -> Task:
    return llama(length, vocabulary=49_152)


def minilm() -> Task:
    config = transformers.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
    )

    def batch() -> Batch:
        mask = torch.arange(128) < torch.randint(32, 128, (16, 1))
        ids = torch.randint(1, config.vocab_size, (16, 128)) * mask
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": torch.randint(2, (16,))}

    return Task(lambda: transformers.BertForSequenceClassification(config), batch)


def image_model(kind: Any, config: Any, count: int, side: int) -> Task:
    def batch() -> Batch:
        labels = torch.randint(config.num_labels, (count,))
        return {"pixel_values": torch.randn(count, 3, side, side), "labels": labels}

    return Task(lambda: kind(config), batch)


def vit() -> Task:
    config = transformers.ViTConfig(
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=8,
        num_attention_heads=3,
        num_labels=1000,
    )
    return image_model(transformers.ViTForImageClassification, config, 8, 224)


def resnet18() -> Task:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return image_model(transformers.ResNetForImageClassification, config, 16, 112)


TASKS: dict[str, Callable[[], Task]] = {
    "gpt2": gpt2,
    "llama": llama,
    "minilm": minilm,
    "vit": vit,
    "resnet18": resnet18,
    "long": long,
}


def training_step(
    contender: Contender, task: Task, bfloat16: bool = False, is_replica: bool = False
) -> Run:
    """In train mode, with the model's default dropout and the loss read."""
    transformers.logging.set_verbosity_error()
    model = task.model().to(contender.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=contender.fused)
    forward = contender.wrap(DistributedDataParallel(model) if is_replica else model)

    def step() -> float:
        batch = {name: tensor.to(contender.device) for name, tensor in task.batch().items()}
        with torch.autocast(contender.device, torch.bfloat16, enabled=bfloat16):
            loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
