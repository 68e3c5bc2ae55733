"""Who is timed."""

import contextlib
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

Run = Callable[[], object]

# wholeop knows how much memory a step will need. A tuned peer gets more than any workload does.
TUNED_HEAP = 6 * 2**30
ALLOCATOR = Path(__file__).parents[1] / "python/wholeop/engine/targets/allocator.py"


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
        """The peers never load wholeop."""
        if self.tuned:
            # Importing the package would add its hooks and patches to the peer's steps.
            allocator = runpy.run_path(str(ALLOCATOR))
            allocator["keep_freed_memory"]()
            allocator["expect"](TUNED_HEAP)
        if "wholeop" not in (self.device, self.backend):
            yield
            return
        import wholeop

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
