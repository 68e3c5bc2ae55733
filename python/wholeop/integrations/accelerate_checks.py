"""Accelerate finds the device by itself. These are the two cases in which it would go wrong."""

import os
from types import ModuleType
from typing import Any

from wholeop.integrations import placement
from wholeop.integrations.patching import Original, around


def adapt(module: ModuleType) -> None:
    @around(module.Accelerator, "prepare_model")
    def check_and_prepare(
        prepare: Original,
        accelerator: Any,
        model: Any,
        device_placement: bool | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        processes = os.environ.get("WORLD_SIZE", "1")
        if placement.is_ours(accelerator.device) and processes not in ("", "1"):
            raise RuntimeError(
                f"wholeop has one device, so these {processes} processes would each train alone. "
                "Start one process, or choose the CPU with cpu=True or use_cpu=True."
            )
        if accelerator.device_placement if device_placement is None else device_placement:
            placement.warn_if_leaving(
                model,
                accelerator.device,
                "Accelerate",
                "import wholeop before making the Accelerator, and leave cpu=True out",
            )
        return prepare(accelerator, model, device_placement, *arguments, **keywords)
