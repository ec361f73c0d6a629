"""Recording the runs of a loop of one's own."""

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from numpy.typing import DTypeLike

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.policy import split_step
from garage_batches.collect.run_log import RunLog
from garage_batches.collect.step_buffer import Tape
from garage_batches.core.env_spec import EnvSpec


class Recorder:
    """A gymnasium wrapper that records every step, and passes everything through unchanged.

    It is a `Wrapper` around a single environment, and a `VectorWrapper` around a vector one.

    Args:
        env: The environment.
        env_spec: To use in place of `EnvSpec.from_env(env)`, such as one with strict bounds.
        reward_dtype: The float dtype of the stored rewards.
    """

    env: Any
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __new__(cls, env: Any = None, **_: Any) -> "Recorder":
        """Choose the kind of wrapper that `env` needs."""
        if cls is Recorder:
            cls = _VectorRecorder if isinstance(env, VectorEnv) else _SingleRecorder
        return object.__new__(cls)

    def __init__(
        self, env: Any, *, env_spec: EnvSpec | None = None, reward_dtype: DTypeLike = np.float32
    ) -> None:
        clock = Autoreset.of(env)
        super().__init__(env)  # type: ignore[call-arg]
        self._tape = Tape(env_spec or EnvSpec.from_env(env), clock, reward_dtype)
        self._log = RunLog(self._tape)
        self._missed_a_call = False

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment. A run that had not ended is kept, as a cut one."""
        mask = self._tape.clock.mask_in(options)
        if mask is not None:
            self._check_in_step()
        self._missed_a_call = True
        observations, infos = self.env.reset(seed=seed, options=options)
        self._log.reset(observations, infos, mask)
        self._missed_a_call = False
        return observations, infos

    def step(self, action: Any) -> Any:
        """Step the environment. Give a `PolicyStep` to have its info recorded too."""
        self._check_in_step()
        action, agent_infos = split_step(action)
        self._tape.act(action)
        self._missed_a_call = True
        outcome = self.env.step(action)
        self._log.observe(outcome, agent_infos)
        self._missed_a_call = False
        return outcome

    def _check_in_step(self) -> None:
        if self._missed_a_call:
            raise RuntimeError(
                "The last call failed and was not recorded, so the runs cannot go on. "
                "Call reset(), with no mask. What was recorded before is kept."
            )

    def drain(self, cut: bool = False) -> TrajectoryBatch:
        """Remove and return the runs that are over, by environment and then in time order.

        With `cut`, the open runs come too. Their later steps make runs with `from_reset` false.
        """
        return self._log.drain(cut)


class _SingleRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    pass


class _VectorRecorder(Recorder, VectorWrapper):
    pass
