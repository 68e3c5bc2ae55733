"""Stands for ``torch_xla.debug``."""

from .. import _missing

_missing.explain(__name__)
