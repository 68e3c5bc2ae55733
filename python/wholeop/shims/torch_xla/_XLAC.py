"""Stands for those calls of torch_xla's extension that its guides use for debugging."""

from . import _missing
from .core import xla_model
from .debug import metrics

_xla_metrics_report = metrics.metrics_report
# StableHLO is the only form that a program has here.
_get_xla_tensors_text = _get_xla_tensors_hlo = xla_model.get_stablehlo

_missing.explain(__name__)
