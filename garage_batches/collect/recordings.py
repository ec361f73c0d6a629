"""Where a `Recorder`'s steps go: into memory, or to a `DatasetWriter`."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import DTypeLike

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.run_buffer import RunBuffer
from garage_batches.collect.step_buffer import StepBuffer
from garage_batches.core.arguments import type_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest

if TYPE_CHECKING:
    from garage_batches.datasets.writer import DatasetWriter

_NOTHING_KEPT = "A Recorder with a writer keeps no runs to drain. Read them from the folder."


def recording(
    env: Any,
    env_spec: EnvSpec | None,
    autoreset: Autoreset,
    reward_dtype: DTypeLike,
    writer: "DatasetWriter | None",
) -> "_Held | _Streamed":
    """The one for these arguments of `Recorder`. With a writer, the spec is the writer's."""
    if writer is None:
        return _Held(StepBuffer(env_spec or EnvSpec.from_env(env), autoreset, reward_dtype))
    if not hasattr(writer, "_observe"):
        raise TypeError(f"writer must be a DatasetWriter, but is a {type_of(writer)}.")
    if env_spec and (difference := spec_difference(writer.env_spec, env_spec)):
        message = f"The writer and the Recorder have different specs: {difference}."
        raise BatchError(message, "env_spec")
    if not autoreset.single:
        return _Forwarded(StepBuffer(writer.env_spec, autoreset, reward_dtype), writer)
    if np.dtype(reward_dtype) != np.float32:
        raise ValueError(
            "A writer keeps single steps' rewards in float32. For another reward_dtype, leave out "
            "writer=, and call writer.append(recorder.drain())."
        )
    return _Streamed(writer, resets_itself=autoreset.mode is AutoresetMode.NEXT_STEP)


class _Held(RunBuffer):
    """Runs that wait in memory."""

    @property
    def started(self) -> bool:
        return self._steps.started

    def act(self, actions: Nest) -> None:
        self._steps.act(actions)

    def close(self) -> None:
        pass


class _Forwarded(_Held):
    """The runs of a vector environment, each of which goes to a writer when it is over."""

    def __init__(self, steps: StepBuffer, writer: "DatasetWriter") -> None:
        super().__init__(steps)
        self._writer = writer
        self._refused: TrajectoryBatch | None = None  # to try again, as after a full disk
        writer._feeders.append(self)

    def reset(self, observations: Nest, infos: Any, mask: Any = None) -> None:
        super().reset(observations, infos, mask)
        self._forward()

    def observe(self, outcome: tuple[Any, ...], agent_infos: Any) -> Any:
        if len(super().observe(outcome, agent_infos).ends):
            self._forward()

    def drain(self, cut: bool) -> TrajectoryBatch:
        raise RuntimeError(_NOTHING_KEPT)

    def close(self) -> None:
        if self in self._writer._feeders and not self._writer._closed:
            self._forward(cut=True)
            self._writer._feeders.remove(self)

    def _forward(self, cut: bool = False) -> None:
        while runs := self._refused or super().drain(cut):
            self._refused = runs
            self._writer._append(runs, recorded=True)
            self._refused = None
            self._writer.flush()


class _Streamed:
    """The steps of a single environment, which a writer checks and keeps."""

    def __init__(self, writer: "DatasetWriter", *, resets_itself: bool) -> None:
        self._writer, self._resets_itself = writer, resets_itself
        self.started = self._will_reset = False

    def reset(self, observation: Nest, infos: Any, mask: Any = None) -> None:
        self._writer.start(observation, infos)
        self.started, self._will_reset = True, False

    def act(self, action: Nest) -> None:
        if not self._will_reset:
            self._writer._act(action)

    def observe(self, outcome: tuple[Any, ...], agent_infos: Any) -> None:
        if self._will_reset:
            return self.reset(outcome[0], outcome[4])
        self._writer._observe(outcome, agent_infos)
        self._will_reset = self._resets_itself and bool(outcome[2] or outcome[3])

    def drain(self, cut: bool) -> TrajectoryBatch:
        raise RuntimeError(_NOTHING_KEPT)

    def close(self) -> None:
        if self.started and not self._writer._closed:
            self._writer.end()
        self.started = False
