"""Stands for ``torch_xla.utils``."""

from .. import _missing

_missing.explain(__name__)
