"""The inputs of a step that is being exported."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from wholeop import _native
from wholeop._distributed import sharding as shardings
from wholeop.engine.shardings import Sharding


@dataclass
class Slot:
    name: str
    role: str
    initial: Tensor
    """On the device, or on the meta device if its values are not known."""
    get: Callable[[], Any]
    put: Callable[[Tensor], None]
    aliases: list[str] = field(default_factory=list)
    sharding: Sharding | None = None
    """How the export is to split it, if ``initial`` is not split so."""
    filling: float | None = None
    """The number that each element starts as, if it is on the meta device and starts so."""

    @classmethod
    def of(
        cls,
        name: str,
        role: str,
        tensor: Tensor,
        get: Callable[[], Any],
        put: Callable[[Tensor], None],
    ) -> "Slot":
        initial = tensor.detach().to("meta" if tensor.is_meta else "wholeop", copy=True)
        return cls(name, role, initial, get, put, sharding=shardings.planned.get(tensor))

    def fresh(self) -> Tensor:
        """A tensor on the device for one call. Without values, it takes no memory."""
        if self.initial.is_meta:
            return torch.empty_like(self.initial, device="wholeop")
        return self.initial.clone()

    def split_as(self, shape: torch.Size, sharding: Sharding | None) -> None:
        """For fresh state, which the step would leave split as its parameter is."""
        if self.initial.shape == shape:
            self.sharding = self.sharding or sharding


def sharding_of(tensor: Tensor) -> Sharding | None:
    """Not once a step is being recorded, since it may run what is pending."""
    is_ours = tensor.device.type == "wholeop"
    return shardings.planned.get(tensor) or (
        _native.sharding_of(tensor._cdata) if is_ours else None
    )
