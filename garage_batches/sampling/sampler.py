"""What everything that draws at random shares."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.indexing import resolve
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import positive
from garage_batches.core.arrays import Rows, device_of, ranges, to_device, to_host, uniform
from garage_batches.core.casts import real_array
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import place
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.run_index import RunIndex
from garage_batches.core.schema import trusted
from garage_batches.core.table import Table
from garage_batches.core.transfer import hand_over, resolve_device
from garage_batches.core.types import ArrayLike, Device, Index, Parametrized, Seed

B = TypeVar("B", covariant=True)
Fields = dict[str, Nest]


class Seeded(Parametrized):
    """Something with a random stream of its own."""

    _rng: np.random.Generator

    def state_dict(self) -> dict[str, Any]:
        """The state of the random stream, and none of the data. JSON and `torch.save` take it."""
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where the stream stood at `state_dict()`."""
        self._rng.bit_generator.state = state["rng"]


class Places(NamedTuple):
    """Where drawn items are in their source, as `Draw` has them. No `weights` stands for ones."""

    runs: Rows
    steps: Rows
    ids: Rows
    weights: NDArray[np.float32] | None = None


@attrs.frozen(eq=False)
class Draw(Generic[B]):
    """A sample, and where each of its items came from.

    Attributes:
        batch: What `sample` would have given.
        runs: [B], each item's run in its source. A `TimeStepBatch` has a run for each step.
        steps: [B], the step of that run at which the item starts, or is anchored.
        ids: [B], opaque names of those steps, for `Prioritized.update`.
        weights: [B] float32 importance weights, on the batch's device. They are all ones unless a
            `Prioritized` drew the item.
    """

    batch: B
    runs: NDArray[np.int64]
    steps: NDArray[np.int64]
    ids: NDArray[np.int64]
    weights: Any


class Sampler(Seeded, Generic[B]):
    """Numbered items, which `sample` draws at random and indexing gives in any order."""

    _batch_type: type[Any]
    _env_spec: EnvSpec
    """The spec that its samples fit."""
    _is_uniform: bool = True
    """Whether all items are equally likely."""
    _is_live: bool = False
    """Whether its items or their chances change as it is used, so that a copy would go stale."""

    def __init__(self, seed: Seed, device: Device | None) -> None:
        self._rng = np.random.default_rng(seed)
        self._device = None if device is None else resolve_device(device)

    def __len__(self) -> int:
        raise NotImplementedError

    def _fields(self, items: Rows) -> Fields:
        """The fields of these items, newly gathered on the source's device."""
        raise NotImplementedError

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        """The fields of items drawn from `rng`, and if `places` is true, where they are."""
        raise NotImplementedError

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one item's part of each array but the infos, by its place in a batch."""
        raise NotImplementedError

    def _batch(self, fields: Fields, device: Any = None) -> B:
        """New fields as a batch: on `device`, else on the sampler's, else where they are."""
        batch: B
        if (device := device or self._device) is None:
            batch = trusted(self._batch_type, self._env_spec, fields)
        else:
            batch = hand_over(self._batch_type, self._env_spec, fields, device)
        return batch

    def _gather(self, items: Rows, device: Any = None) -> B:
        return self._batch(self._fields(items), device)

    def _sample(self, rng: np.random.Generator, count: int, device: Any = None) -> B:
        return self._batch(self._drawn_fields(rng, count, places=False)[0], device)

    def sample(self, batch_size: int) -> B:
        """Draw exactly `batch_size` items, independently and so with replacement."""
        return self._sample(self._rng, positive("batch_size", batch_size))

    def draw(self, batch_size: int) -> Draw[B]:
        """As `sample`, with where each item came from."""
        count = positive("batch_size", batch_size)
        return self._as_draw(*self._drawn_fields(self._rng, count, places=True))

    def _as_draw(self, fields: Fields, places: Places | None) -> Draw[B]:
        assert places is not None
        runs, steps, ids, weights = places
        weights = np.ones(len(ids), np.float32) if weights is None else weights
        device = self._device or device_of_fields(fields)
        return Draw(self._batch(fields), runs, steps, ids, to_device(weights, device))

    def __getitem__(self, key: Index) -> B:
        """Select by integer, slice, indices or mask, in the source's order. Nothing is drawn."""
        items = resolve(key, len(self))
        if isinstance(items, slice):
            return self._gather(np.arange(items.start, items.stop))
        return self._gather(to_host(items))


