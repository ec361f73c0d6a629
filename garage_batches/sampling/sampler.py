"""What everything that draws at random shares."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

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
from garage_batches.core.sealed import Sealed
from garage_batches.core.table import Table, runs_of
from garage_batches.core.transfer import hand_over, resolve_device
from garage_batches.core.types import ArrayLike, Device, Index, Parametrized, Seed
from garage_batches.core.unknown import KNOWN, Unknown
from garage_batches.sampling import live

if TYPE_CHECKING:
    from garage_batches.replay.ring import Ring
    from garage_batches.replay.ring_index import RingIndex

BETA = 0.4
"""How far importance weights undo priorities, by default."""

B = TypeVar("B", covariant=True)
Fields = dict[str, Nest]


class Seeded(Sealed, Parametrized):
    """Something with a random stream of its own."""

    _rng: np.random.Generator

    def state_dict(self) -> dict[str, Any]:
        """The state of the random stream, and none of the data. JSON and `torch.save` take it."""
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where the stream stood at `state_dict()`."""
        self._rng.bit_generator.state = state["rng"]


class Places(NamedTuple):
    """Where drawn items are in their source, as `Draw` has them.

    If they were drawn by priority, `rarities` has the least of their chances over each one's.
    """

    runs: Rows
    steps: Rows
    ids: Rows
    rarities: NDArray[np.float64] | None = None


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
    _is_seeded: bool = True
    _num_prioritized: int = 0
    _unknown: Unknown = KNOWN
    """What is unknown about its samples. Over a live source, about the latest."""

    def __init__(self, seed: Seed, device: Device | None) -> None:
        self._rng, self._is_seeded = np.random.default_rng(seed), seed is not None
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
            batch = trusted(self._batch_type, self._env_spec, fields, self._unknown)
        else:
            batch = hand_over(self._batch_type, self._env_spec, fields, device, self._unknown)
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
        return self._weighted_draw(positive("batch_size", batch_size), BETA)

    def _weighted_draw(self, count: int, beta: float) -> Draw[B]:
        fields, places = self._drawn_fields(self._rng, count, places=True)
        assert places is not None
        runs, steps, ids, rarities = places
        weights = np.ones(count, np.float32) if rarities is None else np.float32(rarities**beta)
        device = self._device or device_of_fields(fields)
        return Draw(
            self._batch(fields), runs, steps, ids, to_device(weights, device) if device else weights
        )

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
    _ring: "Ring"
    """That of a live source, in place of `_anchors`."""
    _followed: Table | None = None

    def _margins(self, index: RunIndex) -> tuple[Any, Any]:
        """How many of each run's first steps anchor no item, and how many of its last."""
        raise NotImplementedError

    def _at(self, table: Table, runs: NDArray[Any], rows: Rows) -> Fields:
        """The fields of the items that are anchored at these rows of these runs."""
        raise NotImplementedError

    def _admit(self, unknown: Unknown) -> Unknown:
        """What is unknown about samples from such a source. An UnknownError if they need it."""
        raise NotImplementedError

    def _follow(self, table: Table) -> None:
        """Suit the layout of a live source's columns, which is new."""
        raise NotImplementedError

    def _open(self, source: Any, purpose: str) -> Table:
        """Take a source, and give its table. That of a live one has no runs."""
        if not isinstance(source, live.LiveSource):
            self._source = runs_of(source, purpose)
            table: Table = self._source._table
            self._unknown = self._admit(self._source.unknown)
            return table
        self._source, self._is_live = source, True
        with source._lock:
            self._ring = source._settled()
            self._unknown = self._admit(source.unknown)
            return self._ring.table

    def _find_anchors(self) -> None:
        index = self._source._table.index
        self._anchors = index.trimmed(*self._margins(index))
        self._anchors.locate(np.zeros(0, np.int64))  # builds its tables once, before any fork

    def __len__(self) -> int:
        if not self._is_live:
            return self._anchors.num_steps
        with self._source._lock:
            runs = self._settle().all_runs()
        return runs.trimmed(*self._margins(runs)).num_steps

    def __getitem__(self, key: Index) -> B:
        """Select by integer, slice, indices or mask, in the source's order. Nothing is drawn."""
        with self._source._lock if self._is_live else contextlib.nullcontext():
            return super().__getitem__(key)

    def _fields(self, items: Rows) -> Fields:
        if not self._is_live:
            return self._at(self._source._table, *self._anchors.locate(items))
        with self._source._lock:
            return self._live_fields(live.numbered(self._settle(), self._margins, lambda _: items))

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        if self._is_live:
            with self._source._lock:
                anchors = live.drawn(self._settle(), self._margins, rng, count)
                return self._live_fields(anchors), self._live_places(anchors) if places else None
        items = self._draw(rng, count)
        return self._placed_fields(items) if places else (self._fields(items), None)

    def _settle(self) -> "RingIndex":
        """A live source's index as it stands. The caller holds its lock."""
        index: RingIndex = self._source._settled().index
        return index

    def _live_fields(self, anchors: live.Anchors) -> Fields:
        if (unknown := self._source.unknown) or self._unknown:
            self._unknown = unknown and self._admit(unknown)
        if (table := self._ring.table) is not self._followed:
            self._follow(table)
            self._followed = table
        return self._at(table.over(anchors.runs), anchors.owners, anchors.rows)

    def _live_places(self, anchors: live.Anchors, slots: Rows | None = None) -> Places:
        index, (runs, owners, rows) = self._ring.index, anchors
        ids = index.ids_of(index.slots_of(rows, 1) if slots is None else slots)
        return Places(
            index.positions(runs.run_rows.take(owners)), rows - runs.firsts.take(owners), ids
        )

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
        if self._is_live:
            raise ValueError(
                "weights has a number for each step, but a TrajectoryBuffer's steps keep changing. "
                "Use Prioritized, or sample from buffer.to_trajectories()."
            )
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
