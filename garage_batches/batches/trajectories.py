"""Runs that may begin or stop in mid-episode."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.construction import construct
from garage_batches.batches.episodes import EpisodeBatch
from garage_batches.batches.runs import RunBatch
from garage_batches.batches.typevars import ActT, ArrayT, Infos, ObsT
from garage_batches.core.arrays import take
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest
from garage_batches.core.schema import FLAG, along, contents, trusted


@attrs.frozen(init=False, eq=False, repr=False, slots=False, kw_only=True)
class TrajectoryBatch(RunBatch[ObsT, ActT, ArrayT]):
    """Runs of consecutive steps, each terminated, timed out or cut (its last step ends nothing).

    `RunBatch` lists the other fields.

    Attributes:
        from_reset: [R] bools, false for a run that begins in mid-episode. All true by default.
    """

    from_reset: ArrayT = attrs.field(metadata=along("run", FLAG))

    _unit = "run"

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
        from_reset: NDArray[np.bool_] | None = None,
    ) -> None:
        construct(self, locals())

    @classmethod
    def _complete(cls, fields: dict[str, Nest]) -> None:
        if fields["from_reset"] is None:
            fields["from_reset"] = np.ones(len(fields["lengths"]), bool)
        super()._complete(fields)

    def to_episodes(self) -> EpisodeBatch[ObsT, ActT, ArrayT]:
        """The runs that both begin at a reset and end. The others are left out."""
        ends = self.terminals | self.timeouts  # type: ignore[operator]
        whole = take(ends, self._offsets[1:] - 1) & self.from_reset
        fields = contents(self if whole.all() else self[whole])
        del fields["from_reset"]
        return trusted(EpisodeBatch, self.env_spec, fields)

    @classmethod
    def from_trajectory_list(cls, env_spec: EnvSpec, paths: Iterable[Mapping[str, Any]]) -> Self:
        """garage's older name for `from_list`."""
        return cls.from_list(env_spec, paths)

    def to_trajectory_list(self) -> list[dict[str, Any]]:
        """As `to_list`, and each path also has `dones`: true at a termination, not a time-out."""
        paths = zip(self.to_list(), self._by_run(self.terminals), strict=True)
        return [path | {"dones": dones} for path, dones in paths]
