"""The models that are timed on a GPU, at their usual sizes and with their default dropout."""

import torch
import transformers

import models
from gpu import steps

_TINY_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def task(name: str, is_tiny: bool) -> models.Task:
    """A tiny one is for a rehearsal on the CPU."""
    transformers.logging.set_verbosity_error()
    encoder = _TINY_ENCODER if is_tiny else {}
    images = (2, 224) if is_tiny else (128, 224)
    match name:
        case "llama" | "experts":
            size = {"llama": "1B", "experts": "six layers"}[name]
            return _decoder(name, *(("tiny", 64) if is_tiny else (size, 4096)))
        case "gpt2":
            return models.gpt2((2, 64), 1) if is_tiny else models.gpt2((16, 1024), 12)
        case "bert":
            return _padded_classifier(transformers.BertConfig(**encoder), 2 if is_tiny else 32, 512)
        case "vit":
            config = transformers.ViTConfig(num_labels=1000, **encoder)
            return models.image_model(transformers.ViTForImageClassification, config, *images)
        case _:
            depths = {"depths": [1] * 4} if is_tiny else {}
            config = transformers.ResNetConfig(num_labels=1000, **depths)
            return models.image_model(transformers.ResNetForImageClassification, config, *images)


def _decoder(family: str, size: str, length: int) -> models.Task:
    def batch() -> models.Batch:
        ids = torch.randint(steps.SIZES[size][-1], (2, length))
        return {"input_ids": ids, "labels": ids}

    return models.Task(lambda: steps.model(family, size), batch)


def _padded_classifier(config: transformers.BertConfig, rows: int, length: int) -> models.Task:
    def batch() -> models.Batch:
        mask = torch.arange(length) < torch.randint(length // 2, length, (rows, 1))
        ids = torch.randint(1, config.vocab_size, mask.shape) * mask
        labels = torch.randint(2, (rows,))
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    return models.Task(lambda: transformers.BertForSequenceClassification(config), batch)
