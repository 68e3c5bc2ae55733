"""Who is timed."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

Run = Callable[[], object]

# wholeop knows how much memory a step will need. A tuned peer gets more than any workload does.
TUNED_HEAP = 6 * 2**30


@dataclass(frozen=True)
class Contender:
    device: str = "cpu"
    options: dict[str, bool] = field(default_factory=dict)
    compiled: bool = False
    tuned: bool = False
    """A peer with the allocator setting that wholeop uses."""

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """The plain peers never load wholeop."""
        if self.device == "cpu" and not self.tuned:
            yield
            return
        import wholeop.engine.allocator

        if self.tuned:
            wholeop.engine.allocator.keep_freed_memory()
            wholeop.engine.allocator.expect(TUNED_HEAP)
        with wholeop.options(**self.options):
            yield

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False) if self.compiled else function

    @property
    def fused(self) -> bool | None:
        """For an optimizer: the peers get their fastest path, and wholeop the default one."""
        return True if self.device == "cpu" else None


CONTENDERS = {
    "wholeop": Contender("wholeop", {"strict": True}),
    "eager": Contender(),
    "Inductor": Contender(compiled=True),
    "tuned eager": Contender(tuned=True),
    "tuned Inductor": Contender(compiled=True, tuned=True),
    "kernels off": Contender("wholeop", {"strict": True, "kernels": False}),
}
