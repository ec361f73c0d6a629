"""Running a policy in an environment."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.policy import split_step
from garage_batches.collect.run_log import RunLog
from garage_batches.collect.step_buffer import Tape
from garage_batches.core.arguments import positive
from garage_batches.core.arrays import is_tensor
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import require
from garage_batches.core.nest import leaves


class Collector:
    """Runs a policy in a gymnasium environment, single or vector, in any autoreset mode.

    Args:
        env: The environment. Nothing else should step or reset it meanwhile.
        policy: Takes what `env` returns as its observation, and gives an action or a `PolicyStep`.
            If it has a method `reset(mask)`, that is called with a bool per environment, true
            where the coming observation is the first of an episode.
        seed: For the first reset. Member i of gymnasium's vector environments gets `seed + i`.
        env_spec: To use in place of `EnvSpec.from_env(env)`, such as one with strict bounds.
        reward_dtype: The float dtype of the stored rewards.
        progress: Show a progress bar for each batch. Needs the `progress` extra.

    Attributes:
        env_spec: The spec of the batches.
    """

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Any],
        seed: int | None = None,
        *,
        env_spec: EnvSpec | None = None,
        reward_dtype: DTypeLike = np.float32,
        progress: bool = False,
    ) -> None:
        self._clock = Autoreset.of(env)
        if not callable(policy):
            raise TypeError(f"policy must be callable, but is of type {type(policy).__name__}.")
        self.env_spec = env_spec or EnvSpec.from_env(env)
        self._env, self._policy = env, policy
        self._reset_policy = getattr(policy, "reset", None)
        self._seed = int(seed) if isinstance(seed, np.integer) else seed
        self._tape = Tape(self.env_spec, self._clock, reward_dtype)
        self._tqdm = require("tqdm.auto", "progress").tqdm if progress else None
        self._in_segments = False
        self._interrupted: Callable[[], TrajectoryBatch] | None = None

    def episodes(self, n: int) -> EpisodeBatch:
        """Reset, and collect exactly `n` whole episodes, ordered by environment.

        Each environment's share is fixed beforehand, with any remainder going to the first ones,
        so short episodes are not favoured. Reset infos become `episode_infos`.
        """
        n = positive("n", n)
        self._in_segments = False
        log = RunLog(self._tape, n)
        with self._collecting(log.runs, n, "episode") as bar:
            log.reset(*self._reset_all())
            while log.num_ended < n:
                if self._clock.awaits_reset():
                    log.reset(*self._reset_ended())
                log.observe(*self._step())
                if bar is not None and log.num_ended > bar.n:
                    bar.update(log.num_ended - bar.n)
            return log.runs().to_episodes()

    def stream(self, n: int) -> Iterator[EpisodeBatch]:
        """`episodes(n)`, again and again without end."""
        return map(self.episodes, itertools.repeat(positive("n", n)))

    def segment(self, length: int, reset: bool = False) -> SegmentBatch:
        """Step every environment `length` times, going on from the last segment.

        It resets first if `reset` is true, and after `episodes` or an exception.
        """
        tape = self._tape
        tape.rewind(positive("length", length))
        going_on, self._in_segments = self._in_segments and not reset, False
        with self._collecting(lambda: tape.snapshot().to_trajectories(), length, "step") as bar:
            if not going_on:
                tape.reset(self._reset_all()[0])
            for _ in range(length):
                tape.observe(*self._step())
                if self._clock.awaits_reset():
                    observations, _, mask = self._reset_ended()
                    tape.reset(observations, mask)
                if bar is not None:
                    bar.update()
            segment = tape.snapshot()
        self._in_segments = True
        return segment

    def salvage(self) -> EpisodeBatch:
        """The whole episodes that the last call had finished when an exception or Ctrl-C ended it.

        Short episodes are over-represented among them.
        """
        if self._interrupted is None:
            raise RuntimeError("There is nothing to salvage: the last call was not interrupted.")
        return self._interrupted().to_episodes()

    @contextlib.contextmanager
    def _collecting(self, runs: Callable[[], Any], total: int, unit: str) -> Iterator[Any]:
        self._interrupted = runs
        try:
            with (
                self._tqdm(total=total, unit=unit)
                if self._tqdm
                else contextlib.nullcontext() as bar
            ):
                yield bar
        except BaseException as error:
            error.add_note("Collector.salvage() returns the episodes that had finished.")
            raise
        self._interrupted = None

    def _reset_all(self) -> tuple[Any, Any]:
        self._observations, infos = self._env.reset(seed=self._seed)
        self._seed = None
        self._wants_tensors = any(is_tensor(x) for _, x in leaves(self._observations))
        return self._observations, infos

    def _reset_ended(self) -> tuple[Any, Any, Any]:
        """Reset the environments that have ended and do not reset themselves."""
        if self._clock.single:
            self._observations, infos = self._env.reset()
            return self._observations, infos, True
        mask = self._clock.pending
        self._observations, infos = self._env.reset(options={"reset_mask": mask.copy()})
        return self._observations, infos, mask

    def _step(self) -> tuple[tuple[Any, ...], Any]:
        """Ask the policy and step the environments. Returns their outcome and the policy's info."""
        if self._reset_policy and np.count_nonzero(self._clock.fresh):
            self._reset_policy(self._clock.fresh.copy())
        action, agent_infos = split_step(self._policy(self._observations))
        stored = self._tape.act(action)
        if not self._wants_tensors:
            # The environment gets the very values that are stored, in arrays that it may change.
            action = self._tape.actions.hand_out(stored)
        outcome = self._env.step(action)
        self._observations = outcome[0]
        return outcome, agent_infos
