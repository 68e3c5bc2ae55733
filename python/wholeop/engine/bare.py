"""Runs a module on a PJRT client just as it is, with none of our kernels or passes."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from jaxlib import xla_client
from torch import Tensor

from wholeop.engine import clients, compiler
from wholeop.engine.targets import GENERIC, choice, generic


class Platform:
    def __init__(self, name: str) -> None:
        """``name`` is a platform's, or the path of a plugin."""
        self._target = choice.start(
            "--plugin", GENERIC if name.lower() == "cpu" else name, generic.Settings()
        )
        self._client = clients.Client(0, self._target)
        self._last: tuple[str, Any] = "", None

    def run(self, module: str, inputs: list[Tensor]) -> list[Tensor]:
        devices = [self._client.device]
        placement = (
            xla_client.DeviceList(tuple(devices)),
            compiler.options_for(self._target, devices, 1),
        )
        if module != self._last[0]:
            self._last = module, self._target.client.compile_and_load(module, *placement)
        # The module may overwrite its arguments, which XLA may not have copied.
        buffers = [
            self._client.put(_array(x.clone(memory_format=torch.contiguous_format))) for x in inputs
        ]
        results = self._last[1].execute_sharded(buffers).disassemble_into_single_device_arrays()
        return [_tensor(np.array(shards[0], order="C")) for shards in results]


def _array(x: Tensor) -> Any:
    return (
        x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        if x.dtype == torch.bfloat16
        else x.numpy()
    )


def _tensor(x: Any) -> Tensor:
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)
