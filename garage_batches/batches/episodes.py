"""Whole episodes."""

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.construction import construct
from garage_batches.batches.runs import RunBatch
from garage_batches.batches.typevars import ActT, ArrayT, Infos, ObsT
from garage_batches.core.arrays import Array, device_of, to_device
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.schema import contents, schema, trusted

if TYPE_CHECKING:
    from garage_batches.batches.trajectories import TrajectoryBatch


@attrs.frozen(init=False, eq=False, repr=False, slots=False, kw_only=True)
class EpisodeBatch(RunBatch[ObsT, ActT, ArrayT]):
    """Runs that each begin at a reset and end TERMINAL or TIMEOUT. `RunBatch` lists the fields."""

    _unit = "episode"

    def __init__(
        self,
        *,
        env_spec: EnvSpec,
        observations: ObsT,
        last_observations: ObsT,
        actions: ActT,
        rewards: NDArray[Any],
        lengths: NDArray[Any],
        step_types: NDArray[Any] | None = None,
        terminals: NDArray[np.bool_] | None = None,
        env_infos: Infos | None = None,
        agent_infos: Infos | None = None,
        episode_infos: Infos | None = None,
    ) -> None:
        construct(self, locals())

    @classmethod
    def _check_endings(cls, ended: NDArray[np.bool_], lasts: NDArray[np.int64], name: str) -> None:
        if np.count_nonzero(ended) != len(ended):
            run = int(ended.argmin())
            raise BatchError(
                f"{name} does not end episode {run} at its last step, row {lasts[run]}, but every "
                "episode must end TERMINAL or TIMEOUT. TrajectoryBatch holds runs that were cut.",
                name,
                row=int(lasts[run]),
            )

    def _read_rows(self, name: str, rows: Array) -> Nest:
        if name == "from_reset":
            return to_device(np.ones(rows.shape, bool), device_of(self.rewards))
        return super()._read_rows(name, rows)

    def to_trajectories(self) -> "TrajectoryBatch[ObsT, ActT, ArrayT]":
        """The same runs as a `TrajectoryBatch`, sharing the arrays."""
        from garage_batches.batches.trajectories import TrajectoryBatch  # which imports this module

        from_reset = self._read_rows("from_reset", self.lengths)
        return trusted(TrajectoryBatch, self.env_spec, contents(self) | {"from_reset": from_reset})


def no_episodes(env_spec: EnvSpec) -> EpisodeBatch:
    """An empty batch, in the spaces' own dtypes."""
    fields: dict[str, Any] = {
        field.name: map_leaves(lambda leaf: np.empty((0, *leaf.shape), leaf.dtype), specs)
        if (specs := field.specs(env_spec)) is not None
        else {}
        for field in schema(EpisodeBatch)
    }
    return trusted(EpisodeBatch, env_spec, fields)
