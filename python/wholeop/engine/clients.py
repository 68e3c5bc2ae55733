"""One PJRT client: its devices, and the copying of arrays to and from them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jaxlib import xla_client

from wholeop.engine import meshes
from wholeop.engine.compiler import Compiler
from wholeop.engine.shardings import Sharding
from wholeop.engine.targets.generic import Target

DTYPES: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"complex<f{bits}>": np.dtype(f"complex{2 * bits}") for bits in (32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}

_ZEROS = """func.func @main() -> tensor<COUNTxi32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %all = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<i32>) -> tensor<COUNTxi32>
  return %all : tensor<COUNTxi32>
}"""

Array = np.ndarray[Any, Any]
Index = tuple[slice, ...]


class Client:
    """It gives way to the next when its target does."""

    def __init__(self, number: int, target: Target) -> None:
        self.number = number
        self.target = target
        self.view = target.view
        self.device = target.client.local_devices()[0]
        self.compiler = Compiler(target)
        self._layouts: dict[Sharding | None, Any] = {None: _alone(self.device)}
        self._by_process: dict[int, list[Any]] = {}
        for device in sorted(
            target.devices(), key=lambda device: (device.process_index, device.id)
        ):
            self._by_process.setdefault(device.process_index, []).append(device)

    def devices(self, count: int) -> list[Any]:
        """As many from each process."""
        each, rest = divmod(count, len(self._by_process))
        if rest or any(len(own) < each for own in self._by_process.values()):
            counts = sorted({len(own) for own in self._by_process.values()})
            raise ValueError(
                f"a mesh of {count} devices does not fit {len(self._by_process)} processes with "
                f"{' or '.join(map(str, counts))} each. It takes the same number from every "
                "process. On the CPU, WHOLEOP_HOST_DEVICES sets how many a process has."
            )
        return [device for own in self._by_process.values() for device in own[:each]]

    def layout(self, sharding: Sharding | None) -> Any:
        if sharding is not None and sharding not in self._layouts:
            self._layouts[sharding] = meshes.named(sharding, self.devices(math.prod(sharding[1])))
        return self._layouts[sharding]

    def put(self, array: Array, sharding: Sharding | None = None) -> Any:
        if sharding is None:
            return self._put(array, self.device, self._layouts[None])
        return self.put_parts(array.shape, sharding, lambda index: np.asarray(array[index]))

    def put_parts(
        self, shape: tuple[int, ...], sharding: Sharding, part_at: Callable[[Index], Array]
    ) -> Any:
        layout = self.layout(sharding)
        places = layout.addressable_devices_indices_map(shape).items()
        parts = [
            self._put(np.asarray(part_at(index), order="C"), device, _alone(device))
            for device, index in places
        ]
        kind = jax.core.ShapedArray(shape, parts[0].dtype)
        return xla_client.ArrayImpl(kind, layout, parts, committed=True)

    def parts(self, buffer: Any) -> Iterator[tuple[Index, Array]]:
        """A view for each of this process's devices."""
        places = buffer.sharding.addressable_devices_indices_map(buffer.shape)
        for part in buffer._arrays:
            yield places[next(iter(part.devices()))], self.view(part)

    def allocates(self, size: int) -> bool:
        """Whether the first device can give a block of this many bytes now."""
        filling = self.compiler.alone(_ZEROS.replace("COUNT", str(size // 4 + 1)))
        try:
            filling.execute([])[0].block_until_ready()
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return False
        return True

    def _put(self, array: Array, device: Any, layout: Any) -> Any:
        self.target.before_upload(array.nbytes)
        # Left to its defaults, this would alias the caller's memory and narrow 64-bit types.
        return xla_client.batched_device_put(
            jax.core.ShapedArray(array.shape, array.dtype),
            layout,
            [array],
            [device],
            force_copy=True,
            host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
            enable_x64=True,
        )


def _alone(device: Any) -> Any:
    return jax.sharding.make_single_device_sharding(device)
