"""What batches of steps, runs and segments share. All of it walks the schema."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches import indexing
from garage_batches.batches.concatenate import RefusesInstance, concatenate
from garage_batches.batches.constructor import check_names, construct, copy_arguments
from garage_batches.batches.edits import evolve, with_infos
from garage_batches.batches.fields import StepFields, batch_type, derived
from garage_batches.batches.summary import one_line, summarize
from garage_batches.core.arrays import Rows, to_device
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest
from garage_batches.core.schema import Axis, assemble, contents, schema, stored
from garage_batches.core.step_type import TERMINAL, TIMEOUT
from garage_batches.core.types import (
    ActT,
    ArrayT,
    Device,
    FloatDtype,
    Index,
    Infos,
    NestLike,
    ObsT,
    Tensor,
)
from garage_batches.core.unknown import ENDINGS, Unknown, require_known
from garage_batches.core.validate import Sizes

if TYPE_CHECKING:
    from garage_batches.batches.time_steps import TimeStepBatch


@batch_type
class BatchBase(StepFields[ObsT, ActT, ArrayT]):
    """A `Batch` or a `SegmentBatch`, for annotations."""

    _unit: ClassVar[str]
    """What `len` counts."""
    _anchor: ClassVar[str]
    """The field that `_sizes` reads, which has one row for each thing that `len` counts."""
    _ragged: ClassVar[Axis | None] = None
    """The axis on which each of those things has its own number of rows, given by `_offsets`."""

    def __init__(self, **arguments: Any) -> None:
        if not hasattr(self, "_unit"):
            raise TypeError(f"{type(self).__name__} is for annotations and cannot be constructed.")
        check_names(type(self), arguments)
        construct(self, arguments)

    @classmethod
    def _sizes(cls, fields: dict[str, Nest]) -> Sizes:
        """The leading shape on each axis, as the anchor implies it."""
        raise NotImplementedError

    @classmethod
    def _complete(cls, fields: dict[str, Nest]) -> None:
        """Make step types from `terminals` if there are none, and check the order of the steps."""
        raise NotImplementedError

    @functools.cached_property
    def _offsets(self) -> Rows:
        raise NotImplementedError

    def _unknown_at(self, rows: Any) -> Unknown:
        """What is unknown about a selection. Transitions have no runs to tell it apart by."""
        return self._unknown

    @classmethod
    def from_arrays(cls, **fields: EnvSpec | NestLike | None) -> Self:
        """Construct from arrays, lists or tensors, always copying. The caller's stay writable."""
        return cls(**copy_arguments(cls, fields))

    @classmethod
    def concatenate(cls, *batches: Self, fill_missing: bool = False) -> Self:
        """Join batches of this type and one spec, in order.

        An info key that only some have is refused. With `fill_missing` it is zero-filled instead,
        and gets a bool companion `_key` that is true where it was present.
        """
        return concatenate(cls, batches, fill_missing)

    if not TYPE_CHECKING:
        concatenate = RefusesInstance(concatenate.__func__)

    @property
    def num_steps(self) -> int:
        """The number of steps."""
        return len(stored(self)["step_types"])

    @derived
    def terminals(self) -> ArrayT:
        """True at each step where an episode terminated."""
        require_known(self._unknown, "terminals", ENDINGS)
        return self.step_types == TERMINAL  # type: ignore[return-value]

    @derived
    def timeouts(self) -> ArrayT:
        """True at each step where an episode timed out."""
        require_known(self._unknown, "timeouts", ENDINGS)
        return self.step_types == TIMEOUT  # type: ignore[return-value]

    def to_time_steps(self) -> "TimeStepBatch[ObsT, ActT, ArrayT]":
        """The steps as independent transitions, in order."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.__dict__[self._anchor])

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.object_]:
        """One object to numpy, which would otherwise index it down to its limit of axes."""
        boxed = np.empty((), object)
        boxed[()] = self
        return boxed

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Index) -> Self:
        """Select by integer, slice, indices or mask. The result is always a batch."""
        rows = indexing.resolve(key, len(self))
        ragged = indexing.expand(rows, self._offsets) if self._ragged else rows
        unknown = self._unknown and self._unknown_at(rows)
        if (device := self._device) and not isinstance(rows, slice):
            rows, ragged = to_device(rows, device), to_device(ragged, device)
        values, axis = stored(self), self._ragged
        fields = [
            (f.name, indexing.select(values[f.name], ragged if f.axis == axis else rows))
            for f in schema(type(self))
        ]
        return assemble(type(self), self.env_spec, fields, unknown)

    def split(self) -> list[Self]:
        """Like `[batch[i] for i in range(len(batch))]`, as views."""
        cls, env_spec, fields = type(self), self.env_spec, contents(self)
        single = indexing.spans_between(range(len(self) + 1))
        ragged = indexing.spans_between(self._offsets.tolist()) if self._ragged else single
        columns = [
            indexing.cut(fields[field.name], ragged if field.axis == self._ragged else single)
            for field in schema(cls)
        ]
        unknowns = map(self._unknown_at, single) if self._unknown else [self._unknown] * len(self)
        rows = zip(zip(*columns, strict=True), unknowns, strict=True)
        return [assemble(cls, env_spec, zip(fields, row), x) for row, x in rows]  # noqa: B905

    def evolve(self, **changes: EnvSpec | NestLike | None) -> Self:
        """A new batch with some of the constructor's arguments replaced, checked like any other.

        New `terminals` keep the time-outs. New `observations` need the next, last or final
        observations too. New `rewards`, `step_types` or `terminals` settle unknown ones.
        """
        evolved: Self = evolve(self, changes)
        return evolved

    def with_agent_infos(self, **arrays: NestLike) -> Self:
        """A new batch with these per-step arrays added to `agent_infos`, or replacing entries.

        numpy arrays are taken over as the constructor takes them. Tensors are copied, without
        their gradients, to the batch's device.
        """
        return with_infos(self, "agent_infos", arrays)

    def summary(self) -> str:
        """Sizes, endings, reward statistics and the shape of every array, as text."""
        return summarize(self)

    def __repr__(self) -> str:
        return one_line(self)

    def _arguments(self) -> dict[str, Any]:
        """What `construct` would take to make this batch again."""
        values = stored(self)
        fields = {
            field.argument: values[field.name]
            for field in schema(type(self))
            if not field.is_internal or values[field.name] is not None
        }
        return {"env_spec": self.env_spec, **fields}

    if TYPE_CHECKING:

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "BatchBase[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...


class Batch(BatchBase[ObsT, ActT, ArrayT]):
    """A `TimeStepBatch`, `TrajectoryBatch` or `EpisodeBatch`, for annotations and `isinstance`."""

    _takes_terminals = True

    if TYPE_CHECKING:

        @property
        def next_observations(self) -> ObsT:
            """The observation that followed each step."""
            ...

        @property
        def episode_infos(self) -> Infos:
            """The infos of each step's episode."""
            ...

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "Batch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...
