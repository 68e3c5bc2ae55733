"""Stands for ``torch_xla.distributed.xla_backend``. Importing torch_xla registers the backend."""

from .. import _missing
from .._process_group import ProcessGroupXla as ProcessGroupXla

_missing.explain(__name__)
