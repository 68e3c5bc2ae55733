"""TRL's trainers on the device, beside the same run on the CPU."""

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from hub_models import VOCABULARY, forget_device, llama, logged, weights

import wholeop
from support import DEVICE

WORDS = ["pad", "bos", "eos", *(f"w{number}" for number in range(3, VOCABULARY))]
STEPS = 3

pytestmark = pytest.mark.usefixtures("strict_and_forgotten")


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {f"{name}_token": name for name in WORDS[:3]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def texts(*columns):
    generator = torch.Generator().manual_seed(2)

    def text(length):
        picked = torch.randint(3, VOCABULARY, (length,), generator=generator)
        return "".join(f"{WORDS[number]} " for number in picked)

    return datasets.Dataset.from_list(
        [{name: text(3 + i % 4) for name in columns} for i in range(8)]
    )


def assert_trains_as_eager(make, folder, keys, **settings):
    """`make` takes a model and the settings of a configuration."""
    settings |= {"output_dir": folder, "max_steps": STEPS, "per_device_train_batch_size": 4}
    settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-5, "logging_steps": 1, "bf16": False}
    runs = []
    for use_cpu in (True, False):
        forget_device()
        runs.append(
            make(llama(), use_cpu=use_cpu, save_strategy="no", disable_tqdm=True, **settings)
        )
        runs[-1].train()
    eager, ours = runs
    assert ours.model.device.type == DEVICE
    for key in ("loss", "grad_norm", *keys):
        assert len(logged(ours, key)) == STEPS
        assert logged(ours, key) == pytest.approx(logged(eager, key), abs=1e-4, rel=0), key
    assert min(logged(ours, "grad_norm")) > 1e-3
    torch.testing.assert_close(weights(ours.model), weights(eager.model), atol=1e-4, rtol=0)
    whole = {
        "scaled_dot_product_attention_backward",
        "rms_norm_backward",
        "clip_grad_norm",
        "adamw",
    }
    assert whole <= wholeop.metrics().composites.keys()


@pytest.mark.parametrize("packing", [False, True])
def test_supervised_fine_tuning(packing, tmp_path):
    def make(model, **settings):
        config = trl.SFTConfig(packing=packing, max_length=16, **settings)
        return trl.SFTTrainer(
            model, config, train_dataset=texts("text"), processing_class=tokenizer()
        )

    assert_trains_as_eager(make, tmp_path, ["entropy", "mean_token_accuracy"])


def test_direct_preference_optimization(tmp_path):
    def make(model, **settings):
        pairs, config = texts("prompt", "chosen", "rejected"), trl.DPOConfig(**settings)
        return trl.DPOTrainer(
            model, llama(), config, train_dataset=pairs, processing_class=tokenizer()
        )

    assert_trains_as_eager(make, tmp_path, ["rewards/margins", "logps/chosen"])


def test_group_relative_policy_optimization(tmp_path):
    """The device's random numbers are not eager's, so both runs get the same completions."""

    def rollout(prompts, trainer):
        generator = torch.Generator().manual_seed(trainer.state.global_step)
        drawn = torch.randint(3, VOCABULARY, (len(prompts), 5), generator=generator).tolist()
        ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": drawn, "logprobs": None}

    assert_trains_as_eager(lambda *x, **y: grpo(*x, rollout, **y), tmp_path, ["reward", "entropy"])


def grpo(model, rollout=None, **settings):
    def reward(completion_ids, **_):
        return [sum(ids) / len(ids) / VOCABULARY for ids in completion_ids]

    config = trl.GRPOConfig(num_generations=2, max_completion_length=5, **settings)
    parts = {"processing_class": tokenizer(), "rollout_func": rollout}
    return trl.GRPOTrainer(model, reward, config, texts("prompt"), **parts)


def test_grpo_samples_its_own_completions_under_autocast(tmp_path):
    settings = {"max_steps": STEPS, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    run = grpo(llama(), output_dir=tmp_path, learning_rate=1e-2, bf16=True, **settings)
    run.train()
    assert run.model.device.type == DEVICE
    assert len(set(logged(run, "reward"))) == STEPS
    assert all(0 < norm < 100 for norm in logged(run, "grad_norm"))
