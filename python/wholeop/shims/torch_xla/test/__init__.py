"""Stands for ``torch_xla.test``."""

from .. import _missing

_missing.explain(__name__)
