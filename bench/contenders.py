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
    backend: str | None = None
    """For torch.compile."""
    tuned: bool = False
    """A peer with the allocator setting that wholeop uses."""
    environment: dict[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """The plain peers never load wholeop."""
        if "wholeop" not in (self.device, self.backend) and not self.tuned:
            yield
            return
        import wholeop
        from wholeop.engine.targets import allocator

        if self.tuned:
            allocator.keep_freed_memory()
            allocator.expect(TUNED_HEAP)
        with wholeop.options(**self.options):
            yield

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.backend is None:
            return function
        return torch.compile(function, backend=self.backend, dynamic=False)

    @property
    def fused(self) -> bool | None:
        """For an optimizer: its fastest path on the CPU, and the default one on the device."""
        return True if self.device == "cpu" else None


CONTENDERS = {
    "wholeop": Contender("wholeop", {"strict": True}),
    "eager": Contender(),
    "Inductor": Contender(backend="inductor"),
    "tuned eager": Contender(tuned=True),
    "tuned Inductor": Contender(backend="inductor", tuned=True),
    # The interpreter would run ATen's ops, and not the decompositions.
    "kernels off": Contender(
        "wholeop", {"strict": True, "kernels": False}, environment={"WHOLEOP_INTERPRET": "0"}
    ),
    "compile backend": Contender(options={"strict": True}, backend="wholeop"),
}
