"""N environments by T steps, as on-policy code collects them."""

import functools
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.fields import batch_type, derived
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core import arrays
from garage_batches.core.arrays import (
    Array,
    Rows,
    is_tensor,
    merge_leading,
    nonzero,
    take,
    take_rows,
    to_host,
)
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.layout import join_arrays
from garage_batches.core.nest import Nest, map_leaves, map_with_paths
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.schema import (
    BITS,
    FLAG,
    STEP_TYPE,
    contents,
    declare,
    schema,
    stored,
    trusted,
)
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import FIRST, MID, TERMINAL, TIMEOUT
from garage_batches.core.types import ActT, ArrayT, Device, FloatDtype, Index, Infos, ObsT, Tensor
from garage_batches.core.unknown import FINALS, FLAGS_FIELD, KNOWN, Unknown, require_known
from garage_batches.core.validate import Sizes
from garage_batches.core.values import check_leaf


class SegmentFlags(NamedTuple):
    """A segment's `step_types`, `valids` and `from_reset`, as numpy arrays."""

    step_types: NDArray[Any]
    valids: NDArray[np.bool_]
    from_reset: NDArray[np.bool_]

    @property
    def dones(self) -> NDArray[np.bool_]:
        """[N, T], true where an episode ended."""
        return self.step_types >= TERMINAL