def device_of_fields(fields: Fields) -> Any:
    """The device of gathered transitions or windows."""
    return device_of(next(leaves(fields["valids"]))[1] if "valids" in fields else fields["rewards"])


class StepSampler(Sampler[B]):
    """A sampler with an item anchored at each step of its source, but for margins in each run."""

    _source: Any
    _anchors: RunIndex
    """The steps that anchor an item, as runs inside the source's."""
    _cumulative: NDArray[np.float64] | None = None
    """The running sum of the items' chances, which ends at exactly 1, or None if all are equal."""

    def _margins(self, index: RunIndex) -> tuple[Any, Any]:
        """How many of each run's first steps anchor no item, and how many of its last."""
        raise NotImplementedError

    def _at(self, table: Table, runs: NDArray[Any], rows: Rows) -> Fields:
        """The fields of the items that are anchored at these rows of these runs."""
        raise NotImplementedError

    def _find_anchors(self) -> None:
        index = self._source._table.index
        self._anchors = index.trimmed(*self._margins(index))
        self._anchors.locate(np.zeros(0, np.int64))  # builds its tables once, before any fork

    def __len__(self) -> int:
        return self._anchors.num_steps

    def _fields(self, items: Rows) -> Fields:
        return self._at(self._source._table, *self._anchors.locate(items))

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        items = self._draw(rng, count)
        return self._placed_fields(items) if places else (self._fields(items), None)

    def _draw(self, rng: np.random.Generator, count: int) -> Rows:
        if self._cumulative is None:
            return uniform(rng, len(self), count)
        items: Rows = self._cumulative.searchsorted(rng.random(count), side="right")
        return items

    def _placed_fields(self, items: Rows) -> tuple[Fields, Places]:
        table, (runs, rows) = self._source._table, self._anchors.locate(items)
        steps = rows - table.index.firsts.take(runs)
        return self._at(table, runs, rows), Places(runs.astype(np.int64), steps, items)

    def _weigh(self, weights: ArrayLike | None, source: Any) -> None:
        """Draw each item in proportion to its anchor's weight. `source` is as it was given."""
        if weights is None:
            return
        per_step = to_host(real_array("weights", weights))
        if isinstance(source, SegmentBatch) and per_step.shape == source.shape:
            per_step = per_step[source._flags.valids]
        if per_step.shape != (count := source.num_steps,):
            raise ValueError(
                f"weights has shape {per_step.shape}, but the source has {count} steps."
            )
        check_weights(per_step)
        if len(self) < count:
            index, anchors = self._source._table.index, self._anchors
            starts = index.offsets[:-1] + anchors.firsts - index.firsts
            per_step = per_step[ranges(starts, starts + anchors.lengths)]
        if not per_step.any():
            raise ValueError("weights are all zero where an item starts, so none can be drawn.")
        sums = np.cumsum(per_step.astype(np.float64) / per_step.max())
        self._cumulative, self._is_uniform = sums / sums[-1], False


def check_weights(weights: NDArray[Any]) -> None:
    """Refuse weights that are negative, not finite, or all zero."""
    if not (fit := np.isfinite(weights) & (weights >= 0)).all():
        row = int(fit.argmin())
        raise ValueError(
            f"weights has {weights[row]} at row {row}, but must be finite and not negative."
        )
    if not weights.any():
        raise ValueError("weights are all zero, so nothing can be drawn.")


def shapes_of(name: str, specs: Nest, leading: tuple[int, ...] = ()) -> dict[str, tuple[int, ...]]:
    """The shape of each leaf of a field after `leading`, by its place. Infos have none."""
    return {place(name, path): (*leading, *x.shape) for path, x in leaves(specs) if x is not None}
