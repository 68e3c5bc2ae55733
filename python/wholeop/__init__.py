"""Train PyTorch models through StableHLO, with each op kept whole.

Importing this package registers ``torch.device("wholeop")``.
"""

from wholeop import _torch_check  # noqa: F401  (must run before the extension loads)

# isort: split
from wholeop._composites import composite, mark
from wholeop._device import registration as _registration
from wholeop._distributed.sharding import Mesh, Shard, shard, shards, spec_of
from wholeop._export.folder import ExportError
from wholeop._export.loading import Step, load
from wholeop._export.programs import GuardError
from wholeop._export.writing import export
from wholeop._kernels import Kernel, Signature, kernel, register_kernel
from wholeop._kernels.callbacks import KernelError
from wholeop._metrics import Metrics, metrics, reset_metrics
from wholeop._native import OutOfRangeError, RecompileWarning
from wholeop._options import options
from wholeop._program import stablehlo, sync
from wholeop.engine import include_dir
from wholeop.engine.peers import RankError

__all__ = [
    "ExportError",
    "GuardError",
    "Kernel",
    "KernelError",
    "Mesh",
    "Metrics",
    "OutOfRangeError",
    "RankError",
    "RecompileWarning",
    "Shard",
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
    "shard",
    "shards",
    "spec_of",
    "stablehlo",
    "sync",
]

_registration.register()
