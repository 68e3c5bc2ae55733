"""Explains why a backward pass over CUDA tensors fails once wholeop has been imported.

PyTorch has one accelerator in a process, and a registered device takes that place from CUDA.
Autograd then finds no stream for a CUDA node, and fails an internal assertion.
"""

import re
from typing import Any

import torch

from wholeop._patches import Original, around

_ASSERTION = re.compile(r"opt_\w+_stream.* INTERNAL ASSERT FAILED")


def explain(run_backward: Original, *arguments: Any, **keywords: Any) -> Any:
    try:
        return run_backward(*arguments, **keywords)
    except RuntimeError as error:
        if not _ASSERTION.match(str(error)):
            raise
        raise RuntimeError(
            "PyTorch cannot run a backward pass over CUDA tensors in a process that has imported "
            'wholeop, since it allows one accelerator. Move the model and batches to "wholeop", '
            "which uses the GPU, or train on CUDA in a process that does not import wholeop. If a "
            "Trainer or an Accelerator has chosen CUDA, upgrade to accelerate 1.16 or later."
        ) from error


if torch.backends.cuda.is_built():
    around("torch.autograd:_engine_run_backward")(explain)
