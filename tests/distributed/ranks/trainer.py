"""One of torchrun's processes: Trainer trains, evaluates and saves, and then resumes."""

import os

import hub_models
import torch

import wholeop

results = {}
for name, dropout, checkpoint in [
    ("plain", 0.0, None),
    ("unbroken", 0.5, None),
    ("resumed", 0.5, "unbroken/checkpoint-3"),
]:
    model = hub_models.gpt2(dropout)
    trainer = hub_models.trainer(
        model,
        name,
        per_device_train_batch_size=1,
        save_strategy="steps",
        save_steps=3,
        optim="sgd",
        learning_rate=0.5,
    )
    with wholeop.options(strict=True):
        trainer.train(checkpoint)
    assert model.device.type == "wholeop"
    results[name] = {
        "losses": hub_models.logged(trainer),
        "weights": hub_models.weights(model),
        "evaluation": trainer.evaluate()["eval_loss"],
    }
assert wholeop.metrics().kernels["layer_norm_backward"] > 0
torch.save(results, f"results{os.environ['RANK']}.pt")
