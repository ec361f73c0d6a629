"""Importing this makes batches and their dicts pytrees for torch."""

from collections.abc import Iterable
from typing import Any

from torch.utils import _pytree as pytree

from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.core.nest import FrozenDict, Nest
from garage_batches.core.trees import join_batch, split_batch


def _split_dict(nests: FrozenDict) -> tuple[list[Nest], Any]:
    return list(nests.values()), list(nests)


def _split_dict_with_keys(nests: FrozenDict) -> tuple[list[Any], Any]:
    return [(pytree.MappingKey(key), nest) for key, nest in nests.items()], list(nests)


def _join_dict(nests: Iterable[Nest], keys: list[Any]) -> FrozenDict:
    return FrozenDict(dict(zip(keys, nests, strict=True)))


def _split_batch_with_keys(batch: Any) -> tuple[list[Any], Any]:
    nests, context = split_batch(batch)
    return list(zip(map(pytree.GetAttrKey, context[1]), nests, strict=True)), context


def _register_batch(cls: type) -> None:
    pytree.register_pytree_node(
        cls,
        split_batch,
        lambda nests, context: join_batch(cls, context, nests),
        flatten_with_keys_fn=_split_batch_with_keys,
    )


pytree.register_pytree_node(
    FrozenDict, _split_dict, _join_dict, flatten_with_keys_fn=_split_dict_with_keys
)
for _cls in (TimeStepBatch, TrajectoryBatch, EpisodeBatch, SegmentBatch, WindowBatch):
    _register_batch(_cls)
