"""Tiny transformers models, their data, and Trainer's arguments."""

import accelerate
import torch
import transformers

import wholeop

VOCABULARY = 61
LENGTH = 8
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, **_TOKENS}


def gpt2(dropout=0.0, **settings):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**_SIZES, **rates, **settings))


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"intermediate_size": 24, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES, **sizes, **settings))


def t5(**settings):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**_TOKENS, **sizes, decoder_start_token_id=0, **settings)
    return transformers.T5ForConditionalGeneration(config)


def rows(count):
    ids = torch.randint(3, VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in ids]


def forget_device():
    """Accelerate keeps its choices for the whole process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


class Compiles(transformers.TrainerCallback):
    """The count after each step."""

    def __init__(self):
        self.counts = []

    def on_step_end(self, *_, **__):
        self.counts.append(wholeop.metrics().compiles)


def trainer(model, folder, compute_metrics=None, **settings):
    """Four steps of two batches make an epoch."""
    defaults = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **defaults | settings),
        train_dataset=rows(16),
        eval_dataset=rows(6),
        compute_metrics=compute_metrics,
        callbacks=[Compiles()],
    )


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def compiles(trainer):
    return next(c for c in trainer.callback_handler.callbacks if isinstance(c, Compiles)).counts


def weights(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}
