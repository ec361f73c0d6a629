"""One environment's open run, whose frames go to encoders instead of staying in memory."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.background import Background, Sink
from garage_batches.collect.device_checks import Checked
from garage_batches.collect.final_infos import Finals
from garage_batches.collect.run_buffer import RunBuffer
from garage_batches.collect.step_buffer import StepBuffer
from garage_batches.collect.step_field import StepField
from garage_batches.collect.step_storage import as_text
from garage_batches.core.arrays import Array, to_host
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import Nest
from garage_batches.core.schema import contents, trusted
from garage_batches.core.spaces import Leaf

# For a smaller frame, handing it to a thread costs more than it saves.
_LEAST_FRAME_BYTES = 1 << 12

Sinks = Callable[[KeyPath, Leaf], Sink]
"""Makes the sink for a leaf of the observations."""

Observation = list[NDArray[Any]]
"""One checked row for each leaf, in the space's dtype, which nobody else has."""


class SingleSteps(StepBuffer):
    """The checks of a single environment that is reset by hand. It stores no observations.

    Attributes:
        env_spec: The spec, of which its batches lack the observations.
        seen: The field that checks those.
        latest: The observation that was checked last.
    """

    def __init__(self, env_spec: EnvSpec) -> None:
        autoreset = Autoreset(1, AutoresetMode.DISABLED)
        autoreset.single = True
        blind = EnvSpec(
            spaces.Tuple(()),
            env_spec.action_space,
            strict_bounds=env_spec.strict_bounds,
            reward_shape=env_spec.reward_shape,
        )
        super().__init__(blind, autoreset, np.float32)
        self.env_spec = env_spec
        rule: Any = "refuse" if env_spec.strict_bounds else "warn"
        self.seen = StepField("observations", env_spec._observation_leaves, autoreset, rule)
        self.latest: Observation = []

    def see(self, observation: Nest, *, reset: bool = False) -> Observation:
        """Check an observation, and copy it."""
        pairs = zip(self.seen.leaves, self.seen.receive(observation, reset=reset), strict=True)
        self.latest = [
            np.array(to_host(x), object if leaf.kind == "Text" else leaf.dtype, order="C")
            for leaf, x in pairs
        ]
        return self.latest

    def _differ(self, returned: list[Array], checked: Checked | None, finals: Finals) -> bool:
        return self.seen.differ(self.latest, finals)


class StreamedRun:
    """A run from its reset on. A step that is refused or interrupted goes in whole or not at all.

    An observation goes to the encoders once a step is taken from it. So the final one does not.

    Args:
        steps: It serves one run after another.
        first: The observation of the reset.
        infos: Those of the reset.
        sinks: For the large leaves.
    """

    def __init__(self, steps: SingleSteps, first: Observation, infos: Any, sinks: Sinks) -> None:
        self._steps, self._runs = steps, RunBuffer(steps)
        self._runs.reset((), infos)
        self._first_position, self._calls = steps.storage.position, steps.storage.length
        self._recent = {0: first}  # the observations that have not been passed on, by number
        # Not an array for each step: those would lie between the frames and fragment the heap.
        self._held = [np.empty_like(x) for x in first]
        self._encoders: dict[int, Background] = {}
        self._batch: TrajectoryBatch | None = None
        self._final_length: int | None = None
        try:
            for i, (key, leaf) in enumerate(zip(steps.seen.keys, steps.seen.leaves, strict=True)):
                if leaf.kind == "Box" and (size := first[i].nbytes) >= _LEAST_FRAME_BYTES:
                    name = place("observations", key[1:])
                    self._encoders[i] = Background(sinks(key[1:], leaf), name, size)
        except BaseException:
            self.cancel()
            raise

    def __len__(self) -> int:
        if self._final_length is not None:
            return self._final_length
        storage = self._steps.storage
        return (storage.position - self._first_position) * self._calls + storage.filled

    @property
    def is_over(self) -> bool:
        """Whether it takes no more steps: its episode has ended, or it was cut."""
        return self._final_length is not None or bool(self._steps.autoreset.pending[0])

    @property
    def has_failed(self) -> bool:
        """Whether an encoder has, so that frames are lost."""
        return any(encoder.has_failed for encoder in self._encoders.values())

    def act(self, action: Nest) -> None:
        """Take the next step's action, once the encoders have room for its frames."""
        if self._steps.storage.filled == self._calls:  # an interrupt kept it from being emptied
            self._runs._empty_storage(self._calls)
        self._pass_on()
        for encoder in self._encoders.values():
            encoder.wait_for_room(len(self))
        self._steps.act(action)

    def observe(self, outcome: tuple[Any, ...], agent_infos: Any) -> None:
        """Take what `env.step` returned for that action."""
        self._recent[len(self) + 1] = self._steps.see(outcome[0])
        self._runs.observe(((), *outcome[1:]), agent_infos)
        self._pass_on()

    def _pass_on(self) -> None:
        if (observation := self._recent.get(number := len(self) - 1)) is not None:
            for i, x in enumerate(observation):
                if i in self._encoders:
                    self._encoders[i].put(number, x[0])
                    continue
                if number == len(self._held[i]):
                    self._held[i] = np.concatenate([self._held[i]] * 2)
                self._held[i][number] = x[0]
            del self._recent[number]

    def finish(self) -> TrajectoryBatch:
        """The run of one step or more, as a batch whose streamed leaves are unread columns."""
        if self._batch is None:
            self._final_length = len(self)
            self._pass_on()
            seen, encoders = self._steps.seen, self._encoders
            columns = [
                encoders[i].finish() if i in encoders else as_text(rows[: len(self)].copy())
                for i, rows in enumerate(self._held)
            ]
            fields: Mapping[str, Nest] = contents(self._runs.runs()) | {
                "observations": seen.nest(columns),
                "last_observations": seen.nest(list(map(as_text, self._recent[len(self)]))),
            }
            self._batch = trusted(TrajectoryBatch, self._steps.env_spec, fields)
        return self._batch

    def cancel(self) -> None:
        """Stop the encoders."""
        for encoder in self._encoders.values():
            encoder.cancel()
