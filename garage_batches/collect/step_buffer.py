"""The storage that every way of collecting writes to: T calls of N environments."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from garage_batches.batches.segments import SegmentBatch
from garage_batches.collect.autoreset import Autoreset, Call
from garage_batches.collect.infos import InfoTable, Omissions
from garage_batches.collect.inlet import Inlet, Strays
from garage_batches.core import arrays
from garage_batches.core.arrays import Array, is_tensor, library, nonzero, put, take, to_device
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest
from garage_batches.core.schema import trusted
from garage_batches.core.spaces import make_leaf
from garage_batches.core.step_type import types_of

_BOOL = np.dtype(bool)
_FLAG = make_leaf("bool", _BOOL, False, True, "iub")


class Tape:
    """Time-major storage. A call counts only once all of it is checked and written.

    So whatever interrupts one, `snapshot` gives the calls before it.

    Attributes:
        position: How often the tape has been emptied.
        filled: The number of calls held.
        length: The number of calls that fit.
    """

    def __init__(self, env_spec: EnvSpec, clock: Autoreset, reward_dtype: DTypeLike) -> None:
        require_spec(env_spec)
        if np.dtype(reward_dtype).kind != "f":
            raise TypeError(f"reward_dtype must be a float dtype, but is {np.dtype(reward_dtype)}.")
        self.env_spec, self.clock = env_spec, clock
        strays: Strays = "refuse" if env_spec.strict_bounds else "warn"
        inlet = functools.partial(Inlet, clock=clock, strays=strays)
        self.observations = inlet("observations", env_spec._observation_leaves)
        self.actions = inlet("actions", env_spec._action_leaves)
        self._reward = inlet("rewards", make_leaf("reward", reward_dtype, -np.inf, np.inf, "fiub"))
        self._flags = {name: inlet(name, _FLAG) for name in ("terminated", "truncated", "mask")}
        self._usual_shape = (clock.num_envs,) if clock.device is None else None
        self.omissions = {
            name: Omissions(name) for name in ("env_infos", "agent_infos", "episode_infos")
        }
        self._envs = to_device(np.arange(clock.num_envs), clock.device)
        self._seen = self.observations.allocate(1, clock.num_envs)
        self._started = False
        self.position = self.filled = self.length = 0

    def rewind(self, length: int) -> None:
        """Empty the tape, to hold `length` calls that go on from the latest observations."""
        latest = [x[self.filled] for x in self._seen]
        self.position, self.filled, self._num_finals = self.position + 1, 0, 0
        envs, device = self.clock.num_envs, self.clock.device
        if length != self.length:
            self.length = 0
            self._seen = self.observations.allocate(length + 1, envs)
            self._taken = self.actions.allocate(length, envs)
            (self._rewards,) = self._reward.allocate(length, envs)
            self._finals = self.observations.allocate(0)
            self.length = length
        for seen, x in zip(self._seen, latest, strict=True):
            seen[0] = x
        flags = arrays.zeros_on((3, length, envs), bool, device)
        self._skipped, self._terminated, self._ended = flags
        self._from_reset = self.clock.fresh
        self._env_infos = InfoTable(length * envs, self.omissions["env_infos"], device)
        self._agent_infos = InfoTable(length * envs, self.omissions["agent_infos"], device)

    def cut_by(self, mask: Array | None) -> Array:
        """The environments whose run on the tape a reset of those in `mask` would cut short."""
        running = ~(self.clock.pending | self.clock.fresh) & (self.filled > 0)
        return nonzero(running if mask is None else running & self._flag("mask", mask))

    def reset(self, observations: Nest, mask: Array | None = None) -> Array:
        """Take the first observations of the environments in `mask`, or of all. Returns which."""
        if mask is not None and not self._started:
            raise RuntimeError("The first reset must be of all the environments, with no mask.")
        if mask is None:
            self.clock.calls = 0
        else:
            mask = self._flag("mask", mask)
        envs = self._envs if mask is None else nonzero(mask)
        received = self.observations.receive(observations, envs, reset=True)
        for seen, x in zip(self._seen, received, strict=True):
            put(seen[self.filled], envs, x)
        mask = self.clock.reset(mask)
        if not self.filled:
            self._from_reset = self.clock.fresh
        self._started = True
        return mask

    def act(self, actions: Nest) -> list[Array]:
        """Take the actions of the next call. Returns views of them as they are stored."""
        if not self._started:
            raise RuntimeError(
                "There is no first observation yet: a reset must come before a step."
            )
        self.clock.check_ready()
        try:
            received = self.actions.receive(actions)
        except BatchError as error:
            # The pairs that the policies of garage and Stable-Baselines3 return.
            paired = type(actions) is tuple and len(actions) == 2
            if paired and type(self.actions.specs) is not tuple:
                error.args = (f"{error} An action and its info go in a PolicyStep, not a tuple.",)
            raise
        for i, x in enumerate(received):
            received[i] = row = self._taken[i][self.filled]
            row[...] = x
        return received

    def observe(self, outcome: tuple[Any, ...], agent_infos: Any) -> Call:
        """Take what `env.step` returned for those actions, which completes the call."""
        observations, rewards, terminated, truncated, infos = outcome
        t, clock = self.filled, self.clock
        if clock.single:
            infos, agent_infos = infos and [infos], agent_infos and [agent_infos]
        received = self.observations.receive(observations)
        for i, x in enumerate(received):
            self._seen[i][t + 1] = x
        (self._rewards[t],) = self._reward.receive(rewards)
        call = clock.read(
            self._flag("terminated", terminated),
            None if truncated is None else self._flag("truncated", truncated),
            infos,
        )
        num_finals = self._num_finals
        if len(call.ends):
            for envs, final in call.finals:
                num_finals = self._keep_finals(self.observations.receive(final, envs), num_finals)
            if not call.finals:
                num_finals = self._keep_finals([take(x, call.ends) for x in received], num_finals)
            self._terminated[t] = call.terminated
            self._ended[t] = call.ended
        if call.any_fresh:
            self._skipped[t] = call.skipped
        if call.infos or call.final_infos is not None or agent_infos:
            rows = self._envs + t * clock.num_envs
            if call.infos:
                self._env_infos.write(rows, call.infos, ~call.fresh if call.any_fresh else None)
            if call.final_infos is not None and len(call.ends):
                self._env_infos.write(rows, call.final_infos, call.ended)
            if agent_infos:
                self._agent_infos.write(rows, agent_infos)
        clock.advance(call)
        self.filled, self._num_finals = t + 1, num_finals
        return call

    def _flag(self, name: str, value: Any) -> Array:
        if type(value) is np.ndarray and value.dtype is _BOOL and value.shape == self._usual_shape:
            return value
        (x,) = self._flags[name].receive(value)
        return x.astype(bool) if type(x) is np.ndarray else x != 0

    def _keep_finals(self, part: list[Array], start: int) -> int:
        stop = start
        for i, x in enumerate(part):
            stop = start + len(x)
            if stop > len(self._finals[i]):
                self._finals[i] = arrays.grown(self._finals[i], stop + stop // 2)
            self._finals[i][start:stop] = x
        return stop

    def snapshot(self) -> SegmentBatch[Any, Any, Any]:
        """A copy of the calls that are held."""
        t, envs = self.filled, self.clock.num_envs
        valids, step_types = self._valids_and_types()
        # The finals came in time order, and a segment has them by environment.
        ends = nonzero(self._ended[:t])
        order = library(ends).argsort(ends % envs * t + ends // envs)
        rewards = _by_environment(self._rewards[:t])
        rewards[~valids] = 0

        def arrange(column: Array) -> Array:
            return _by_environment(column[: t * envs].reshape(t, envs, *column.shape[1:]))

        seen, taken = self.observations.nest, self.actions.nest
        fields = {
            "observations": seen([_finished(_by_environment(x[: t + 1])) for x in self._seen]),
            "final_observations": seen([_finished(take(x, order)) for x in self._finals]),
            "actions": taken([_finished(_by_environment(x[:t])) for x in self._taken]),
            "rewards": rewards,
            "step_types": step_types,
            "valids": valids,
            "from_reset": self._from_reset | False,
            "env_infos": self._env_infos.read(arrange, valids),
            "agent_infos": self._agent_infos.read(arrange, valids),
        }
        return trusted(SegmentBatch, self.env_spec, fields)

    def _valids_and_types(self) -> tuple[Array, Array]:
        skipped, terminated, ended = (
            x[: self.filled] for x in (self._skipped, self._terminated, self._ended)
        )
        first = library(ended).concatenate([self._from_reset[None], ended | skipped])[:-1]
        types = types_of(terminated, ended, first & ~skipped)
        return _by_environment(~skipped), _by_environment(types)


def _by_environment(x: Array) -> Array:
    """A new [N, T, ...] array from a [T, N, ...] one."""
    if is_tensor(x):
        return x.swapaxes(0, 1).clone(memory_format=library(x).contiguous_format)
    swapped = np.empty((x.shape[1], x.shape[0], *x.shape[2:]), x.dtype)
    opaque_rows(swapped, 2)[...] = opaque_rows(x, 2).swapaxes(0, 1)
    return swapped


def opaque_rows(x: Array, leading: int) -> Array:
    """A view of a C-ordered array with each row as one item, which numpy moves much faster."""
    size = math.prod(x.shape[leading:])
    if size < 2:
        return x
    return x.reshape(*x.shape[:leading], size).view((np.void, size * x.itemsize))[..., 0]


def _finished(x: Array) -> Array:
    return x.astype(str) if x.dtype == object else x
