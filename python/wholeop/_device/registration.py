"""Registers the device with PyTorch."""

from typing import Any

import torch
from torch.utils import backend_registration

from wholeop import (
    _environment,
    _frames,
    _native,
    _options,
    _patches,
    engine,
    integrations,  # noqa: F401  (declares its patches)
)
from wholeop._catalogue import decompositions
from wholeop._device import (
    adaptive_updates,  # noqa: F401  (declares its patches)
    autocast,
    batching,
    custom_ops,
    distributions,  # noqa: F401  (declares its patches)
    plain_passes,  # noqa: F401  (declares its patch)
    steps,
    storages,
    torch_module,
)
from wholeop._distributed import process_group
from wholeop._patches import imports

_NAME = "wholeop"


def register() -> None:
    # Whatever a bad environment can break comes before PyTorch is changed.
    _options.load_environment()
    start_engine = engine.from_environment()
    interprets = _environment.flag("WHOLEOP_INTERPRET", True)
    if variant := _environment.text("WHOLEOP_KERNEL_VARIANT"):
        try:
            _native.select_variant(variant)
        except ValueError as error:
            raise ValueError(f"WHOLEOP_KERNEL_VARIANT: {error}") from None

    backend_registration.rename_privateuse1_backend(_NAME)
    torch._register_device_module(_NAME, torch_module)
    backend_registration.generate_methods_for_privateuse1_backend()
    _native.install(start_engine, _frames.distance, decompositions.define_body)
    _native.set_interpreting("until earned" if interprets else "never")
    torch_module.manual_seed(torch.initial_seed())
    steps.install()
    storages.install()
    autocast.set_default()
    batching.install()
    custom_ops.install()
    process_group.install()
    imports.start()


@_patches.around("torch._tensor_str:_tensor_str")
def _format_from_host(format_values: _patches.Original, self: torch.Tensor, indent: int) -> Any:
    return format_values(self.cpu() if self.device.type == _NAME else self, indent)
