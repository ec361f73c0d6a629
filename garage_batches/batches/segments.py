"""N environments by T steps, as on-policy code collects them."""

import functools
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase, derived
from garage_batches.batches.constructor import construct
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core import arrays
from garage_batches.core.arrays import Array, merge_leading, nonzero, take
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError
from garage_batches.core.layout import join_leaves
from garage_batches.core.nest import EMPTY, Nest, map_leaves
from garage_batches.core.schema import FLAG, STEP_TYPE, along, schema, trusted
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import FIRST, MID, TERMINAL
from garage_batches.core.types import ActT, ArrayT, Infos, ObsT
from garage_batches.core.validate import Sizes
from garage_batches.core.values import check_leaf


@attrs.frozen(init=False, eq=False, repr=False, slots=False, kw_only=True)
class SegmentBatch(BatchBase[ObsT, ActT, ArrayT]):
    """T consecutive calls of N environments. `len`, indexing and `split()` count environments.

    The constructor checks every value and takes ownership of the arrays, which become read-only.

    Attributes:
        env_spec: The spaces that the data fits.
        observations: [N, T + 1, ...]. After an end comes the next episode's first observation,
            or, under next-step autoreset, the final one in an invalid slot.
        actions: [N, T, ...].
        rewards: [N, T] real numbers.
        step_types: [N, T] `StepType` values.
        final_observations: [E, ...], what each ended step led to, in row-major order.
        valids: [N, T] bools, false where a call only reset the environment. Such a slot is MID,
            and follows an end or opens its row. All true by default.
        from_reset: [N] bools, whether each row begins at a reset. All true by default.
        env_infos: A dict, which may nest, of [N, T, ...] arrays.
        agent_infos: Likewise.
    """

    observations: ObsT = attrs.field(metadata=along("slot", "observation"))
    final_observations: ObsT = attrs.field(metadata=along("end", "observation"))
    valids: ArrayT = attrs.field(metadata=along("step", FLAG))
    from_reset: ArrayT = attrs.field(metadata=along("run", FLAG))

    _unit = "environment"
    _anchor = "step_types"
    _ragged = "end"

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
    ) -> None:
        construct(self, locals())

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
        for name, shape in (("valids", step_types.shape), ("from_reset", len(step_types))):
            if fields[name] is None:
                fields[name] = np.ones(shape, bool)
        invalid = ~fields["valids"]
        after_end = _shift(step_types >= TERMINAL, True)
        _refuse(invalid & ~after_end, "valids", "false", "only a call after an end can be a reset")
        _refuse(invalid & (step_types != MID), "step_types", "not MID", "that slot is invalid")
        misplaced = (step_types == FIRST) & ~(after_end | _shift(invalid, True))
        _refuse(misplaced, "step_types", "FIRST", "the step before it did not end an episode")

    @functools.cached_property
    def _offsets(self) -> NDArray[np.int64]:
        dones: Array = self.dones
        return arrays.offsets_of(dones.sum(1))

    @property
    def shape(self) -> tuple[int, int]:
        """(N, T)."""
        envs, steps = self.__dict__["rewards"].shape
        return envs, steps

    @property
    def num_steps(self) -> int:
        """The number of valid steps."""
        return int(self.__dict__["valids"].sum())

    @derived
    def dones(self) -> ArrayT:
        """[N, T] bools, true where an episode terminated or timed out."""
        return self.terminals | self.timeouts  # type: ignore[operator, no-any-return]

    @derived
    def masks(self) -> ArrayT:
        """[N, T] float32, `1 - dones`. For clearing recurrent state, not for bootstrapping."""
        return 1 - arrays.astype(self.dones, np.float32)  # type: ignore[no-any-return]

    @derived
    def episode_starts(self) -> ArrayT:
        """[N, T] bools, true at each valid step that is taken from a reset."""
        valids: Array = self.valids
        return valids & _shift(~valids | self.dones, self.from_reset)  # type: ignore[no-any-return]

    @derived
    def timeout_observations(self) -> ObsT:
        """The final observation of each TIMEOUT step, in row-major order."""
        timeouts: Array = self.timeouts
        rows = nonzero(timeouts[self.dones])
        observations: ObsT = arrays.take_rows(self.final_observations, rows)
        return observations

    @derived
    def last_observations(self) -> ObsT:
        """[N, ...], each row's final observation if its last step ended, else its column T."""
        envs, steps = self.shape
        return self._following(np.arange(1, envs + 1) * steps - 1)

    def _following(self, steps: Array) -> ObsT:
        """What the steps at these row-major positions led to."""
        dones: Array = self.dones
        steps = arrays.to_device(steps, arrays.device_of(dones))
        ended = nonzero(take(dones.reshape(-1), steps))
        finals = arrays.library(dones).searchsorted(nonzero(dones), take(steps, ended))
        slots = steps + steps // self.shape[1] + 1

        def gather(leaf: Leaf, x: Array, final: Array) -> Array:
            following = take(merge_leading(x), slots)
            if len(final) and final.dtype != x.dtype:
                following = join_leaves(leaf, following, final[:0])
            arrays.put(following, ended, take(final, finals))
            return following

        specs = self.env_spec._observation_leaves
        observations: ObsT = map_leaves(gather, specs, self.observations, self.final_observations)
        return observations

    def _valid_steps(self) -> tuple[Array, dict[str, Nest]]:
        """The row-major positions of the valid steps, and the fields that every flat batch has."""
        steps = nonzero(self.valids)
        envs, length = self.shape
        rows = {"step": slice(None) if len(steps) == envs * length else steps}
        rows["slot"] = steps + steps // length
        return steps, {
            field.name: map_leaves(
                functools.partial(_take_steps, rows[field.axis]), self.__dict__[field.name]
            )
            for field in schema(SegmentBatch)
            if field.axis in rows and field.name != "valids"
        }

    def to_time_steps(self) -> TimeStepBatch[ObsT, ActT, ArrayT]:
        """The valid steps as transitions, in row-major order, as `x[segment.valids]` has them."""
        steps, fields = self._valid_steps()
        fields |= {"next_observations": self._following(steps)}
        fields |= {"episode_infos": EMPTY, "discounts": None}
        return trusted(TimeStepBatch, self.env_spec, fields)

    def to_trajectories(self) -> TrajectoryBatch[ObsT, ActT, ArrayT]:
        """The valid steps as runs, in row-major order. A row's unfinished run is cut."""
        steps, fields = self._valid_steps()
        length = self.shape[1]
        lasts = nonzero(_take_steps(steps, self.dones) | (steps % length == length - 1))
        starts = _shift(lasts[None] + 1, 0)[0]
        fields |= {
            "lengths": lasts + 1 - starts,
            "last_observations": self._following(take(steps, lasts)),
            "from_reset": _take_steps(take(steps, starts), self.episode_starts),
            "episode_infos_by_episode": EMPTY,
        }
        return trusted(TrajectoryBatch, self.env_spec, fields)


def _take_steps(rows: Array, x: Array) -> Array:
    return take(merge_leading(x), rows)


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
