"""The layers and losses of current models, beside a dense one. Each maker gives step(number)."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from contenders import Contender
from irregular import Step, begin, training
from timing import (
    WARM_UP_RUNS,
    Session,
    milliseconds,
    print_head,
    print_row,
    ratio,
    take_turns,
    workers,
)

SIZES = {
    "vocab_size": 8000,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE_HEAD = {
    "vocab_size": 128_256,
    "hidden_size": 192,
    "head_dim": 32,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}
Maker = Callable[[Contender], Step]


def own_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids, labels=ids).loss


def family(
    kind: str,
    shape: tuple[int, int] = (1, 1024),
    loss_of: Callable[[nn.Module, Tensor], Tensor] = own_loss,
    **settings: Any,
) -> Maker:
    def make(contender: Contender) -> Step:
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        batch = lambda _: [torch.randint(3, config.vocab_size, shape)]  # noqa: E731
        return training(contender, model, batch, lambda ids: loss_of(model, ids))

    return make


def packed_loss(model: nn.Module, ids: Tensor) -> Tensor:
    lengths = torch.tensor([100, 412, 156, 356, 200, 312, 256, 256])[torch.randperm(8)]
    places = torch.cat([torch.arange(length) for length in lengths]).to(ids.device)
    return model(ids, position_ids=places[None], labels=ids).loss


def loss_of_kept_outputs(model: nn.Module, ids: Tensor) -> Tensor:
    model.outputs = model(ids, labels=ids)
    return model.outputs.loss


def preference_loss(model: nn.Module, ids: Tensor) -> Tensor:
    each = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])
    chosen, rejected = each.sum((1, 2))
    return -nn.functional.logsigmoid(0.1 * (chosen - rejected))


EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 192}
WORKLOADS: dict[str, Maker] = {
    "dense": family("llama"),
    "experts": family("qwen3_moe", num_experts=32, **EXPERTS),
    "sinks": family("gpt_oss", num_local_experts=32, intermediate_size=192, sliding_window=128),
    "gated_delta": family(
        "qwen3_5_text",
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        linear_num_key_heads=3,
        linear_num_value_heads=6,
    ),
    "mamba2": family("mamba2", num_heads=12, n_groups=1, state_size=64, chunk_size=64),
    "mamba": family("mamba", (1, 256)),
    "soft_cap": family("gemma2", (1, 2048), sliding_window=256),
    "packed": family("llama", (1, 2048), packed_loss),
    "kept_outputs": family("llama", loss_of=loss_of_kept_outputs, **WIDE_HEAD),
    "preference": family("llama", (2, 512), preference_loss, **WIDE_HEAD),
}


def warm_up(session: Session, name: str) -> None:
    begin(session, WORKLOADS[name])
    for _ in range(WARM_UP_RUNS):
        session.run()


def table(arguments: Namespace) -> None:
    print_head(
        "Current models",
        *("Workload", "wholeop, ms", "tuned eager", "Share of dense's gain", "Memory over eager's"),
    )
    gains: dict[str, float] = {}
    for name in WORKLOADS:
        if arguments.rows and name not in ("dense", *arguments.rows):
            continue
        with workers(["eager"]) as started:
            started["eager"](warm_up, name)
            eager_mib = started["eager"](Session.peak_mib)
        with workers(["tuned eager", "wholeop"]) as started:
            for worker in started.values():
                worker(warm_up, name)
            rounds = take_turns(started, arguments.rounds)
            memory = started["wholeop"](Session.peak_mib) / eager_mib
        gains[name] = ratio(rounds, "tuned eager")
        print_row(
            name, round(milliseconds(rounds)), gains[name], gains[name] / gains["dense"], memory
        )
