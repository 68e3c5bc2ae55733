"""Makes torch.distributed.checkpoint write and read a split tensor shard by shard.

It would otherwise take the tensor for one that every rank has whole.
"""

import contextlib
from collections.abc import Iterator, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from wholeop._distributed import sharding
from wholeop.integrations import placement
from wholeop.integrations.patching import Original, around


def adapt_saver(module: ModuleType) -> None:
    @around(module, "_save_state_dict")
    def save_shards(save: Original, state_dict: Any, *arguments: Any, **keywords: Any) -> Any:
        with _in_shards(state_dict):
            return save(state_dict, *arguments, **keywords)


def adapt_loader(module: ModuleType) -> None:
    @around(module, "_load_state_dict")
    def load_shards(load: Original, state_dict: Any, *arguments: Any, **keywords: Any) -> None:
        with _in_shards(state_dict) as stand_ins:
            load(state_dict, *arguments, **keywords)
        for each in stand_ins:
            sharding.write_shards(each.original, each.parts)


class _Shards(Tensor):
    """Has a tensor's shape and dtype, and the methods by which a planner asks for its parts."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    original: Tensor
    parts: dict[tuple[int, ...], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Shards":
        blank = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        made = blank.as_subclass(cls)
        made.original, made.parts = tensor, dict(sharding.shards(tensor))
        return made

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import metadata

        return [
            metadata.ChunkStorageMetadata(torch.Size(at), part.shape)
            for at, part in self.parts.items()
        ]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                index=metadata.MetadataIndex(name, chunk.offsets),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.parts[tuple(index.offset)]


@contextlib.contextmanager
def _in_shards(state: Any) -> Iterator[list[_Shards]]:
    """Changes the containers themselves, since loading puts what is no tensor into them."""
    places = [(owner, key, _Shards.of(owner[key])) for owner, key in _split_tensors(state)]
    try:
        for owner, key, stand_in in places:
            owner[key] = stand_in
        yield [stand_in for _, _, stand_in in places]
    finally:
        for owner, key, stand_in in places:
            owner[key] = stand_in.original


def _split_tensors(owner: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(owner, MutableMapping | list):
        return
    for key, value in enumerate(owner) if isinstance(owner, list) else owner.items():
        if not isinstance(value, Tensor):
            yield from _split_tensors(value)
        elif placement.is_ours(value.device) and any(sharding.spec_of(value)):
            yield owner, key
