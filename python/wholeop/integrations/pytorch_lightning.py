"""The accelerator and the strategy for ``pytorch_lightning``, which importing this loads."""

from wholeop.integrations import lightning_classes

__all__ = ["WholeopAccelerator", "WholeopStrategy"]

WholeopAccelerator = lightning_classes.accelerator("pytorch_lightning")
WholeopStrategy = lightning_classes.strategy("pytorch_lightning")
