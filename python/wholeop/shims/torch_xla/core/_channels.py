"""``send`` and ``recv`` of ``xla_model``.

A channel names neither end, so a message waits in the job's store until some replica takes it.
"""

import functools
import operator
import time
from typing import Any

import torch
from torch import Tensor

from wholeop.engine.peers import Peers

from .. import _redirection, _world, runtime

# PyTorch's store refuses a value of more than 8 MiB.
_PIECE = 4 << 20


def send(value: Tensor, channel_id: int) -> Tensor:
    """It does not wait for the receiver."""
    _redirection.require_device(value.device)
    store = _channel(channel_id)
    dense = value.detach().cpu().resolve_conj().resolve_neg()
    data = dense.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    number = store.add("sent", 1)
    for start in range(0, value.nbytes, _PIECE):
        store.set(f"{number}/{start}", data[start : start + _PIECE].tobytes())
    store.set(f"{number}/type", _type_of(value))
    return value


def recv(output: Tensor, channel_id: int) -> Tensor:
    """Writes the channel's oldest message into ``output``, and returns that."""
    _redirection.require_device(output.device)
    store = _channel(channel_id)
    if _peers() is None and store.add("sent", 0) == store.add("taken", 0):
        raise RuntimeError(
            f"recv: nothing was sent on channel {channel_id}, and there is no other replica"
        )
    number = store.add("taken", 1)
    _wait_for(store, f"{number}/type", channel_id)
    sent = _take(store, f"{number}/type").decode()
    data = bytearray()
    while store.check([f"{number}/{len(data)}"]):
        data += _take(store, f"{number}/{len(data)}")
    if sent != _type_of(output):
        raise ValueError(
            f"recv: channel {channel_id} has a {sent}, but the output is a {_type_of(output)}"
        )
    if data:
        output.data.copy_(torch.frombuffer(data, dtype=output.dtype).view(output.shape))
    return output


def _peers() -> Peers | None:
    """Under SPMD all processes together are one replica."""
    joined = None if runtime.is_spmd() else _world.join()
    return joined.peers if joined else None


@functools.cache
def _own_store() -> Any:
    return _world.dist.HashStore()


def _channel(channel_id: int) -> Any:
    peers = _peers()
    prefix = f"torch_xla/channel/{operator.index(channel_id)}"
    return _world.dist.PrefixStore(prefix, peers.store if peers else _own_store())


def _wait_for(store: Any, key: str, channel_id: int) -> None:
    joined = _world.join()
    if joined is None or store.check([key]):
        return
    joined.flush()  # The sender may be in one of this replica's pending collectives.
    peers, start = joined.peers, time.monotonic()
    while True:
        with peers.using_store():
            if store.check([key]):
                return
        peers.require_no_fault()
        waited = time.monotonic() - start
        if waited > peers.seconds:
            peers.fail(f"nothing was sent on channel {channel_id} within {peers.seconds:g} s")
        time.sleep(min(0.001 + waited / 10, 0.25))


def _take(store: Any, key: str) -> bytes:
    value = bytes(store.get(key))
    store.delete_key(key)
    return value


def _type_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
