"""Filling segments from a loop of one's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import DTypeLike

from garage_batches.batches.segments import SegmentBatch
from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.policy import check_info
from garage_batches.collect.step_buffer import Tape
from garage_batches.core.arguments import positive
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError
from garage_batches.core.transfer import resolve_device


class SegmentBuilder:
    """Preallocated storage for `length` steps of `num_envs` environments. `len` counts those added.

    Every value is checked and copied as it comes, and may be an array, a tensor or a list. A call
    that is refused changes nothing.

    Args:
        env_spec: The spec of one environment. Observations and actions are stored in its dtypes.
        num_envs: N.
        length: T.
        device: Where to keep the storage and the segments, as tensors. By default, in numpy.
        autoreset_mode: That of the vector environment.
        reward_dtype: The float dtype of the stored rewards.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        num_envs: int,
        length: int,
        *,
        device: Any = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        reward_dtype: DTypeLike = np.float32,
    ) -> None:
        device = None if device is None else resolve_device(device)
        clock = Autoreset(positive("num_envs", num_envs), autoreset_mode, device)
        self._tape = Tape(env_spec, clock, reward_dtype)
        self._tape.rewind(positive("length", length))

    def __len__(self) -> int:
        return self._tape.filled

    def start(self, observations: Any, *, mask: Any = None) -> None:
        """Take the observations that `env.reset` returned, for all N environments.

        After `env.reset(options={"reset_mask": mask})`, pass that `mask`.
        """
        for env in self._tape.cut_by(mask)[:1].tolist():
            raise BatchError(
                f"Environment {env} is in mid-episode, and a row of a segment cannot hold a reset "
                "there. Call build() first or, if only some were reset, say which with mask=.",
                row=env,
            )
        self._tape.reset(observations, mask)

    def add(
        self,
        actions: Any,
        observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        infos: Any = None,
        *,
        agent_infos: Mapping[str, Any] | None = None,
    ) -> None:
        """Take one call of `env.step`: its actions, then what it returned.

        For Stable-Baselines3's and lagom's environments, pass `dones` as `terminated`, None as
        `truncated`, and the list of infos. Those reset in the same step, whatever the mode says.
        """
        tape = self._tape
        if tape.filled == tape.length:
            raise RuntimeError(f"The segment has its {tape.length} steps. Call build() first.")
        check_info(agent_infos)
        tape.act(actions)
        tape.observe((observations, rewards, terminated, truncated, infos), agent_infos)

    def build(self) -> SegmentBatch[Any, Any, Any]:
        """The steps since the last `build`, `length` or fewer. Recording goes on from here."""
        if not self._tape.filled:
            raise RuntimeError("A segment needs at least one step. Call add() first.")
        segment = self._tape.snapshot()
        self._tape.rewind(self._tape.length)
        return segment
