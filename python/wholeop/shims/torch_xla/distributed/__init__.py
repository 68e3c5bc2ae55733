"""Stands for ``torch_xla.distributed``."""

from .. import _missing

_missing.explain(__name__)
