"""Filling segments from a loop of one's own."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, overload

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import DTypeLike, NDArray

from garage_batches.batches.segments import SegmentBatch
from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.policy import check_info
from garage_batches.collect.step_buffer import StepBuffer, ordinary_tensors
from garage_batches.core.arguments import positive
from garage_batches.core.env_spec import EnvSpec, SpecActT, SpecObsT
from garage_batches.core.errors import BatchError
from garage_batches.core.sealed import Sealed
from garage_batches.core.transfer import resolve_device
from garage_batches.core.types import (
    ActT,
    ArrayLike,
    ArrayT,
    Device,
    NestLike,
    ObsT,
    Parametrized,
    Tensor,
)


class SegmentBuilder(Sealed, Parametrized, Generic[ObsT, ActT, ArrayT]):
    """Preallocated storage for `length` steps of `num_envs` environments. `len` counts those added.

    Every value is checked and copied as it comes, and may be an array, a tensor or a list. A call
    that is refused or interrupted changes nothing, unless `len` shows that it counted.

    Args:
        env_spec: The spec of one environment. Observations and actions are stored in its dtypes.
        num_envs: N.
        length: T.
        device: Where to keep the storage and the segments, as tensors. By default, in numpy.
        autoreset_mode: That of the vector environment. By default it is NEXT_STEP, until final
            observations in the infos show SAME_STEP. Other evidence against it is refused.
        reward_dtype: The float dtype of the stored rewards.
    """

    @overload
    def __init__(
        self: "SegmentBuilder[SpecObsT, SpecActT, NDArray[Any]]",
        env_spec: EnvSpec[SpecObsT, SpecActT],
        num_envs: int,
        length: int,
        *,
        device: None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        reward_dtype: DTypeLike = ...,
    ) -> None: ...
    @overload
    def __init__(
        self: "SegmentBuilder[Any, Any, Tensor]",
        env_spec: EnvSpec[Any, Any],
        num_envs: int,
        length: int,
        *,
        device: Device,
        autoreset_mode: AutoresetMode | str | None = None,
        reward_dtype: DTypeLike = ...,
    ) -> None: ...
    def __init__(
        self,
        env_spec: EnvSpec[Any, Any],
        num_envs: int,
        length: int,
        *,
        device: Device | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        reward_dtype: DTypeLike = np.float32,
    ) -> None:
        self._device = None if device is None else resolve_device(device)
        autoreset = Autoreset(positive("num_envs", num_envs), autoreset_mode)
        with ordinary_tensors(self._device):
            self._steps = StepBuffer(env_spec, autoreset, reward_dtype, self._device)
            self._steps.storage = self._steps.next_storage(positive("length", length))

    def __len__(self) -> int:
        return self._steps.storage.filled

    def start(self, observations: NestLike, *, mask: ArrayLike | None = None) -> None:
        """Take the observations that `env.reset` returned, for all N environments.

        After `env.reset(options={"reset_mask": mask})`, pass that `mask`.
        """
        with ordinary_tensors(self._device):
            if len(self) and (cut := self._steps.cut_by(mask)).any():
                raise BatchError(
                    f"Environment {cut.argmax()} is in mid-episode, and a row of a segment cannot "
                    "hold a reset there. Call build() first or, if only some were reset, say "
                    "which with mask=.",
                    row=int(cut.argmax()),
                )
            self._steps.reset(observations, mask)

    def add(
        self,
        actions: NestLike,
        observations: NestLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike | Sequence[Mapping[Any, object]] | None,
        infos: Mapping[Any, object] | Sequence[Mapping[Any, object]] | None = None,
        *,
        agent_infos: Mapping[str, object] | None = None,
    ) -> None:
        """Take one call of `env.step`: its actions, then what it returned.

        Stable-Baselines3's and lagom's environments return `dones` and a list of infos, which may
        stand as `terminated` and `truncated`; or pass None between them. Those environments reset
        in the same step, whatever the mode says.
        """
        steps, outcome = self._steps, (observations, rewards, terminated, truncated, infos)
        if steps.storage.filled == steps.storage.length:
            raise RuntimeError(f"The segment has its {len(self)} steps. Call build() first.")
        check_info(agent_infos)
        steps.add(actions, outcome, agent_infos)

    def build(self) -> SegmentBatch[ObsT, ActT, ArrayT]:
        """The steps since the last `build`, `length` or fewer. Recording goes on from here."""
        steps, storage = self._steps, self._steps.storage
        if not storage.filled:
            raise RuntimeError("A segment needs at least one step. Call add() first.")
        with ordinary_tensors(self._device):
            segment, following = storage.to_segment(), steps.next_storage(storage.length)
        try:
            steps.storage = following
            return segment
        except BaseException:  # Ctrl-C, with the steps neither here nor with the caller
            steps.storage = storage
            raise
