"""All the agents of a PettingZoo environment as one. PettingZoo itself is never imported."""

import copy
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, overload

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from garage_batches.core.arguments import type_of
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest
from garage_batches.core.spaces import leaf_specs, with_text_spaces
from garage_batches.core.types import Infos


@overload
def JointEnv(  # type: ignore[overload-overlap]
    env: Sequence[object], *, state: bool = True, autoreset_mode: AutoresetMode | str | None = None
) -> VectorEnv[Any, Any, Any]: ...
@overload
def JointEnv(env: object, *, state: bool = True) -> gymnasium.Env[Any, Any]: ...
def JointEnv(
    env: Any, *, state: bool = True, autoreset_mode: AutoresetMode | str | None = None
) -> Any:
    """A parallel PettingZoo environment as a gymnasium one, or a list of copies as a vector one.

    Observations and actions are dicts by agent. An absent agent has a placeholder observation, and
    its action is ignored. Rewards have an entry for each of `possible_agents`, as do the infos
    `alive`, `joined`, `terminated` and `truncated`. `alive`, `joined` and `state` belong to the
    observation that was acted on, and `next_joined` and `next_state` to the one that is returned.
    An episode ends when no agent is left: by a time-out if any of the last was truncated.

    Args:
        env: What a `parallel_env()` gives, or a list of them, which are stepped in turn.
        state: Put `env.state()` in the infos, if the environment has one.
        autoreset_mode: For a list. It is NEXT_STEP by default.
    """
    if isinstance(env, Sequence):
        return _JointVectorEnv(env, state, autoreset_mode or AutoresetMode.NEXT_STEP)
    if autoreset_mode is not None:
        raise ValueError("autoreset_mode is for a list of environments, such as JointEnv([env]).")
    return _JointEnv(env, state)


class _JointEnv(gymnasium.Env[Any, Any]):
    """One environment.

    Attributes:
        agents: Those whose actions the next step takes.
    """

    def __init__(self, env: Any, state: bool) -> None:
        _require_parallel(env)
        self.parallel_env, self._has_state = env, state
        names = self.possible_agents = list(env.possible_agents)
        self.observation_space = spaces.Dict([(x, env.observation_space(x)) for x in names])
        self.action_space = spaces.Dict([(x, env.action_space(x)) for x in names])
        self.reward_space = spaces.Box(-np.inf, np.inf, (len(names),), np.float64)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        specs = leaf_specs(with_text_spaces(self.observation_space), "observation_space")
        self._placeholders = _placeholder(specs)
        self._index = {str(name): i for i, name in enumerate(names)}
        self.agents: list[Hashable] = []
        self._joined: list[Hashable] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Infos]:
        super().reset(seed=seed)
        seen, infos = self.parallel_env.reset(seed=seed, options=options)
        self.agents = self._joined = self._listed()
        if not self.agents:
            raise BatchError("The environment has no agent after its reset.", "agents")
        self._read_state()
        own = {"alive": self._among(self.agents), "agents": _by_name(infos)}
        return self._joint(seen, self.agents), own | self._states("state")

    def step(self, action: Mapping[Hashable, Any]) -> tuple[Any, Any, bool, bool, Infos]:
        if not (acting := self.agents):
            raise gymnasium.error.ResetNeeded("No agent is left. Call reset() before step().")
        if lacking := [name for name in acting if name not in action]:
            raise BatchError(f"actions lacks {lacking[0]!r}, which is alive.", "actions")
        outcome = self.parallel_env.step({name: action[name] for name in acting})
        seen, rewards, terminations, truncations, infos = outcome
        terminated = [name for name in acting if terminations.get(name)]
        truncated = [name for name in acting if truncations.get(name) and name not in terminated]
        own = {
            "alive": self._among(acting),
            "joined": self._among(self._joined),
            "terminated": self._among(terminated),
            "truncated": self._among(truncated),
            # Files need not keep the order of a Dict, so each agent's place is recorded.
            "index": dict(self._index),
            "agents": _by_name(infos),
            **self._states("state"),
        }
        self._read_state()
        self.agents = self._remaining({*terminated, *truncated})
        self._joined = [name for name in self.agents if name not in acting]
        own["next_joined"] = self._among(self._joined)
        # A terminal observation is no bootstrap, so an environment may leave it out.
        if unseen := [name for name in terminated if name not in seen]:
            own["final_missing"] = self._among(unseen)
        return (
            self._joint(seen, {*acting, *self.agents}.difference(unseen)),
            np.array([rewards.get(name, 0) for name in self.possible_agents], np.float64),
            not self.agents and not truncated,
            not self.agents and bool(truncated),
            own | self._states("next_state"),
        )

    def _listed(self) -> list[Hashable]:
        listed = list(self.parallel_env.agents)
        if odd := [name for name in listed if name not in self._placeholders]:
            raise BatchError(f"The agent {odd[0]!r} is not among possible_agents.", "agents")
        return listed

    def _remaining(self, ended: set[Hashable]) -> list[Hashable]:
        """The agents that go on. Some environments still list them all after the last step."""
        if ended.issuperset(listed := self._listed()):
            listed = []
        if odd := [name for name in self.agents if (name in ended) == (name in listed)]:
            fault = (
                "has ended, but is still in env.agents while others go on"
                if odd[0] in ended
                else "has left env.agents, but was neither terminated nor truncated"
            )
            raise BatchError(f"The agent {odd[0]!r} {fault}.", "agents")
        return listed

    def _joint(self, seen: Mapping[Hashable, Any], present: Iterable[Hashable]) -> Nest:
        if lacking := [name for name in present if name not in seen]:
            raise BatchError(f"The environment gave {lacking[0]!r} no observation.", "observations")
        return {
            name: seen[name] if name in present else copy.deepcopy(placeholder)
            for name, placeholder in self._placeholders.items()
        }

    def _among(self, names: list[Hashable]) -> NDArray[np.bool_]:
        return np.array([name in names for name in self.possible_agents])

    def _read_state(self) -> None:
        try:
            self._state = copy.deepcopy(self.parallel_env.state()) if self._has_state else None
        except NotImplementedError:  # which is how PettingZoo says that there is none
            self._has_state = False

    def _states(self, key: str) -> Infos:
        return {key: copy.deepcopy(self._state)} if self._has_state else {}

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()


