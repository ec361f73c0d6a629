"""Frame stacks while acting, for single and vector environments."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import batch_space

from garage_batches.collect.autoreset import Autoreset, Call
from garage_batches.collect.final_infos import final_key
from garage_batches.collect.step_field import StepField
from garage_batches.core.arrays import Array, to_host
from garage_batches.core.frames import join_frames, stacked_space
from garage_batches.core.nest import Nest
from garage_batches.core.spaces import leaf_specs
from garage_batches.core.types import ActT, Infos, ObsT


class _Frames(NamedTuple):
    size: int
    padding: str
    axis: int | None


class _Stacking(RecordConstructorArgs):
    """Keeps each environment's latest frames, in arrays of [N, size, ...].

    `frames` is a dict of a `FrameStack`'s arguments, as `env.spec` records it, for JSON.
    """

    env: Any

    def __init__(self, env: Any, frames: Mapping[str, Any]) -> None:
        size, padding, axis = self._frames = _Frames(**frames)
        RecordConstructorArgs.__init__(self, frames=dict(frames))
        autoreset = self._autoreset = Autoreset.of(env)
        wrapper: Any = gymnasium.Wrapper if autoreset.single else VectorWrapper
        wrapper.__init__(self, env)
        space = env.observation_space if autoreset.single else env.single_observation_space
        specs = leaf_specs(space, "observation_space")
        self.observation_space = stacked_space(specs, size, padding == "zero", axis)
        if not autoreset.single:
            self.single_observation_space = self.observation_space
            self.observation_space = batch_space(self.observation_space, autoreset.num_envs)
        self._field = StepField("observations", specs, autoreset, "keep")
        self._history = self._field.allocate(autoreset.num_envs, size)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Infos]:
        autoreset = self._autoreset
        mask = autoreset.mask_in(options)
        observations, infos = self.env.reset(seed=seed, options=options)
        autoreset.reset(mask)
        envs = np.arange(autoreset.num_envs) if mask is None else np.flatnonzero(mask)
        self._restart(envs, self._field.receive(observations, envs, reset=True))
        return self._stacks(self._history, alone=autoreset.single), infos

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Infos]:
        autoreset, single = self._autoreset, self._autoreset.single
        autoreset.check_ready()
        observations, rewards, terminated, truncated, infos = self.env.step(action)
        returned = self._field.receive(observations)
        call = autoreset.read(
            rewards,
            to_host(terminated).astype(bool).reshape(-1),
            to_host(truncated).astype(bool).reshape(-1),
            infos and [infos] if single else infos,
            functools.partial(self._field.differ, returned),
            observations,
        )
        history = _pushed(self._history, returned)
        if len(call.ends) and (key := final_key(infos)):
            infos = self._with_final_stacks(infos, key, call, history)
        self._history = history
        if isinstance(observations, dict):
            for first, given in enumerate(infos if isinstance(infos, list | tuple) else [infos]):
                self._restart_agents(returned, given, first)
        if call.any_fresh:
            self._restart(call.fresh, [x[call.fresh] for x in returned])
        autoreset.advance(call)
        return self._stacks(history, alone=single), rewards, terminated, truncated, infos

    def _with_final_stacks(self, infos: Any, key: str, call: Call, history: list[Array]) -> Any:
        """`infos` with stacks under `key`. Where nothing was reset, they are the returned ones."""
        stacks = np.full(self._autoreset.num_envs, None)
        for envs, final in call.finals if call.finals or call.missing else [(call.ends, None)]:
            rows = np.atleast_1d(envs)
            if final is None:
                frames = [x[rows] for x in history]
            else:
                frames = _pushed([x[rows] for x in self._history], self._field.receive(final, envs))
            for i, env in enumerate(rows):
                stacks[env] = self._stacks([x[i : i + 1] for x in frames], alone=True)
        if self._autoreset.single:
            return {**infos, key: stacks[0]}
        if isinstance(infos, Mapping):
            return {**infos, key: stacks, f"_{key}": np.array([x is not None for x in stacks])}
        pairs = zip(infos, stacks, strict=True)
        return [info if stack is None else {**info, key: stack} for info, stack in pairs]

    def _restart(self, envs: Array, firsts: list[Array]) -> None:
        for history, x in zip(self._history, firsts, strict=True):
            self._refill(history, envs, x)

    def _restart_agents(self, returned: list[Array], infos: Any, first: int) -> None:
        """An agent that joins a `JointEnv` has a first observation, as if it had been reset.

        `infos` are those of one or more environments, from the one numbered `first`.
        """
        if not (infos and "next_joined" in infos and "index" in infos):
            return
        joins = np.atleast_2d(infos["next_joined"])
        for keys, history, x in zip(self._field.keys, self._history, returned, strict=True):
            if joins.any() and (places := infos["index"].get(str(keys[1]))) is not None:
                envs = first + np.flatnonzero(joins[np.arange(len(joins)), places])
                self._refill(history, envs, x[envs])

    def _refill(self, history: Array, envs: Array, firsts: Array) -> None:
        history[envs] = firsts[:, None]
        if self._frames.padding == "zero":
            history[envs, :-1] = 0

    def _stacks(self, history: list[Array], *, alone: bool) -> Nest:
        """New arrays, which the caller may change."""
        joined = (join_frames(x, self._frames.axis) for x in history)
        return self._field.nest([(x[0] if alone else x).copy() for x in joined])


def _pushed(history: list[Array], newest: list[Array]) -> list[Array]:
    return [
        np.concatenate([old[:, 1:], x[:, None]], 1, dtype=old.dtype, casting="unsafe")
        for old, x in zip(history, newest, strict=True)
    ]


class StackedEnv(_Stacking, gymnasium.Wrapper[ObsT, ActT, Any, ActT]):
    """A single environment whose observations are frame stacks."""


if TYPE_CHECKING:
    _VectorWrapper = VectorWrapper[ObsT, ActT, Any, ActT, Any]
else:  # gymnasium 1.1's takes no type parameters

    class _VectorWrapper(VectorWrapper, Generic[ObsT, ActT]):
        pass


class StackedVectorEnv(_Stacking, _VectorWrapper[ObsT, ActT]):
    """A vector environment whose observations, the final ones included, are frame stacks."""
