"""Train PyTorch models through StableHLO, with each op kept whole.

Importing this package registers ``torch.device("wholeop")``.
"""

from wholeop import _torch_check  # noqa: F401  (must run before the extension loads)

# isort: split
from wholeop import _backend
from wholeop._metrics import Metrics, metrics, reset_metrics
from wholeop._native import OutOfRangeError
from wholeop._options import options
from wholeop._program import stablehlo, sync

__all__ = ["Metrics", "OutOfRangeError", "metrics", "options", "reset_metrics", "stablehlo", "sync"]

_backend.register()