class _JointVectorEnv(SyncVectorEnv):
    """gymnasium's vector environment, with a row of rewards for each member."""

    envs: Any

    def __init__(self, envs: Sequence[Any], state: bool, mode: AutoresetMode | str) -> None:
        if not envs or len(set(map(id, envs))) < len(envs):
            raise ValueError("JointEnv needs one or more environments, each made by its own call.")
        members: Any = [_JointEnv(env, state) for env in envs]
        self.possible_agents = members[0].possible_agents
        if any(env.possible_agents != self.possible_agents for env in members):
            raise ValueError("The environments must have the same possible_agents, in one order.")
        makers: Any = [functools.partial(_itself, env) for env in members]  # which can be pickled
        super().__init__(makers, autoreset_mode=mode)
        self.single_reward_space = self.envs[0].reward_space
        self._rewards = np.zeros((len(envs), len(self.possible_agents)))


def _itself(env: _JointEnv) -> _JointEnv:
    return env


def _require_parallel(env: Any) -> None:
    in_turns = hasattr(env, "aec_env") and not env.metadata.get("is_parallelizable")
    if hasattr(env, "agent_iter") or in_turns:
        raise TypeError(
            "JointEnv needs a parallel environment, but this one is turn-based. If its agents act "
            "at once, make it with parallel_env(), or pettingzoo.utils.aec_to_parallel(env). If "
            "they take turns, give each its own TrajectoryBuffer, with a step from one of its "
            "turns to its next."
        )
    if not callable(getattr(env, "observation_space", None)):
        raise TypeError(f"JointEnv needs a PettingZoo environment, but got a {type_of(env)}.")
    if not len(getattr(env, "possible_agents", ())):
        raise TypeError(
            "JointEnv needs possible_agents, since a batch has fixed spaces. Set it to every agent "
            "that can appear."
        )


def _by_name(infos: Mapping[Hashable, Any]) -> Infos:
    return {str(name): info for name, info in infos.items() if not isinstance(info, dict) or info}


def _placeholder(specs: Nest) -> Nest:
    """The value of a space that is nearest to zero, or its shortest text."""
    if isinstance(specs, dict):
        return {key: _placeholder(x) for key, x in specs.items()}
    if isinstance(specs, tuple):
        return tuple(map(_placeholder, specs))
    if specs.kind == "Text":
        return min(specs.charset) * int(specs.low)
    nearest = np.asarray(np.clip(np.zeros_like(specs.low), specs.low, specs.high))
    return nearest[()] if specs.kind == "Discrete" else nearest
