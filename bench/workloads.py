"""What is timed. Each workload takes a contender and returns a function that does one run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Run = Callable[[], object]
aten = torch.ops.aten

# A run calls a kernel on separate inputs up to this size, as a step does. Starting a program, or a
# compiled function, has a fixed cost that would otherwise hide the small kernels.
ELEMENTS_IN_A_RUN = 2**22


@dataclass(frozen=True)
class Contender:
    device: str = "cpu"
    options: dict[str, bool] = field(default_factory=dict)
    compiled: bool = False
    tuned: bool = False
    """Eager at its best: fused AdamW, and the allocator setting that wholeop uses."""

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False) if self.compiled else function

    def adamw(self, parameters: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, lr=1e-4, fused=self.tuned or self.compiled or None)


CONTENDERS = {
    "wholeop": Contender("wholeop", {"strict": True}),
    "eager": Contender(),
    "tuned eager": Contender(tuned=True),
    "Inductor": Contender(compiled=True),
    "decomposed": Contender("wholeop", {"strict": True, "decompose": True}),
}


def gpt2_step(contender: Contender, batch: tuple[int, int], **config: int) -> Run:
    """A step as the demo takes it: dropout on, and the loss read. The weights are random."""
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
    model.to(contender.device).train()
    optimizer = contender.adamw(model.parameters())
    forward = contender.wrap(model)

    def step() -> float:
        ids = torch.randint(model.config.vocab_size, batch).to(contender.device)
        loss = forward(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def op(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Callable[[Contender], Run]:
    def build(contender: Contender) -> Run:
        calls = [
            [torch.randn(shape).to(contender.device) for shape in shapes]
            for _ in range(math.ceil(ELEMENTS_IN_A_RUN / math.prod(shapes[0])))
        ]
        call_all = contender.wrap(lambda calls: [function(*inputs) for inputs in calls])

        def run() -> object:
            results = call_all(calls)
            if contender.device != "cpu":
                torch.accelerator.synchronize()
            return results

        return run

    return build


def adamw(contender: Contender) -> Run:
    parameters = [torch.randn(3072, 768).to(contender.device).requires_grad_() for _ in range(6)]
    for parameter in parameters:
        parameter.grad = torch.randn(3072, 768).to(contender.device)
    if contender.compiled:
        return contender.wrap(torch.optim.AdamW(parameters, lr=1e-4).step)
    return contender.adamw(parameters).step


# The shapes are those of the demo's step.
MLP, HIDDEN, STATISTIC = (512, 3072), (512, 768), (512, 1)
SCORES, LOGITS = (48, 128, 128), (512, 50257)

WORKLOADS: dict[str, Callable[[Contender], Run]] = {
    "training step": lambda contender: gpt2_step(contender, (4, 128), n_layer=6),
    "gelu": op(lambda x: aten.gelu(x), MLP),
    "gelu_backward": op(lambda g, x: aten.gelu_backward(g, x), MLP, MLP),
    "gelu, tanh": op(lambda x: aten.gelu(x, approximate="tanh"), MLP),
    "gelu_backward, tanh": op(lambda g, x: aten.gelu_backward(g, x, approximate="tanh"), MLP, MLP),
    "layer_norm": op(
        lambda x, w, b: aten.native_layer_norm(x, [768], w, b, 1e-5), HIDDEN, (768,), (768,)
    ),
    "layer_norm_backward": op(
        lambda g, x, m, r, w: aten.native_layer_norm_backward(g, x, [768], m, r, w, w, [True] * 3),
        *(HIDDEN, HIDDEN, STATISTIC, STATISTIC, (768,)),
    ),
    "softmax": op(lambda x: x.softmax(-1), SCORES),
    "softmax_backward": op(
        lambda g, y: aten._softmax_backward_data(g, y, -1, torch.float32), SCORES, SCORES
    ),
    "log_softmax": op(lambda x: x.log_softmax(-1), LOGITS),
    "log_softmax_backward": op(
        lambda g, y: aten._log_softmax_backward_data(g, y, -1, torch.float32), LOGITS, LOGITS
    ),
    "adamw": adamw,
}
