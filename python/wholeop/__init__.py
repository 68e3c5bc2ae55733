"""Train PyTorch models through StableHLO, with each op kept whole.

Importing this package registers ``torch.device("wholeop")``.
"""

from wholeop import _torch_check  # noqa: F401  (must run before the extension loads)

# isort: split
from wholeop import _backend
from wholeop._composites import composite, mark
from wholeop._export.folder import ExportError
from wholeop._export.loading import GuardError, Step, load
from wholeop._export.writing import export
from wholeop._kernels import Kernel, Signature, kernel, register_kernel
from wholeop._metrics import Metrics, metrics, reset_metrics
from wholeop._native import OutOfRangeError, RecompileWarning
from wholeop._options import options
from wholeop._program import stablehlo, sync
from wholeop._python_kernels import KernelError
from wholeop.engine import include_dir

__all__ = [
    "ExportError",
    "GuardError",
    "Kernel",
    "KernelError",
    "Metrics",
    "OutOfRangeError",
    "RecompileWarning",
    "Signature",
    "Step",
    "composite",
    "export",
    "include_dir",
    "kernel",
    "load",
    "mark",
    "metrics",
    "options",
    "register_kernel",
    "reset_metrics",
    "stablehlo",
    "sync",
]

_backend.register()
