"""An optimizer's step while it is exported, when its learning rate is a tensor."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from wholeop._export.sites import Sites

# Each multiplies its first operand after ``self`` by this keyword.
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def watch(optimizer: Optimizer, sites: Sites) -> None:
    """The caller puts the optimizer's attributes back afterwards."""
    own = optimizer.step

    def step(*arguments: Any, **keywords: Any) -> Any:
        if sites.refuses_optimizers:
            raise ValueError("wholeop.export: with update=, optimizer.step() belongs in the update")
        sites.in_optimizer = True
        try:
            with _TensorFactors():
                return own(*arguments, **keywords)
        finally:
            sites.in_optimizer = False

    optimizer.step = step  # type: ignore[method-assign]


class _TensorFactors(TorchFunctionMode):
    """PyTorch would read a tensor given as such a factor, as in ``p.add_(g, alpha=-lr)``."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = dict(kwargs or {})
        key = _FACTORS.get(getattr(func, "__name__", "").removesuffix("_"))
        if isinstance(keywords.get(key), Tensor) and len(args) > 1:
            args = (args[0], args[1] * keywords.pop(key), *args[2:])
        return func(*args, **keywords)
