"""Frame stacks while acting, for single and vector environments."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import batch_space

from garage_batches.collect.autoreset import Autoreset, Call
from garage_batches.collect.inlet import Inlet
from garage_batches.core.arrays import Array, to_host
from garage_batches.core.nest import Nest
from garage_batches.core.spaces import leaf_specs
from garage_batches.transforms.frame_stack import Frames


class _Stacking:
    """Keeps each environment's latest frames, in arrays of [N, size, ...]."""

    env: Any

    def __init__(self, env: Any, frames: Frames) -> None:
        clock = self._clock = Autoreset.of(env)
        super().__init__(env)  # type: ignore[call-arg]
        space = env.observation_space if clock.single else env.single_observation_space
        self.observation_space = frames.space(space)
        if not clock.single:
            self.single_observation_space = self.observation_space
            self.observation_space = batch_space(self.observation_space, clock.num_envs)
        self._frames = frames
        self._inlet = Inlet("observations", leaf_specs(space), clock, "keep")
        self._history = self._inlet.allocate(clock.num_envs, frames.size)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = self._clock.mask_in(options)
        observations, infos = self.env.reset(seed=seed, options=options)
        self._clock.reset(mask)
        envs = np.arange(self._clock.num_envs) if mask is None else np.flatnonzero(mask)
        self._restart(envs, self._inlet.receive(observations, envs, reset=True))
        return self._stacks(self._history, alone=self._clock.single), infos

    def step(self, action: Any) -> Any:
        clock = self._clock
        clock.check_ready()
        observations, rewards, terminated, truncated, infos = self.env.step(action)
        flags = (to_host(x).astype(bool).reshape(-1) for x in (terminated, truncated))
        call = clock.read(next(flags), next(flags), None if clock.single else infos)
        if call.finals:
            infos = {**infos, "final_obs": self._final_stacks(call)}
        received = self._inlet.receive(observations)
        self._history = _pushed(self._history, received)
        if call.any_fresh:
            self._restart(call.fresh, [x[call.fresh] for x in received])
        clock.advance(call)
        stacks = self._stacks(self._history, alone=clock.single)
        return stacks, rewards, terminated, truncated, infos

    def _final_stacks(self, call: Call) -> Array:
        boxed = np.full(self._clock.num_envs, None)
        for envs, final in call.finals:
            rows = np.atleast_1d(envs)
            pushed = _pushed([x[rows] for x in self._history], self._inlet.receive(final, envs))
            for i, env in enumerate(rows):
                boxed[env] = self._stacks([x[i : i + 1] for x in pushed], alone=True)
        return boxed

    def _restart(self, envs: Array, firsts: list[Array]) -> None:
        for history, x in zip(self._history, firsts, strict=True):
            history[envs] = x[:, None]
            if self._frames.padding == "zero":
                history[envs, :-1] = 0

    def _stacks(self, history: list[Array], *, alone: bool) -> Nest:
        """New arrays, which the caller may change."""
        joined = map(self._frames._join, history)
        return self._inlet.nest([(x[0] if alone else x).copy() for x in joined])


def _pushed(history: list[Array], newest: list[Array]) -> list[Array]:
    return [
        np.concatenate([old[:, 1:], x[:, None]], 1, dtype=old.dtype, casting="unsafe")
        for old, x in zip(history, newest, strict=True)
    ]


class StackedEnv(_Stacking, gymnasium.Wrapper[Any, Any, Any, Any]):
    """A single environment whose observations are frame stacks."""


class StackedVectorEnv(_Stacking, VectorWrapper):
    """A vector environment whose observations, the final ones included, are frame stacks."""
