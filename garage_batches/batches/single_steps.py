"""Single steps, as garage's environments and samplers pass them. They are not checked."""

from typing import Any, Generic, Self

import attrs

from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import equal_objects
from garage_batches.core.step_type import StepType
from garage_batches.core.types import ActT, Infos, ObsT


class _Step:
    __slots__ = ()
    step_type: StepType

    @property
    def first(self) -> bool:
        """Whether this step is its episode's first, and not its last."""
        return bool(self.step_type == StepType.FIRST)

    @property
    def mid(self) -> bool:
        """Whether this step is neither first nor last."""
        return bool(self.step_type == StepType.MID)

    @property
    def terminal(self) -> bool:
        """Whether the episode terminated here."""
        return bool(self.step_type == StepType.TERMINAL)

    @property
    def timeout(self) -> bool:
        """Whether the episode timed out here."""
        return bool(self.step_type == StepType.TIMEOUT)

    @property
    def last(self) -> bool:
        """Whether the episode ended here, in either way."""
        return self.terminal or self.timeout

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        steps: tuple[Any, Any] = self, other
        return equal_objects(*(attrs.astuple(step, recurse=False) for step in steps))


@attrs.frozen(eq=False)
class EnvStep(_Step, Generic[ObsT, ActT]):
    """What an environment returns for one action. `observation` is the one that followed it."""

    env_spec: EnvSpec
    action: ActT
    reward: float
    observation: ObsT
    env_info: Infos
    step_type: StepType


@attrs.frozen(eq=False)
class TimeStep(_Step, Generic[ObsT, ActT]):
    """One transition. It keeps the objects that it is given, and compares by value."""

    env_spec: EnvSpec
    episode_info: Infos
    observation: ObsT
    action: ActT
    reward: float
    next_observation: ObsT
    env_info: Infos
    agent_info: Infos
    step_type: StepType

    @classmethod
    def from_env_step(
        cls,
        env_step: EnvStep[ObsT, ActT],
        last_observation: ObsT,
        agent_info: Infos,
        episode_info: Infos,
    ) -> Self:
        """Join an environment's step to the observation that the action was chosen from."""
        return cls(
            env_spec=env_step.env_spec,
            episode_info=episode_info,
            observation=last_observation,
            action=env_step.action,
            reward=env_step.reward,
            next_observation=env_step.observation,
            env_info=env_step.env_info,
            agent_info=agent_info,
            step_type=env_step.step_type,
        )