@batch_type
class SegmentBatch(BatchBase[ObsT, ActT, ArrayT]):
    """T consecutive steps of N environments. `len`, indexing and `split()` count environments.

    The constructor checks every value and takes ownership of the arrays, which become read-only.

    Attributes:
        env_spec: The spaces that the data fits.
        observations: [N, T + 1, ...]. After an end comes the next episode's first observation,
            or, under next-step autoreset, the final one in an invalid slot.
        actions: [N, T, ...].
        rewards: [N, T, *reward_shape] real numbers.
        step_types: [N, T] `StepType` values.
        final_observations: [E, ...], the final observation of each ended step, in row-major order.
        valids: [N, T] bools, false where `step` only reset the environment. Such a slot is MID,
            and follows an end or opens its row. All true by default.
        from_reset: [N] bools, whether each row begins at a reset. All true by default.
        env_infos: A dict, which may nest, of [N, T, ...] arrays.
        agent_infos: Likewise.
    """

    observations: ObsT = declare("slot", "observation")
    final_observations: ObsT = declare("end", "observation")
    valids: ArrayT = declare("step", FLAG, default=True)
    from_reset: ArrayT = declare("run", FLAG, default=True)
    _unknown_flags: ArrayT | None = declare("end", BITS, default=None)

    _unit = "environment"
    _anchor = "step_types"
    _ragged = "end"
    _gates: ClassVar[Mapping[str, str]] = {**BatchBase._gates, "final_observations": FINALS}

    if TYPE_CHECKING:  # at run time, the constructor takes whatever the schema declares

        def __init__(
            self,
            *,
            env_spec: EnvSpec,
            observations: ObsT,
            actions: ActT,
            rewards: NDArray[Any],
            step_types: NDArray[Any],
            final_observations: ObsT,
            valids: NDArray[np.bool_] | None = None,
            from_reset: NDArray[np.bool_] | None = None,
            env_infos: Infos | None = None,
            agent_infos: Infos | None = None,
        ) -> None: ...

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "SegmentBatch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...

    @classmethod
    def _sizes(cls, fields: dict[str, Nest]) -> Sizes:
        step_types = fields["step_types"]
        if step_types.ndim != 2 or not step_types.shape[1]:
            message = f"step_types has shape {step_types.shape}, but must be [N, T] with T > 0."
            raise BatchError(message, "step_types")
        check_leaf(STEP_TYPE, step_types, "step_types", leading=2)
        envs, steps = step_types.shape
        ends = int(np.count_nonzero(step_types >= TERMINAL))
        return {"step": (envs, steps), "slot": (envs, steps + 1), "run": (envs,), "end": (ends,)}

    @classmethod
    def _complete(cls, fields: dict[str, Nest]) -> None:
        step_types = fields["step_types"]
        invalid = ~fields["valids"]
        after_end = _shift(step_types >= TERMINAL, True)
        _refuse(invalid & ~after_end, "valids", "false", "only a call after an end can be a reset")
        _refuse(invalid & (step_types != MID), "step_types", "not MID", "that slot is invalid")
        misplaced = (step_types == FIRST) & ~(after_end | _shift(invalid, True))
        _refuse(misplaced, "step_types", "FIRST", "the step before it did not end an episode")

    @functools.cached_property
    def _flags(self) -> SegmentFlags:
        """Positions are worked out from these on the host, so a device is waited for only once."""
        flags: list[Array] = [self.step_types, self.valids, self.from_reset]
        if not is_tensor(flags[0]):
            return SegmentFlags(*flags)
        columns = [arrays.astype(x, np.int8) for x in (*flags[:2], flags[2][:, None])]
        host, length = to_host(arrays.library(flags[0]).concatenate(columns, 1)), self.shape[1]
        return SegmentFlags(host[:, :length], host[:, length:-1] != 0, host[:, -1] != 0)

    @functools.cached_property
    def _offsets(self) -> Rows:
        return arrays.offsets_of(self._flags.dones.sum(1))

    @functools.cached_property
    def _missing_finals(self) -> NDArray[np.bool_]:
        """[N, T], true at each end whose final observation is only a placeholder."""
        missing = np.zeros(self.shape, bool)
        if self._unknown_flags is not None:
            missing[self._flags.dones] = to_host(self._unknown_flags) != 0
        return missing

    def _find_unknown(self) -> Unknown:
        return KNOWN if self._unknown_flags is None else self._unknown_at(slice(None))

    def _unknown_at(self, rows: Any) -> Unknown:
        lost = self._missing_finals & (self._flags.step_types == TIMEOUT)
        return frozenset([FINALS]) if take(lost, rows).any() else KNOWN

    @property
    def shape(self) -> tuple[int, int]:
        """(N, T)."""
        step_types: Array = self.step_types
        envs, steps = step_types.shape
        return envs, steps

    @property
    def num_steps(self) -> int:
        """The number of valid steps."""
        return int(np.count_nonzero(self._flags.valids))

    def __getitem__(self, key: Index | tuple[Index, slice]) -> Self:
        """Select environments as in any batch. `segment[:, a:b]` also selects steps, as views."""
        if not (isinstance(key, tuple) and len(key) == 2):
            return super().__getitem__(cast(Index, key))
        if not isinstance(key[1], slice):
            raise TypeError(
                f"A segment's calls are selected with a slice, as in segment[:, 3:4], not with "
                f"{key[1]!r:.80}."
            )
        start, stop, step = key[1].indices(self.shape[1])
        if step != 1 or start >= stop:
            raise IndexError(
                f"A segment needs one or more consecutive calls, but {key[1]} of its "
                f"{self.shape[1]} does not give that."
            )
        return super().__getitem__(key[0])._calls(start, stop)

    def _calls(self, start: int, stop: int) -> Self:
        flags, fields = self._flags, contents(self)
        calls = nonzero(flags.dones) % self.shape[1]
        chosen = {"step": slice(start, stop), "slot": slice(start, stop + 1)}
        for field in schema(SegmentBatch):
            if field.axis in chosen and fields[field.name] is not None:
                columns = operator.itemgetter((slice(None), chosen[field.axis]))
                fields[field.name] = map_leaves(columns, fields[field.name])
        ended = nonzero((calls >= start) & (calls < stop))
        for name in ("final_observations", FLAGS_FIELD):
            fields[name] = take_rows(fields[name], ended)
        if start:
            starts = _starts(flags.valids, flags.dones, flags.from_reset)[:, start].copy()
            fields["from_reset"] = arrays.to_device(starts, self._device)
        return trusted(type(self), self.env_spec, fields)

    @derived
    def dones(self) -> ArrayT:
        """[N, T] bools, true where an episode terminated or timed out."""
        return self.terminals | self.timeouts  # type: ignore[operator, no-any-return]

    @derived
    def masks(self) -> ArrayT:
        """[N, T] float32, 0 at each end and each invalid slot, and else 1.

        Multiply a recurrent state by it after each slot. It is not for bootstrapping.
        """
        dones: Array = self.dones
        return arrays.astype(self.valids & ~dones, np.float32)  # type: ignore[no-any-return]

    @derived
    def episode_starts(self) -> ArrayT:
        """[N, T] bools, true at each valid step that is taken from a reset."""
        return _starts(self.valids, self.dones, self.from_reset)  # type: ignore[no-any-return]

    @derived
    def timeout_observations(self) -> ObsT:
        """The final observation of each TIMEOUT step, in row-major order."""
        require_known(self._unknown, "timeout_observations", FINALS)
        flags = self._flags
        rows = nonzero(flags.step_types[flags.dones] == TIMEOUT)
        observations: ObsT = take_rows(self.final_observations, rows)
        return observations

    @derived
    def last_observations(self) -> ObsT:
        """[N, ...], each row's final observation if its last step ended, else its column T."""
        require_known(self._unknown, "last_observations", FINALS)
        envs, steps = self.shape
        return self._following(np.arange(1, envs + 1) * steps - 1)

    def _following(self, steps: Rows) -> ObsT:
        """The next observations of the steps at these row-major positions."""
        dones = self._flags.dones
        ended = nonzero(dones.take(steps))
        finals = nonzero(dones).searchsorted(steps.take(ended))
        slots = steps + steps // self.shape[1] + 1

        def gather(path: KeyPath, leaf: Leaf, x: Array, final: Array) -> Array:
            following = take(merge_leading(x), slots)
            if len(final) and final.dtype != x.dtype:
                where = place("next_observations", path)
                following = join_arrays([following, final], leaf, where)[: len(slots)]
            arrays.put(following, ended, take(final, finals))
            return following

        finals_seen = stored(self)["final_observations"]
        nests = self.env_spec._observation_leaves, self.observations, finals_seen
        observations: ObsT = map_with_paths(gather, *nests)
        return observations

    def _valid_steps(self) -> tuple[Rows, dict[str, Nest]]:
        """The row-major positions of the valid steps, and the fields that every flat batch has."""
        steps, fields = nonzero(self._flags.valids), contents(self)
        envs, length = self.shape
        rows: dict[str, Any] = {"step": slice(None) if len(steps) == envs * length else steps}
        rows["slot"] = steps + steps // length
        return steps, {
            field.name: take_rows(map_leaves(merge_leading, fields[field.name]), rows[field.axis])
            for field in schema(SegmentBatch)
            if field.axis in rows and field.name != "valids" and fields[field.name] is not None
        }

    def to_time_steps(self) -> TimeStepBatch[ObsT, ActT, ArrayT]:
        """The valid steps as transitions, in row-major order, as `x[segment.valids]` has them.

        A step that timed out with no final observation is left out.
        """
        if self._unknown_flags is not None:
            return self.to_trajectories().to_time_steps()
        steps, fields = self._valid_steps()
        fields["next_observations"] = self._following(steps)
        return trusted(TimeStepBatch, self.env_spec, fields, KNOWN)

    def to_trajectories(self) -> TrajectoryBatch[ObsT, ActT, ArrayT]:
        """The valid steps as runs, in row-major order. A row's unfinished run is cut."""
        steps, fields = self._valid_steps()
        flags, length, device = self._flags, self.shape[1], self._device
        dones = flags.dones
        lasts = nonzero(dones.take(steps) | (steps % length == length - 1))
        lengths = np.diff(lasts, prepend=-1)
        firsts = steps.take(lasts + 1 - lengths)
        from_reset = _starts(flags.valids, dones, flags.from_reset).take(firsts)
        fields["lengths"] = arrays.to_device(lengths, device)
        fields["from_reset"] = arrays.to_device(from_reset, device)
        fields["last_observations"] = self._following(steps[lasts])
        if self._unknown_flags is not None:
            missing = arrays.to_device(self._missing_finals.take(steps[lasts]), device)
            fields["episode_infos_by_episode"] = {MISSING_FINAL: missing}
        return trusted(TrajectoryBatch, self.env_spec, fields, self._unknown)


def _starts(valids: Array, dones: Array, from_reset: Array) -> Array:
    return valids & _shift(~valids | dones, from_reset)


def _shift(x: Array, first: Any) -> Array:
    """Move each row one step later, with `first` in column 0."""
    shifted = arrays.zeros(x.shape, x)
    shifted[:, 1:] = x[:, :-1]
    shifted[:, :1] = first[:, None] if hasattr(first, "shape") else first
    return shifted


def _refuse(faults: NDArray[np.bool_], name: str, found: str, reason: str) -> None:
    if faults.any():
        row, step = divmod(int(faults.argmax()), faults.shape[1])
        raise BatchError(
            f"{name} is {found} at row {row}, step {step}, but {reason}.", name, row=row
        )
