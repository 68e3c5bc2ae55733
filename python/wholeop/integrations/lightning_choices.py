"""Adds the device to the choices of Lightning's Trainer and Fabric.

Given only an accelerator, they would pair it with a strategy for the CPU and autocast for CUDA.
"""

import functools
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

from wholeop.integrations import lightning_classes, placement
from wholeop.integrations.patching import Adapter, Original, around

is_automatic = False
"""Whether ``accelerator="auto"`` means the device, as it does under ``wholeop run``."""

_SHIMS = Path(__file__).parents[1] / "shims"


def adapters() -> dict[str, Adapter]:
    found: dict[str, Adapter] = {"torchmetrics.utilities.imports": _pass_over_the_shim}
    for package in ("lightning.fabric", "lightning_fabric"):
        found[f"{package}.accelerators.xla"] = _pass_over_the_shim
        found[f"{package}.connector"] = functools.partial(_adapt_fabric, package)
    for package in lightning_classes.PUBLIC_MODULES:
        connector = f"{package}.trainer.connectors.accelerator_connector"
        found[connector] = functools.partial(_adapt_trainer, package)
    return found


def _pass_over_the_shim(module: ModuleType) -> None:
    """They take whatever imports as torch_xla for the real one, unless they need a version."""
    spec = importlib.util.find_spec("torch_xla")
    if spec is not None and Path(spec.origin or "").is_relative_to(_SHIMS):
        vars(module)["_XLA_AVAILABLE"] = module.RequirementCache("torch_xla>=0")


def _adapt_trainer(package: str, module: ModuleType) -> None:
    _register(package, module.AcceleratorRegistry, module.StrategyRegistry)
    _adapt_choices(package, module, module._AcceleratorConnector, "_precision_flag")

    @around(module.Strategy, "connect")
    def warn_and_connect(connect: Original, strategy: Any, model: Any) -> None:
        # A parallel strategy has no root device until its processes start.
        if not isinstance(strategy, module.ParallelStrategy):
            _warn_if_leaving(model, strategy.root_device)
        elif strategy.parallel_devices:
            _warn_if_leaving(model, strategy.parallel_devices[0])
        connect(strategy, model)


def _adapt_fabric(package: str, module: ModuleType) -> None:
    _register(package, module.ACCELERATOR_REGISTRY, module.STRATEGY_REGISTRY)
    _adapt_choices(package, module, module._Connector, "_precision_input")

    @around(module.SingleDeviceStrategy, "module_to_device")
    def warn_and_move(move: Original, strategy: Any, model: Any) -> None:
        _warn_if_leaving(model, strategy.root_device)
        move(strategy, model)


def _warn_if_leaving(model: Any, target: Any) -> None:
    placement.warn_if_leaving(model, target, "Lightning", 'pass accelerator="wholeop"')


def _register(package: str, accelerators: Any, strategies: Any) -> None:
    """A user's own classes of this name come first."""
    for registry, make in (
        (accelerators, lightning_classes.accelerator),
        (strategies, lightning_classes.strategy),
    ):
        if placement.NAME not in registry:
            registry.register(placement.NAME, make(package), description="The wholeop device")


def _adapt_choices(package: str, module: ModuleType, connector: Any, precision_field: str) -> None:
    def is_chosen(self: Any) -> bool:
        return isinstance(self.accelerator, lightning_classes.accelerator(package))

    def runs_on_device(strategy: Any) -> bool:
        is_single = isinstance(strategy, module.SingleDeviceStrategy)
        return is_single and placement.is_ours(strategy.root_device)

    @around(connector, "_choose_auto_accelerator")
    def choose_accelerator(choose: Original, self: Any = None) -> Any:
        asked = getattr(self, "_strategy_flag", None)  # The original is a static method.
        is_wanted = is_automatic or asked == placement.NAME or runs_on_device(asked)
        return placement.NAME if is_wanted else choose()

    @around(connector, "_choose_strategy")
    def choose_strategy(choose: Original, self: Any) -> Any:
        return placement.NAME if is_chosen(self) and self._num_nodes_flag == 1 else choose(self)

    @around(connector, "_check_and_init_precision")
    def choose_precision(choose: Original, self: Any) -> Any:
        if not runs_on_device(self.strategy):
            if is_chosen(self):
                raise ValueError(
                    f"{type(self.strategy).__name__} cannot run on the one wholeop device. Leave "
                    'strategy and num_nodes out, or choose accelerator="cpu".'
                )
            return choose(self)
        precision = getattr(self, precision_field)
        if precision in ("16-mixed", "bf16-mixed") and _given_plugin(self) is None:
            return module.MixedPrecision(precision, placement.NAME)
        plugin = choose(self)
        if isinstance(plugin, module.MixedPrecision) and not placement.is_ours(plugin.device):
            raise ValueError(
                f"MixedPrecision for {plugin.device!r} does nothing on the wholeop device. Give it "
                f'device="wholeop", or pass precision={plugin.precision!r} in its place.'
            )
        return plugin


def _given_plugin(connector: Any) -> Any:
    """Trainer and Fabric keep it under different names."""
    fields = vars(connector)
    return fields.get("_precision_plugin_flag") or fields.get("_precision_instance")
