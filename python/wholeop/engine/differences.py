"""The private calls that differ between the supported releases of jaxlib."""

from typing import Any

from jaxlib import xla_client


def result_handler(kind: Any, sharding: Any) -> Any:
    """Wraps one result of a program as an array, and runs no bytecode for it."""
    make: Any = xla_client.array_result_handler
    try:
        return make(kind, sharding, committed=True, _skip_checks=True)
    except TypeError:  # Later releases never check, and have no such argument.
        return make(kind, sharding, committed=True)
