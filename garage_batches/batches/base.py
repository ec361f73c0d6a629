"""What every batch type shares. All of it walks the schema."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches import indexing
from garage_batches.batches.concatenate import WarnsOnInstance, concatenate
from garage_batches.batches.constructor import construct, copy_arguments
from garage_batches.batches.summary import one_line, summarize
from garage_batches.core import transfer
from garage_batches.core.arrays import Array, device_of, is_tensor, to_device
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import first_difference
from garage_batches.core.nest import Nest, map_leaves, same_leaves
from garage_batches.core.ownership import freeze, own
from garage_batches.core.schema import (
    REWARD,
    STEP_TYPE,
    Axis,
    Field,
    along,
    contents,
    rebuild,
    schema,
    trusted,
)
from garage_batches.core.step_type import TERMINAL, TIMEOUT
from garage_batches.core.types import ActT, ArrayT, Infos, ObsT
from garage_batches.core.validate import Entry, Sizes, check_arrays, find_arrays

T = TypeVar("T")


class derived(Generic[T]):
    """A frozen property. It is cached, unless the batch holds tensors, which can change."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, batch: Any, owner: object = None) -> T:
        if batch is None:
            return self  # type: ignore[return-value]
        value: T = map_leaves(freeze, self.compute(batch))
        if not is_tensor(batch.rewards):
            batch.__dict__[self.compute.__name__] = value
        return value


def infos_property(name: str) -> Any:
    """The attribute for an infos field.

    A batch stores a read-only copy of the dict that it was given. It hands the caller's own dict
    back for as long as that holds the same arrays, and its copy from then on.
    """

    def read(batch: Any) -> Any:
        stored = batch.__dict__[name]
        given = batch.__dict__.get("_given", {}).get(name)
        return given if given is not None and same_leaves(given, stored) else stored

    return property(read)


if TYPE_CHECKING:
    from garage_batches.batches.time_steps import TimeStepBatch

_AGENT_INFOS = Field("agent_infos", "agent_infos", "step", "infos")


