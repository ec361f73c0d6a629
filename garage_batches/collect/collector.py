"""Running a policy in an environment."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, overload

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import DTypeLike, NDArray

from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch, whole_episodes
from garage_batches.batches.segments import SegmentBatch
from garage_batches.collect.autoreset import Autoreset, Mask
from garage_batches.collect.policy import Policy, reset_of, split_step
from garage_batches.collect.run_buffer import RunBuffer
from garage_batches.collect.seeds import Seeds, reset_seed
from garage_batches.collect.step_buffer import StepBuffer
from garage_batches.collect.turns import Turns
from garage_batches.core.arguments import positive
from garage_batches.core.arrays import is_tensor
from garage_batches.core.env_spec import (
    BareActT,
    BareObsT,
    Environment,
    EnvSpec,
    NestedActT,
    NestedObsT,
    SpecActT,
    SpecObsT,
)
from garage_batches.core.errors import BatchError, DataWarning, require, warn
from garage_batches.core.nest import leaves
from garage_batches.core.sealed import Sealed
from garage_batches.core.types import ActT, ObsT, Parametrized

B = TypeVar("B")

# A spec admits episodes beyond its time limit, so those of up to this many steps get no warning.
_LEAST_STEPS = 100
# An episode is given up once it has run for this many time limits, and this many steps.
_MOST_LIMITS, _MOST_STEPS = 100, 10_000


class Collector(Sealed, Parametrized, Generic[ObsT, ActT]):
    """Runs a policy in a gymnasium environment, single or vector, in any autoreset mode.

    Args:
        env: The environment. Collectors may take turns on it. If anything else steps or resets it
            between two segments, pass `reset=True`.
        policy: Takes what `env` returns as its observation, and gives an action or a `PolicyStep`.
            If it has a method `reset(mask)`, that is called with a bool per environment, true
            where the coming observation is the first of an episode.
        seed: For the first reset: an integer, a `SeedSequence` or a `Generator`. Different seeds
            give unrelated episodes. A list gives each member of a vector environment its own.
        env_spec: To use in place of `EnvSpec.from_env(env)`, such as one with strict bounds.
        reward_dtype: The float dtype of the stored rewards.
        progress: Show a progress bar for each batch. Needs the `progress` extra.
    """

    @overload
    def __init__(
        self: "Collector[NestedObsT, NestedActT]",
        env: Environment[NestedObsT, NestedActT],
        policy: Policy,
        seed: Seeds = None,
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        progress: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "Collector[NestedObsT, NDArray[Any]]",
        env: Environment[NestedObsT, BareActT],
        policy: Policy,
        seed: Seeds = None,
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        progress: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "Collector[NDArray[Any], NestedActT]",
        env: Environment[BareObsT, NestedActT],
        policy: Policy,
        seed: Seeds = None,
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        progress: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "Collector[NDArray[Any], NDArray[Any]]",
        env: Environment[BareObsT, BareActT],
        policy: Policy,
        seed: Seeds = None,
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        progress: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "Collector[SpecObsT, SpecActT]",
        env: Environment[Any, Any],
        policy: Policy,
        seed: Seeds = None,
        *,
        env_spec: EnvSpec[SpecObsT, SpecActT] | None,
        reward_dtype: DTypeLike = ...,
        progress: bool = False,
    ) -> None: ...
    def __init__(
        self,
        env: Environment[Any, Any],
        policy: Policy,
        seed: Seeds = None,
        *,
        env_spec: EnvSpec[Any, Any] | None = None,
        reward_dtype: DTypeLike = np.float32,
        progress: bool = False,
    ) -> None:
        autoreset = self._autoreset = Autoreset.of(env)
        if not callable(policy):
            raise TypeError(f"policy must be callable, but is of type {type(policy).__name__}.")
        env_spec = env_spec or EnvSpec.from_env(env)
        self._env, self._policy, self._turns = env, policy, Turns(env, autoreset)
        self._reset_policy = reset_of(policy, autoreset.num_envs)
        self._seed = reset_seed(seed, autoreset.num_envs)
        self._steps = StepBuffer(env_spec, autoreset, reward_dtype)
        self._tqdm = require("tqdm.auto", "progress").tqdm if progress else None
        self._in_segments = False
        self._interrupted: Callable[[], TrajectoryBatch] | None = None

    @property
    def env_spec(self) -> EnvSpec[ObsT, ActT]:
        """The spec of its batches."""
        return self._steps.fields.env_spec

    def episodes(self, n: int) -> EpisodeBatch[ObsT, ActT]:
        """Reset, and collect exactly `n` whole episodes, ordered by environment.

        Each environment's share is fixed beforehand, with any remainder going to the first ones,
        so short episodes are not favoured. Reset infos become `episode_infos`.
        """
        n = positive("n", n)
        self._interrupted, self._in_segments = None, False
        runs = RunBuffer(self._steps, n)
        return self._collect(lambda bar: self._episodes(runs, n, bar), runs.runs, n, "episode")

    def stream(self, n: int) -> Iterator[EpisodeBatch[ObsT, ActT]]:
        """`episodes(n)`, again and again without end."""
        return map(self.episodes, itertools.repeat(positive("n", n)))

    def segment(self, length: int, reset: bool = False) -> SegmentBatch[ObsT, ActT]:
        """Step every environment `length` times, going on from the last segment.

        It resets first if `reset` is true, and after `episodes`, an exception, or a reset of the
        environment by another collector.
        """
        length = positive("length", length)
        reset = reset or not self._in_segments or self._turns.was_taken
        self._interrupted, self._in_segments = None, False
        storage = self._steps.storage = self._steps.next_storage(length)

        def runs() -> TrajectoryBatch:
            return storage.to_segment().to_trajectories()

        return self._collect(lambda bar: self._segment(length, reset, bar), runs, length, "step")

    def salvage(self) -> EpisodeBatch[ObsT, ActT]:
        """The whole episodes that the last call had finished when an exception or Ctrl-C ended it.

        Short episodes are over-represented among them.
        """
        if self._interrupted is None:
            raise RuntimeError("There is nothing to salvage: the last call was not interrupted.")
        return whole_episodes(self._interrupted())

    def _collect(
        self, work: Callable[[Any], B], runs: Callable[[], TrajectoryBatch], total: int, unit: str
    ) -> B:
        """Do `work` with a progress bar or None. If it fails, `salvage` will read `runs()`."""
        try:
            bar = self._tqdm(total=total, unit=unit) if self._tqdm else None
            with contextlib.nullcontext() if bar is None else bar:
                batch = work(bar)
            return batch
        except BaseException as error:
            self._interrupted, self._in_segments = runs, False
            error.add_note("Collector.salvage() returns the episodes that had finished.")
            raise

    def _episodes(self, runs: RunBuffer, n: int, bar: Any) -> EpisodeBatch[ObsT, ActT]:
        runs.reset(*self._reset_all())
        overruns = _Overruns(self.env_spec.max_episode_length, runs, n)
        while True:
            call = runs.observe(*self._step())
            if len(call.ends):
                if bar is not None:
                    bar.update(runs.num_ended - bar.n)
                if runs.num_ended >= n:
                    return whole_episodes(runs.runs())
                if self._resets_by_hand():
                    runs.reset(*self._reset(call.ended))
            if self._autoreset.calls == overruns.next_check:
                overruns.check()

    def _segment(self, length: int, reset: bool, bar: Any) -> SegmentBatch[ObsT, ActT]:
        steps = self._steps
        if reset:
            steps.reset(self._reset_all()[0])
        for _ in range(length):
            call = steps.observe(*self._step())
            if len(call.ends) and self._resets_by_hand():
                observations, _, mask = self._reset(call.ended)
                steps.reset(observations, mask)
            if bar is not None:
                bar.update()
        self._in_segments = True
        self._turns.keep()
        return steps.storage.to_segment()

    def _resets_by_hand(self) -> bool:
        return self._autoreset.single or self._autoreset.mode is AutoresetMode.DISABLED

    def _reset_all(self) -> tuple[Any, Any]:
        self._turns.take()
        self._observations, infos = self._env.reset(seed=self._seed)
        self._seed = None
        self._wants_tensors = any(is_tensor(x) for _, x in leaves(self._observations))
        return self._observations, infos

    def _reset(self, ended: Mask) -> tuple[Any, Any, Any]:
        if self._autoreset.single:
            self._observations, infos = self._env.reset()
            return self._observations, infos, True
        self._observations, infos = self._env.reset(options={"reset_mask": ended.copy()})
        return self._observations, infos, ended

    def _step(self) -> tuple[tuple[Any, ...], Any]:
        """Ask the policy and step the environments. Returns their outcome and the policy's info."""
        if self._reset_policy and np.count_nonzero(self._autoreset.fresh):
            self._reset_policy(self._autoreset.fresh.copy())
        action, agent_infos = split_step(self._policy(self._observations))
        self._steps.act(action)
        if not self._wants_tensors:
            # The environment gets the very values that are stored, in arrays that it may change.
            action = self._steps.stored_actions()
        outcome = self._env.step(action)
        self._observations = outcome[0]
        return outcome, agent_infos


class _Overruns:
    """Notices a wanted episode that runs past the time limit, by a look every so many steps."""

    def __init__(self, limit: int | None, runs: RunBuffer, n: int) -> None:
        self.next_check = 0 if limit is None else max(limit + 1, _LEAST_STEPS)
        self._interval, self._limit, self._runs, self._n = self.next_check, limit or 0, runs, n
        self._ids, self._steps = runs.ids.copy(), np.zeros_like(runs.ids)
        self._warned = False

    def check(self) -> None:
        ids, limit = self._runs.ids, self._limit
        self._steps = (self._steps + self._interval) * ((ids == self._ids) & (ids < self._n))
        self._ids, self.next_check = ids.copy(), self.next_check + self._interval
        env, steps = int(self._steps.argmax()), int(self._steps.max())
        found = (
            f"An episode of environment {env} has run past max_episode_length={limit}. A spec ends "
            f"no episode: wrap the environment in gymnasium.wrappers.TimeLimit(env, {limit})."
        )
        if steps >= max(_MOST_LIMITS * limit, _MOST_STEPS):
            message = f"{found} It is given up after {steps:,} steps."
            raise BatchError(message, "max_episode_length", row=env)
        if steps and not self._warned:
            self._warned = True
            warn(found, DataWarning)
