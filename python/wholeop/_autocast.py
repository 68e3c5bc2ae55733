"""Makes bfloat16 the default dtype of ``torch.autocast("wholeop")``."""

import functools
import threading
from typing import Any

import torch

_thread = threading.local()


def install() -> None:
    """PyTorch keeps the default for each thread, and starts every new one at float16."""
    _set_default()
    initialize = torch.autocast.__init__

    @functools.wraps(initialize)
    def initialize_with_default(self: torch.autocast, *arguments: Any, **keywords: Any) -> None:
        if not hasattr(_thread, "has_default"):
            _set_default()
        initialize(self, *arguments, **keywords)

    torch.autocast.__init__ = initialize_with_default  # type: ignore[method-assign]


def _set_default() -> None:
    # A thread can inherit a region that is open, as autograd's does.
    if not torch.is_autocast_enabled("wholeop"):
        torch.set_autocast_dtype("wholeop", torch.bfloat16)
        _thread.has_default = True
