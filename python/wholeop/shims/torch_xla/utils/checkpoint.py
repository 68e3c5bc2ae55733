"""Stands for ``torch_xla.utils.checkpoint``."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from .. import _missing


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any
) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)


_missing.explain(__name__)
