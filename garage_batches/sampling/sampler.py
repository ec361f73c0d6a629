"""What everything that draws at random shares."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.indexing import resolve
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import positive
from garage_batches.core.arrays import Rows, device_of, ranges, to_device, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.conventions import Conventions
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import place
from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents, trusted
from garage_batches.core.sealed import Sealed
from garage_batches.core.table import Table, runs_of
from garage_batches.core.transfer import hand_over, resolve_device
from garage_batches.core.types import ArrayLike, Device, Index, Parametrized, Seed
from garage_batches.core.unknown import KNOWN, Unknown
from garage_batches.sampling.ids import NO_BUFFER
from garage_batches.sampling.live import Buffer, LiveSource
from garage_batches.sampling.sources import Fields as Fields
from garage_batches.sampling.sources import FixedRuns, FixedTransitions, Margins, Source
from garage_batches.sampling.sources import Places as Places
from garage_batches.transforms.readings import Numbered

if TYPE_CHECKING:
    from garage_batches.sampling.mapped import MappedSampler

BETA = 0.4
"""How far importance weights undo priorities, by default."""

NOT_YET = (-1,)
"""The shape of a field that an empty buffer may come to have. Each draw checks it."""

Shapes = dict[str, tuple[int, ...]]
"""The shape of one item's part of each array but the infos, by its place in a batch."""

B = TypeVar("B", covariant=True)
C = TypeVar("C")


class Outline(NamedTuple):
    """What a mixture compares of its members. `conventions` are those of their sources."""

    env_spec: EnvSpec
    shapes: Shapes
    conventions: Conventions


class Seeded(Sealed, Parametrized):
    """Something with a random stream of its own."""

    _rng: np.random.Generator

    def state_dict(self) -> dict[str, Any]:
        """The state of the random stream, and none of the data. JSON and `torch.save` take it."""
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where the stream stood at `state_dict()`."""
        self._rng.bit_generator.state = state["rng"]


@attrs.frozen(eq=False)
class Draw(Generic[B]):
    """A sample, and where each of its items came from.

    Attributes:
        batch: What `sample` would have given.
        runs: [B], each item's run in its source. A `TimeStepBatch` has a run for each step.
        steps: [B], the step of that run at which the item starts, or is anchored.
        ids: [B], opaque names of those steps, for `Prioritized.update` and a buffer's `update`.
            Segments and episodes have one for each step, shaped like the batch's step types.
        weights: [B] float32 importance weights, on the batch's device. They are all ones unless a
            `Prioritized` drew the item.
    """

    batch: B
    runs: NDArray[np.int64]
    steps: NDArray[np.int64]
    ids: NDArray[np.int64]
    weights: Any


class Sampler(Seeded, Numbered, Generic[B]):
    """Numbered items, which `sample` draws at random and indexing gives in any order."""

    _batch_type: type[Any]
    _env_spec: EnvSpec
    """The spec that its samples fit."""
    _is_uniform: bool = True
    """Whether all items are equally likely."""
    _is_live: bool = False
    """Whether its items or their probabilities change with use, so a copy would go stale."""
    _is_seeded: bool = True
    _is_mapped: bool = False
    """Whether a user's function makes any of its fields."""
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

    def _outline(self) -> Outline:
        raise NotImplementedError

    @property
    def _tag(self) -> int:
        """What marks its ids among a mixture's."""
        raise NotImplementedError

    def _batch(self, fields: Fields, device: Any = None) -> B:
        """New fields as a batch: on `device`, else on the sampler's, else where they are."""
        batch: B
        if (device := device or self._device) is None:
            batch = trusted(self._batch_type, self._env_spec, fields, self._unknown)
        else:
            batch = hand_over(self._batch_type, self._env_spec, fields, device, self._unknown)
        return batch

    def _gather(self, items: Rows, device: Any = None, rng: np.random.Generator | None = None) -> B:
        """These items. With `rng` they are as if drawn, so a sampler's `goals` apply."""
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
        if device is not None:
            shares = device.type == "cpu"  # which saves a copy of the new array
            weights = (
                sys.modules["torch"].from_numpy(weights) if shares else to_device(weights, device)
            )
        return Draw(self._batch(fields), runs, steps, ids, weights)

    def __getitem__(self, key: Index) -> B:
        """Select by integer, slice, indices or mask, in the source's order. Nothing is drawn."""
        items = resolve(key, len(self))
        if isinstance(items, slice):
            return self._gather(np.arange(items.start, items.stop))
        return self._gather(to_host(items))

    def map(self, function: Callable[[B], C]) -> "MappedSampler[C]":
        """A sampler whose batches go through `function`, to pad, rename or normalise them.

        `function` returns a batch of the same type and items, as `batch.evolve` does, and always
        of one spec. It is called once now, on the first item, to find that spec. The two samplers
        share their random stream and any priorities.
        """
        from garage_batches.sampling.mapped import MappedSampler  # which imports this module

        return MappedSampler(self, function)


def shapes_of(fields: Fields) -> Shapes:
    """The `Shapes` of transitions, segments or runs."""
    return {
        place(name, path): tuple(x.shape[1:])
        for name in ("rewards", "observations", "actions", "discounts")
        for path, x in leaves(fields.get(name))
        if x is not None
    }


