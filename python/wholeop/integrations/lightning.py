"""The accelerator and the strategy for ``lightning.pytorch``, which importing this loads."""

from wholeop.integrations import lightning_classes

__all__ = ["WholeopAccelerator", "WholeopStrategy"]

WholeopAccelerator = lightning_classes.accelerator("lightning.pytorch")
WholeopStrategy = lightning_classes.strategy("lightning.pytorch")
