"""Fine-tunes a pretrained language model with PEFT's LoRA and the Trainer of transformers.

Importing wholeop is what puts them on the device.
"""

import itertools
from pathlib import Path

import torch
from finetune import batches, common_arguments, load, positive

import wholeop

EVALUATION_BATCHES = 2
PROMPT_TOKENS = 8


def main() -> None:
    parser = common_arguments(__doc__, learning_rate=1e-3)
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--bf16", action="store_true", help="train under bfloat16 autocast")
    parser.add_argument("--new-tokens", type=positive, default=12, help="to generate at the end")
    parser.add_argument("--output", type=Path, default=Path("lora-adapter"), metavar="DIR")
    arguments = parser.parse_args()
    if arguments.output.exists() and not arguments.output.is_dir():
        parser.error(f"--output {arguments.output}: it is not a folder")
    base, tokenizer, tokens = load(parser, arguments)

    import peft
    import transformers

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=arguments.rank,
        lora_alpha=2 * arguments.rank,
        lora_dropout=0.05,
        target_modules="all-linear",
        # GPT-2 stores its weights transposed.
        fan_in_fan_out=any(isinstance(part, transformers.Conv1D) for part in base.modules()),
    )
    model = peft.get_peft_model(base, lora)
    model.print_trainable_parameters()

    data = batches(tokens, arguments.batch_size, arguments.length)

    def rows(count: int) -> list[dict[str, torch.Tensor]]:
        windows = torch.cat(list(itertools.islice(data, count)))
        return [{"input_ids": window, "labels": window} for window in windows]

    sample = rows(EVALUATION_BATCHES)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            arguments.output,
            num_train_epochs=1,
            per_device_train_batch_size=arguments.batch_size,
            per_device_eval_batch_size=arguments.batch_size,
            learning_rate=arguments.learning_rate,
            bf16=arguments.bf16,
            logging_steps=10,
            save_strategy="no",
            disable_tqdm=False,
        ),
        train_dataset=rows(arguments.steps),
        eval_dataset=sample,
    )
    with wholeop.options(strict=True):  # An op that fell back to the CPU would raise.
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
        print(f"Trained on {model.device}")
        print(f"Loss on a fixed sample: {before:.3f} before, {after:.3f} after")
        model.save_pretrained(arguments.output)
        print(f"The adapter is in {arguments.output}")

        merged = model.merge_and_unload().eval()
        prompt = sample[0]["input_ids"][None, :PROMPT_TOKENS].to(merged.device)
        continued = merged.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=arguments.new_tokens,
            do_sample=False,
        )
    print(f"The merged model writes: {tokenizer.decode(continued[0].tolist())!r}")


if __name__ == "__main__":
    main()
