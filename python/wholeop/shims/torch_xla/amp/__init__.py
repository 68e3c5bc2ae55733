"""Stands for ``torch_xla.amp``."""

from typing import Any

import torch

from .. import _missing, _redirection
from ..core import xla_model
from . import syncfree


class autocast(torch.autocast):
    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        super().__init__(_redirection.require_device(device).type, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """With ``use_zero_grad``, a step that overflows is taken with zero gradients, not skipped."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        settings = init_scale, growth_factor, backoff_factor, growth_interval, enabled
        super().__init__("wholeop", *settings)
        self.use_zero_grad = use_zero_grad

    def _maybe_opt_step(
        self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self.use_zero_grad or isinstance(optimizer, syncfree.Skipping):
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        overflowed = torch.stack(list(optimizer_state["found_inf_per_device"].values())).any()
        for gradient in xla_model._fetch_gradients(optimizer):
            gradient.masked_fill_(overflowed, 0)
        return optimizer.step(*args, **kwargs)


_missing.explain(__name__)