@attrs.frozen(init=False, eq=False, repr=False, slots=False, kw_only=True)
class BatchBase(Generic[ObsT, ActT, ArrayT]):
    """The private base of the batch types."""

    env_spec: EnvSpec
    observations: ObsT = attrs.field(metadata=along("step", "observation"))
    actions: ActT = attrs.field(metadata=along("step", "action"))
    rewards: ArrayT = attrs.field(metadata=along("step", REWARD))
    step_types: ArrayT = attrs.field(metadata=along("step", STEP_TYPE))
    env_infos: Infos = attrs.field(metadata=along("step", "infos"))
    agent_infos: Infos = attrs.field(metadata=along("step", "infos"))

    _unit: ClassVar[str]
    """What `len` counts."""
    _anchor: ClassVar[str]
    """The field that `_sizes` reads, which has one row for each thing that `len` counts."""
    _ragged: ClassVar[Axis | None] = None
    """The axis on which each of those things has its own number of rows, given by `_offsets`."""

    if not TYPE_CHECKING:  # lets `EpisodeBatch[Obs, Act]` leave out the third parameter
        __class_getitem__ = classmethod(types.GenericAlias)

    def __init__(self) -> None:
        raise TypeError(f"{type(self).__name__} is for annotations and cannot be constructed.")

    @classmethod
    def _sizes(cls, fields: dict[str, Nest]) -> Sizes:
        """The leading shape on each axis, as the anchor implies it."""
        raise NotImplementedError

    @classmethod
    def _complete(cls, fields: dict[str, Nest]) -> None:
        """Fill in the defaults, and check the order of the steps."""
        raise NotImplementedError

    @functools.cached_property
    def _offsets(self) -> NDArray[np.int64]:
        raise NotImplementedError

    @classmethod
    def from_arrays(cls, **fields: Any) -> Self:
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
        concatenate = WarnsOnInstance(concatenate.__func__)

    @property
    def num_steps(self) -> int:
        """The number of steps."""
        return len(self.__dict__["rewards"])

    @derived
    def terminals(self) -> ArrayT:
        """True at each step where an episode terminated."""
        return self.step_types == TERMINAL  # type: ignore[return-value]

    @derived
    def timeouts(self) -> ArrayT:
        """True at each step where an episode timed out."""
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

    def __getitem__(self, key: Any) -> Self:
        """Select by integer, slice, indices or mask. The result is always a batch."""
        rows = indexing.resolve(key, len(self))
        ragged = indexing.expand(rows, self._offsets) if self._ragged else rows
        if (device := device_of(self.rewards)) and not isinstance(rows, slice):
            rows, ragged = to_device(rows, device), to_device(ragged, device)
        fields = {}
        for field in schema(type(self)):
            chosen = ragged if field.axis == self._ragged else rows
            fields[field.name] = indexing.select(self.__dict__[field.name], chosen)
        batch = object.__new__(type(self))
        batch.__dict__.update(fields, env_spec=self.env_spec)
        return batch

    def split(self) -> list[Self]:
        """One batch for each thing that `len` counts. They are views: no data is copied."""
        cls = type(self)
        single = indexing.spans_between(range(len(self) + 1))
        ragged = indexing.spans_between(self._offsets.tolist()) if self._ragged else single
        names = [field.name for field in schema(cls)]
        columns = [
            indexing.cut(
                self.__dict__[field.name], ragged if field.axis == self._ragged else single
            )
            for field in schema(cls)
        ]
        parts = [object.__new__(cls) for _ in single]
        for part, row in zip(parts, zip(*columns, strict=True), strict=True):
            part.__dict__.update(zip(names, row), env_spec=self.env_spec)  # noqa: B905 (speed)
        return parts

    def evolve(self, **changes: Any) -> Self:
        """A new batch with some of the constructor's arguments replaced, checked like any other."""
        cls = type(self)
        if unknown := changes.keys() - inspect.signature(cls).parameters.keys():
            raise TypeError(f"{cls.__name__} has no argument {min(unknown)!r}.")
        kept = self._arguments()
        if "terminals" in changes:
            del kept["step_types"]
        arguments = kept | changes
        device = device_of(self.rewards)
        batch = object.__new__(cls)
        known = [] if "env_spec" in changes else list(kept.keys() - changes.keys())
        construct(batch, copy_arguments(cls, arguments) if device else arguments, known=known)
        return batch.to(device) if device else batch

    def with_agent_infos(self, **arrays: Any) -> Self:
        """A new batch with these per-step arrays added to `agent_infos`, or replacing entries.

        numpy arrays are taken over as the constructor takes them. Tensors are copied, without
        their gradients, to where the batch is.
        """
        stored = contents(self)
        device = device_of(self.rewards)
        entries: list[Entry] = []
        find_arrays(_AGENT_INFOS, None, arrays, entries, tensors=True)
        check_arrays(entries, {"step": tuple(stored["rewards"].shape)}, None)

        def attach(x: Array) -> Array:
            if device is None:
                return own(copy_to_numpy(None, x, "agent_infos") if is_tensor(x) else x)
            return x.detach().to(device, copy=True) if is_tensor(x) else to_device(x, device)

        stale = {f"_{key}" for key in arrays}
        kept = {key: x for key, x in stored["agent_infos"].items() if key not in stale}
        stored["agent_infos"] = kept | map_leaves(attach, arrays)
        return trusted(type(self), self.env_spec, stored)

    def to(self, device: Any, *, dtype: Any = None, non_blocking: bool = False) -> Self:
        """The batch with tensor leaves on `device`. See `garage_batches.torch.to_torch`."""
        return transfer.to_tensors(self, device, dtype, non_blocking)

    def pin_memory(self) -> Self:
        """The batch with its tensors in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        return rebuild(self, lambda _, x: x.pin_memory() if is_tensor(x) else x)

    def summary(self) -> str:
        """Sizes, endings, reward statistics and the shape of every array, as text."""
        return summarize(self)

    def __repr__(self) -> str:
        return one_line(self)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return first_difference(self, other) is None

    __hash__ = None  # type: ignore[assignment]

    def _arguments(self) -> dict[str, Any]:
        """What the constructor would take to make this batch again."""
        fields = {field.argument: self.__dict__[field.name] for field in schema(type(self))}
        return {"env_spec": self.env_spec, **fields}

    def __getstate__(self) -> dict[str, Any]:
        return {"env_spec": self.env_spec, **contents(self)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        def refreeze(x: Any) -> Any:
            return own(x) if isinstance(x, np.ndarray) else x

        self.__dict__.update({name: map_leaves(refreeze, nest) for name, nest in state.items()})


BatchBase.env_infos = infos_property("env_infos")
BatchBase.agent_infos = infos_property("agent_infos")


class Batch(BatchBase[ObsT, ActT, ArrayT]):
    """A `TimeStepBatch`, `TrajectoryBatch` or `EpisodeBatch`, for annotations and `isinstance`."""

    if TYPE_CHECKING:

        @property
        def next_observations(self) -> ObsT:
            """The observation that followed each step."""

        @property
        def episode_infos(self) -> Infos:
            """The infos of each step's episode."""
