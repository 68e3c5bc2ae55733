"""Makes other libraries work with the device, without importing them."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from wholeop.integrations import hub_kernels


class _AfterImport:
    """An import finder that adapts one module each time it has been executed."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._adapt = adapt

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            self._adapt(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def install() -> None:
    if hub_kernels.MODULE in sys.modules:
        hub_kernels.adapt(sys.modules[hub_kernels.MODULE])
    sys.meta_path.insert(0, _AfterImport(hub_kernels.MODULE, hub_kernels.adapt))
