"""Stands for ``torch_xla.amp.syncfree``: PyTorch's optimizers, which also take ``found_inf``."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _missing


class Skipping:
    def step(
        self, closure: Callable[[], Any] | None = None, found_inf: torch.Tensor | None = None
    ) -> Any:
        """Reads ``found_inf``, and changes nothing unless it is zero."""
        if found_inf is None or not found_inf.item():
            return super().step(closure)  # type: ignore[misc]
        with torch.enable_grad():
            return None if closure is None else closure()


class SGD(Skipping, torch.optim.SGD):
    pass


class Adam(Skipping, torch.optim.Adam):
    pass


class AdamW(Skipping, torch.optim.AdamW):
    pass


_missing.explain(__name__)
