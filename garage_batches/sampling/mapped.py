"""A sampler whose batches go through functions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from garage_batches.batches.windows import WindowBatch
from garage_batches.core.arguments import fraction, positive, type_of
from garage_batches.core.arrays import Rows
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import map_leaves, same_leaves
from garage_batches.core.schema import contents
from garage_batches.core.types import ArrayLike, Index
from garage_batches.sampling.sampler import BETA, B, Draw, Outline, Sampler, shapes_of
from garage_batches.sampling.sources import Fields, Places
from garage_batches.sampling.windows import window_shapes
from garage_batches.transforms.normalizer import Normalizer


class MappedSampler(Sampler[B]):
    """What `sampler.map` gives. It has that sampler's items, random stream and priorities."""

    _is_mapped = True

    def __init__(self, sampler: Sampler[Any], function: Callable[[Any], B]) -> None:
        if not callable(function):
            raise TypeError(f"map() needs a function of a batch, but got a {type_of(function)}.")
        self._sampler: Sampler[Any] = sampler
        self._functions: tuple[Callable[[Any], Any], ...] = (function,)
        if isinstance(sampler, MappedSampler):
            self._sampler, self._functions = sampler._sampler, (*sampler._functions, function)
        super().__init__(sampler._rng, None)  # the function sees each batch on its device
        self._batch_type, self._is_seeded = sampler._batch_type, sampler._is_seeded
        self._is_uniform, self._is_live = sampler._is_uniform, sampler._is_live
        self._num_prioritized = sampler._num_prioritized
        self._empty: Any = None  # a result with no items, once there has been a result
        self._kept: set[str] = set()  # the fields whose entries are still in their order
        if len(sampler):
            self[:1]

    def _apply(self, batch: Any) -> Any:
        """The functions' result. They get an empty batch only if the source has had no item."""
        if not len(batch) and self._empty is not None:
            return self._empty
        kept = {"observations", "actions"}
        for function in self._functions:
            before, batch = contents(batch), _call(function, batch)
            if self._empty is None and not isinstance(getattr(function, "__self__", 0), Normalizer):
                kept = {name for name in kept if same_leaves(before[name], getattr(batch, name))}
        if self._empty is None:
            self._env_spec, self._kept = batch.env_spec, kept
            self._empty = batch[np.arange(0)] if len(batch) else None
        elif batch.env_spec != self._env_spec:
            raise BatchError(
                "The function of map() must give every batch the same spec, but the first and this "
                f"one differ: {spec_difference(self._env_spec, batch.env_spec)}.",
                "env_spec",
            )
        self._unknown = batch.unknown if self._is_live else self._unknown | batch.unknown
        return batch

    def _mapped(self, fields: Fields) -> Fields:
        """The result for fields that the other sampler has just gathered."""
        return contents(self._apply(self._sampler._batch(fields)))

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, key: Index) -> B:
        """Select as from the other sampler, and map the batch. Nothing is drawn."""
        return self._batch(contents(self._apply(self._sampler[key])))

    def _fields(self, items: Rows) -> Fields:
        return self._mapped(self._sampler._fields(items))

    def _gather(self, items: Rows, device: Any = None, rng: np.random.Generator | None = None) -> B:
        return self._batch(contents(self._apply(self._sampler._gather(items, None, rng))), device)

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        fields, found = self._sampler._drawn_fields(rng, count, places=places)
        return self._mapped(fields), found

    @property
    def _tag(self) -> int:
        return self._sampler._tag

    def _outline(self) -> Outline:
        result: Any = self[:1] if self._empty is None else self._empty
        if isinstance(result, WindowBatch):
            shapes = window_shapes(self._env_spec, map_leaves(lambda x: x.shape[1], result.valids))
        else:
            shapes = shapes_of(contents(result))
        # The names of a field's entries say nothing of what a function has made of it.
        conventions = {
            path: names
            for path, names in self._sampler._outline().conventions.items()
            if ("actions" if "action" in str(path[1:2]) else "observations") in self._kept
        }
        return Outline(self._env_spec, shapes, conventions)

    def draw(self, batch_size: int, *, beta: float = BETA) -> Draw[B]:
        """As `sample`, with where each item came from. `beta` is for a `Prioritized`."""
        return self._weighted_draw(positive("batch_size", batch_size), fraction("beta", beta))

    def update(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """`Prioritized.update`, if that is what was mapped."""
        if not hasattr(self._sampler, "update"):
            raise TypeError(
                f"update() is for a mapped Prioritized, but this maps a {type_of(self._sampler)}."
            )
        self._sampler.update(ids, priorities)

    def state_dict(self) -> dict[str, Any]:
        """That of the sampler that was mapped."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load it into the sampler that was mapped."""
        self._sampler.load_state_dict(state)


def _call(function: Callable[[Any], Any], batch: Any) -> Any:
    try:
        result = function(batch)
    except Exception as error:
        if not len(batch):
            error.add_note(
                "The function of map() got a batch with no items, to find its shapes while the "
                "buffer has none. Let it take one, or add steps first."
            )
        raise
    if type(result) is not type(batch):
        raise TypeError(
            f"The function of map() must return a {type(batch).__name__}, but gave a "
            f"{type_of(result)}. batch.evolve(...) replaces fields. For results of other types, "
            "give BatchDataset a transform."
        )
    if len(result) != len(batch):
        raise BatchError(
            f"The function of map() must keep each item in its place, but made {len(result)} of "
            f"{len(batch)}."
        )
    return result
