"""Single ops, one for each kernel. Each takes a contender and a dtype, and gives one run."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from contenders import Contender, Run

aten = torch.ops.aten
Shape = tuple[int, ...]
Workload = Callable[[Contender, torch.dtype], Run]
Source = Shape | Callable[[], torch.Tensor]

# A run calls a kernel on separate inputs up to this size, as a step does. Starting a program has a
# fixed cost that would otherwise hide the small kernels.
ELEMENTS_IN_A_RUN = 2**22


def op(function: Callable[..., Any], *sources: Source, wanted: int = 0) -> Workload:
    """With `wanted`, a run also finds the gradients of that many of the first inputs."""

    def build(contender: Contender, dtype: torch.dtype) -> Run:
        def inputs() -> list[torch.Tensor]:
            made = [torch.randn(s, dtype=dtype) if isinstance(s, tuple) else s() for s in sources]
            made = [x.to(dtype) if x.is_floating_point() else x for x in made]
            return [x.to(contender.device).requires_grad_(i < wanted) for i, x in enumerate(made)]

        calls = [inputs()]
        elements = max(x.numel() for x in calls[0])
        calls += [inputs() for _ in range(math.ceil(ELEMENTS_IN_A_RUN / elements) - 1)]
        upstream = (
            torch.randn(function(*calls[0]).shape).to(contender.device, dtype) if wanted else None
        )

        def call(arguments: list[torch.Tensor]) -> object:
            result = function(*arguments)
            if not wanted:
                return result
            return result.detach(), torch.autograd.grad(result, arguments[:wanted], upstream)

        def run() -> object:
            results = [call(arguments) for arguments in calls]
            if contender.device != "cpu":
                torch.accelerator.synchronize()
            return results

        return run

    return build


def update(kind: type[torch.optim.Optimizer], fuses: bool = True, **settings: Any) -> Workload:
    def build(contender: Contender, dtype: torch.dtype) -> Run:
        def weight() -> torch.Tensor:
            return torch.randn(3072, 768).to(contender.device, dtype)

        parameters = [weight().requires_grad_() for _ in range(6)]
        for parameter in parameters:
            parameter.grad = weight()
        fused = {"fused": contender.fused} if fuses else {}
        return kind(parameters, lr=1e-4, **fused, **settings).step

    return build


def classes(count: int, *shape: int) -> Source:
    return lambda: torch.randint(count, shape)


def head(*shape: int) -> Source:
    """Larger weights would give denormal probabilities, which slow eager down many times."""
    return lambda: torch.randn(shape) / math.sqrt(shape[-1])


def convolution(images: Shape, weight: Shape, **settings: int) -> Workload:
    return op(partial(functional.conv2d, **settings), images, weight, wanted=2)


def attention(query: Shape, key: Shape, **settings: Any) -> Workload:
    function = partial(functional.scaled_dot_product_attention, **settings)
    return op(function, query, key, key, wanted=3)


def linear_cross_entropy(
    x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor
) -> torch.Tensor:
    return functional.cross_entropy(functional.linear(x, weight), target)


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    x = x.transpose(1, 2)  # As a projection gives the heads.
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


MLP, HIDDEN, SCORES, IMAGES = (512, 3072), (512, 768), (48, 128, 128), (16, 64, 28, 28)
PRODUCT = (512, 768, 3072)

OPS: dict[str, Workload] = {
    "mm": op(lambda a, b: a @ b, HIDDEN, (768, 3072)),
    "mm, right transposed": op(lambda a, b: a @ b.T, HIDDEN, (3072, 768)),
    "mm, left transposed": op(lambda a, b: a.T @ b, HIDDEN, MLP),
    "mm, odd sizes": op(lambda a, b: a @ b.T, (333, 1001), (777, 1001)),
    "mm, one row": op(lambda a, b: a @ b.T, (1, 768), (3072, 768)),
    "mm, eight rows": op(lambda a, b: a @ b.T, (8, 768), (3072, 768)),
    "bmm": op(torch.bmm, (48, 128, 64), (48, 64, 128)),
    "addmm and gelu": op(
        lambda *x: functional.gelu(functional.linear(*x)), HIDDEN, (3072, 768), (3072,)
    ),
    "attention, causal": attention(
        (1, 6, 1024, 64), (1, 2, 1024, 64), is_causal=True, enable_gqa=True
    ),
    "attention, dropout": attention((16, 12, 128, 32), (16, 12, 128, 32), dropout_p=0.1),
    "cross_entropy": op(functional.cross_entropy, (512, 16000), classes(16000, 512), wanted=1),
    "linear_cross_entropy": op(
        linear_cross_entropy, (1024, 384), head(16000, 384), classes(16000, 1024), wanted=2
    ),
    "gelu": op(functional.gelu, MLP, wanted=1),
    "gelu, tanh": op(partial(functional.gelu, approximate="tanh"), MLP, wanted=1),
    "silu": op(functional.silu, MLP, wanted=1),
    "swiglu": op(lambda gate, up: functional.silu(gate) * up, MLP, MLP, wanted=2),
    "rope": op(rope, (4, 256, 12, 64), (256, 64), (256, 64), wanted=1),
    "dropout": op(partial(functional.dropout, p=0.1), MLP, wanted=1),
    "softmax": op(lambda x: x.softmax(-1), SCORES, wanted=1),
    "log_softmax": op(lambda x: x.log_softmax(-1), (512, 16000), wanted=1),
    "layer_norm": op(
        lambda x, *p: functional.layer_norm(x, [768], *p), (2048, 768), (768,), (768,), wanted=3
    ),
    "rms_norm": op(lambda x, w: functional.rms_norm(x, [768], w), (2048, 768), (768,), wanted=2),
    "batch_norm": op(
        lambda x, *p: functional.batch_norm(x, None, None, *p, True), IMAGES, (64,), (64,), wanted=3
    ),
    "group_norm": op(lambda x, *p: functional.group_norm(x, 8, *p), IMAGES, (64,), (64,), wanted=3),
    "embedding_backward": op(
        lambda g, ids: aten.embedding_dense_backward(g, ids, 16000, -1, False),
        (8192, 384),
        classes(16000, 8192),
    ),
    "convolution, 3x3": convolution(IMAGES, (64, 64, 3, 3), padding=1),
    "convolution, 1x1": convolution(IMAGES, (256, 64, 1, 1)),
    "convolution, strided": convolution(IMAGES, (128, 64, 3, 3), padding=1, stride=2),
    "convolution, depthwise": convolution(IMAGES, (64, 1, 3, 3), padding=1, groups=64),
    "max_pool2d": op(lambda x: functional.max_pool2d(x, 3, 2, 1), (16, 64, 56, 56), wanted=1),
    "avg_pool2d": op(lambda x: functional.avg_pool2d(x, 3, 2, 1), (16, 64, 56, 56), wanted=1),
    "upsample_nearest2d": op(
        lambda x: functional.interpolate(x, scale_factor=2), (16, 64, 32, 32), wanted=1
    ),
    "adamw": update(torch.optim.AdamW),
    "adam": update(torch.optim.Adam, weight_decay=0.01, amsgrad=True),
    "sgd": update(torch.optim.SGD, weight_decay=0.01, momentum=0.9),
    "rmsprop": update(torch.optim.RMSprop, fuses=False),
    "adafactor": update(torch.optim.Adafactor, fuses=False),
    "muon": update(torch.optim.Muon, fuses=False),
}
