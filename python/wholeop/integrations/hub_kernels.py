"""Lets pretrained Hugging Face models switch between ``train()`` and ``eval()`` on the device.

On each switch, transformers asks the ``kernels`` package for hub kernels, naming the device in a
string, and ``kernels`` raises for a name that it does not know. Given a ``torch.device`` instead,
it finds no kernels and keeps the model's own code, which is what we want to record.
"""

from types import ModuleType
from typing import Any

import torch

MODULE = "transformers.integrations.hub_kernels"


def adapt(module: ModuleType) -> None:
    kernelize = getattr(module, "_kernels_kernelize", None)
    if kernelize is None:
        return

    def kernelize_on_any_device(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("device") == "wholeop":
            keywords["device"] = torch.device("wholeop")
        return kernelize(*arguments, **keywords)

    vars(module)["_kernels_kernelize"] = kernelize_on_any_device