def device_of_fields(fields: Fields) -> Any:
    """The device of gathered fields."""
    return device_of(next(leaves(fields["valids"]))[1] if "valids" in fields else fields["rewards"])


class StepSampler(Sampler[B]):
    """A sampler with an item anchored at each step of its source, but for margins in each run.

    A subclass calls `_open`, and gives `_margins`, `_admit` and `_at`.
    """

    _source: Any
    """What it was given, or a segment's runs."""
    _cumulative: NDArray[np.float64] | None = None
    """The running sum of the items' probabilities, which ends at 1, or None if all are equal."""
    _followed: Table | None = None

    @property
    def _margins(self) -> Margins:
        """The steps of each run that anchor no item."""
        return Margins()

    def _at(self, table: Table, runs: NDArray[Any], rows: Rows) -> Fields:
        """The fields of the items that are anchored at these rows of these runs."""
        raise NotImplementedError

    def _admit(self, unknown: Unknown) -> Unknown:
        """What is unknown about samples from such a source. An UnknownError if they need it."""
        raise NotImplementedError

    def _shapes(self) -> Shapes:
        return shapes_of(self._fields(np.arange(0)))

    def _outline(self) -> Outline:
        return Outline(self._env_spec, self._shapes(), getattr(self._source, "_conventions", {}))

    @property
    def _tag(self) -> int:
        return getattr(self._source, "_tag", NO_BUFFER)

    def _follow(self, table: Table) -> None:
        """Refresh what depends on the columns, after a buffer's layout changes."""

    def _open(self, source: Any, purpose: str) -> Table:
        """Take a source of runs, and give its table. That of a buffer has no runs."""
        return self._adopt(source if isinstance(source, LiveSource) else runs_of(source, purpose))

    def _adopt(self, source: Any) -> Table:
        self._source, self._is_live = source, isinstance(source, Buffer)
        with (items := self._items_with(Margins())).lock:
            items.refresh()
            self._unknown = self._admit(items.unknown)
            return items.table

    def _items_with(self, margins: Margins) -> Source:
        source = self._source
        if isinstance(source, Buffer):
            return source._as_source(margins)
        if isinstance(source, TimeStepBatch):
            return FixedTransitions(source.env_spec, contents(source), source.unknown)
        return FixedRuns(source._table, source.unknown, margins)

    @functools.cached_property
    def _items(self) -> Source:
        """The seam to its source. It is not pickled, and is made again when first used."""
        return self._items_with(self._margins)

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("_items", "_followed")}

    def __len__(self) -> int:
        with (items := self._items).lock:
            items.refresh()
            return items.count()

    def __getitem__(self, key: Index) -> B:
        """Select by integer, slice, indices or mask, in the source's order. Nothing is drawn."""
        with self._items.lock:
            return super().__getitem__(key)

    def _fields(self, items: Rows, rng: np.random.Generator | None = None) -> Fields:
        with (source := self._items).lock:
            source.refresh()
            return self._fields_in(source.locate(items), rng)

    def _gather(self, items: Rows, device: Any = None, rng: np.random.Generator | None = None) -> B:
        return self._batch(self._fields(items, rng), device)

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        with (source := self._items).lock:
            source.refresh()
            if self._cumulative is None:
                slots = source.draw(rng, count)
            else:
                slots = self._cumulative.searchsorted(rng.random(count), side="right")
            return self._fields_in(slots, rng), source.places(slots) if places else None

    def _fields_in(self, slots: Rows, rng: np.random.Generator | None) -> Fields:
        """The fields of the items in these slots. `rng` drew them, and is None for indexing."""
        if (source := self._items).is_live:
            if source.unknown or self._unknown:
                self._unknown = self._admit(source.unknown)
            if source.table is not self._followed:
                self._follow(source.table)
                self._followed = source.table
        return self._read(source, slots, rng)

    def _read(self, source: Source, slots: Rows, rng: np.random.Generator | None) -> Fields:
        """`_at`, for a sampler that needs no more than the table."""
        return self._at(*source.anchors(slots))

    def _weigh(self, weights: ArrayLike | None, source: Any) -> None:
        """Draw each item in proportion to its anchor's weight. `source` is as it was given."""
        if weights is None:
            return
        if self._is_live:
            raise ValueError(
                "weights has a number for each step, but a buffer's steps keep changing. "
                "Use Prioritized, or sample from a copy such as buffer.to_trajectories()."
            )
        per_step = to_host(real_array("weights", weights))
        if isinstance(source, SegmentBatch) and per_step.shape == source.shape:
            per_step = per_step[source._flags.valids]
        if per_step.shape != (count := source.num_steps,):
            raise ValueError(
                f"weights has shape {per_step.shape}, but the source has {count} steps."
            )
        check_weights(per_step)
        if isinstance(self._items, FixedRuns) and len(self) < count:
            index, anchors = self._items.table.index, self._items.inner
            starts = index.offsets[:-1] + anchors.firsts - index.firsts
            per_step = per_step[ranges(starts, starts + anchors.lengths)]
        elif len(self) < count:  # each step has a slot
            per_step = per_step * self._items.are_items(np.arange(count))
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
