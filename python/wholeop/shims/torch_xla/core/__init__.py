"""Stands for ``torch_xla.core``."""

from .. import _missing

_missing.explain(__name__)
