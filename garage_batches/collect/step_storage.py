"""The arrays that hold T steps of N environments until they become a segment."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from garage_batches.batches.segments import SegmentBatch
from garage_batches.collect.autoreset import Call, Mask
from garage_batches.collect.info_buffer import InfoBuffer
from garage_batches.collect.info_keys import InfoKeys
from garage_batches.collect.step_field import StepField
from garage_batches.core import arrays
from garage_batches.core.arrays import (
    Array,
    Rows,
    is_tensor,
    library,
    merge_leading,
    nonzero,
    put,
    take,
)
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath
from garage_batches.core.schema import trusted
from garage_batches.core.step_type import types_of
from garage_batches.core.transfer import hand_over
from garage_batches.core.unknown import FINALS, FLAGS_FIELD, KNOWN, Flag


class StepLayout(NamedTuple):
    """What stays the same from one segment to the next."""

    env_spec: EnvSpec
    num_envs: int
    device: Any
    observations: StepField
    actions: StepField
    rewards: StepField
    info_keys: dict[str, InfoKeys]


class StepStorage:
    """Time-major arrays for `length` vector steps. The flags are always on the host.

    It goes on from the latest observations of the storage `after`, and takes over its arrays if
    they are of the right length. That one stays whole until a step is written to this one.

    Attributes:
        position: How many storages came before this one.
        filled: The number of vector steps held. Later rows may hold anything but flags and infos.
        from_reset: True where the first observation is that of a reset.
        has_boundaries: Whether an episode may have ended, or been reset by a step.
        infos: By field, with a row for each step and environment. Episode infos have one for each
            observation instead, where that is a reset's.
    """

    observations: list[Array]
    actions: list[Array]
    rewards: Array
    _finals: list[Array]

    def __init__(
        self, fields: StepLayout, length: int, from_reset: Mask, after: "StepStorage | None" = None
    ) -> None:
        envs, device = fields.num_envs, fields.device
        self._fields, self.length, self.from_reset = fields, length, from_reset
        self.position: int = after.position + 1 if after else 0
        self.filled = self.num_finals = 0
        self.has_boundaries = self._has_infos = self._any_missing = False
        self._first = fields.observations.allocate(envs)
        if after and after.length == length:
            self.observations, self.actions = after.observations, after.actions
            self.rewards, self._finals = after.rewards, after._finals
        else:
            self.observations = fields.observations.allocate(length + 1, envs)
            self.actions = fields.actions.allocate(length, envs)
            (self.rewards,) = fields.rewards.allocate(length, envs)
            self._finals = fields.observations.allocate(0)
        flags = np.zeros((4, length, envs), bool)  # indexed, as unpacking an array is slower
        self._skipped, self._terminated = flags[0], flags[1]
        self._ended, self._missing = flags[2], flags[3]
        self.infos = {
            name: InfoBuffer((length + (name == "episode_infos")) * envs, keys, device)
            for name, keys in fields.info_keys.items()
        }
        if after:
            self.follow(after, from_reset)

    def follow(self, after: "StepStorage", from_reset: Mask) -> None:
        """Empty it, to go on from another's latest observations. Doing so twice does no harm."""
        if self.has_boundaries:
            self._erase_flags(slice(self.filled))
        if self._has_infos:
            envs = self._fields.num_envs
            for name, infos in self.infos.items():
                infos.erase(slice(0, (self.filled + (name == "episode_infos")) * envs))
        self.has_boundaries = self._has_infos = self._any_missing = False
        self.filled, self.num_finals, self.from_reset = 0, 0, from_reset
        for first, x in zip(self._first, after.latest(), strict=True):
            first[...] = x
        if after._has_infos and after.infos["episode_infos"] and from_reset.any():
            self.write_reset_infos(0, after.latest_reset_infos(), from_reset)

    def latest(self) -> list[Array]:
        """Views of the observations that the next step starts from."""
        return [x[self.filled] for x in self.observations] if self.filled else self._first

    def count_ends(self) -> Rows:
        """How many episodes of each environment have ended here."""
        envs = self._fields.num_envs
        return np.bincount(nonzero(self._ended[: self.filled]) % envs, minlength=envs)

    def write_finals(self, observations: list[Array], rows: Rows) -> None:
        """Add these rows to the final observations of the next step."""
        start, stop = self.num_finals, self.num_finals + len(rows)
        for i, x in enumerate(observations):
            if stop > len(self._finals[i]):
                self._finals[i] = arrays.grown(self._finals[i], stop + stop // 2)
            self._finals[i][start:stop] = take(x, rows)
        self.num_finals = stop

    def replace_finals(self, positions: Rows, observations: list[Array]) -> None:
        """Write over some of the final observations."""
        for finals, x in zip(self._finals, observations, strict=True):
            put(finals, positions, x)

    def write_flags_and_infos(self, call: Call, agent_infos: Any) -> None:
        """Write those of the next step."""
        t = self.filled
        if len(call.ends) or call.any_fresh:
            self.has_boundaries = True
            self._terminated[t], self._ended[t] = call.terminated, call.ended
            self._skipped[t] = call.skipped
        if call.missing:
            self._missing[t, call.missing] = self._any_missing = True
        if call.infos or call.ending_infos or agent_infos:
            rows, env_infos, self._has_infos = self._rows_of(t), self.infos["env_infos"], True
            if call.infos:
                env_infos.write(rows, call.infos, ~call.fresh if call.any_fresh else None)
            for infos in call.ending_infos:
                env_infos.write(rows, infos, call.ended)
            if agent_infos:
                self.infos["agent_infos"].write(rows, agent_infos)

    def write_reset_infos(self, t: int, infos: Any, mask: Mask | None) -> None:
        """Replace those of the observations after `t` steps, where `mask` is true."""
        rows, episode_infos, self._has_infos = self._rows_of(t), self.infos["episode_infos"], True
        episode_infos.erase(rows if mask is None else rows[mask])
        if infos:
            episode_infos.write(rows, infos, mask)

    def latest_reset_infos(self) -> dict[str, Any]:
        """Those of the observations that the next step starts from."""
        rows = self._rows_of(self.filled)
        return self.infos["episode_infos"].read(lambda x: take(x, rows))

    def erase_unfinished(self) -> None:
        """Undo what was written for a step that does not count."""
        t = self.filled
        if t < self.length:
            self._erase_flags(t)
            for name, infos in self.infos.items():
                infos.erase(self._rows_of(t + (name == "episode_infos")))
            self.num_finals = int(np.count_nonzero(self._ended))

    def _erase_flags(self, t: int | slice) -> None:
        self._skipped[t] = self._terminated[t] = self._ended[t] = self._missing[t] = False

    def _rows_of(self, t: int) -> Rows:
        envs = self._fields.num_envs
        return np.arange(t * envs, (t + 1) * envs)

    def to_segment(self) -> SegmentBatch[Any, Any, Any]:
        """A copy of the steps that are held. On a device, the host does not wait for it."""
        t, (env_spec, envs, device, seen, taken, *_) = self.filled, self._fields
        valids, step_types = map(_by_environment, self.flags()[:2])
        # The finals came in time order, and a segment has them by environment.
        when, env = np.divmod(nonzero(self._ended[:t]), envs)
        order = np.argsort(env * t + when)
        rewards = _by_environment(self.rewards[:t])
        put(merge_leading(rewards), nonzero(~valids), arrays.zeros((1,), rewards))
        for x, first in zip(self.observations, self._first, strict=True):
            x[0] = first

        def arrange(x: Array) -> Array:
            return _by_environment(x[: t * envs].reshape(t, envs, *x.shape[1:]))

        observations = [_by_environment(x[: t + 1]) for x in self.observations]
        fields = {
            "observations": seen.nest(list(map(as_text, observations))),
            "final_observations": seen.nest([as_text(take(x, order)) for x in self._finals]),
            "actions": taken.nest([as_text(_by_environment(x[:t])) for x in self.actions]),
            "rewards": rewards,
            "step_types": step_types,
            "valids": valids,
            "from_reset": self.from_reset.copy(),
            "env_infos": self.infos["env_infos"].read(arrange, valids),
            "agent_infos": self.infos["agent_infos"].read(arrange, valids),
        }
        unknown = KNOWN
        if (missing := self.missing_finals()) is not None:
            fields[FLAGS_FIELD] = np.where(missing[when, env][order], Flag.FINAL, 0).astype(
                np.int32
            )
            unknown = frozenset([FINALS]) if (missing & ~self._terminated[:t]).any() else KNOWN
        if device is None:
            return trusted(SegmentBatch, env_spec, fields, unknown)
        return hand_over(SegmentBatch, env_spec, fields, device, unknown)

    def missing_finals(self) -> Mask | None:
        """[T, N], true at each end that has no final observation. None if there is no such end."""
        missing: Mask = self._missing
        return missing[: self.filled] if self._any_missing and missing.any() else None

    def flags(self) -> tuple[Mask, Array, Mask]:
        """[T, N] each: where there is a step, its type, and whether it is taken from a reset."""
        t = self.filled
        skipped, ended = self._skipped[:t], self._ended[:t]
        valids = ~skipped
        first = np.concatenate([self.from_reset[None], ended | skipped])[:-1] & valids
        if not self.num_finals:
            return valids, (~first).view(np.int8), first  # FIRST is 0, and MID is 1
        return valids, types_of(self._terminated[:t], ended, first), first

    def to_steps(self) -> dict[KeyPath, Array]:
        """Views of the steps in T * N rows, by field and key path. Only valid rows mean anything.

        The "final_observations" replace the "next_observations" of the steps that end an episode.
        """
        for x, first in zip(self.observations, self._first, strict=True):
            x[0] = first
        finals = zip(self._fields.observations.keys, self._finals, strict=True)
        return self._steps | {
            ("final_observations", *key[1:]): x[: self.num_finals] for key, x in finals
        }

    @functools.cached_property
    def _steps(self) -> dict[KeyPath, Array]:
        fields, steps = self._fields, {}
        for key, x in zip(fields.observations.keys, self.observations, strict=True):
            steps[key] = merge_leading(x)
            steps["next_observations", *key[1:]] = merge_leading(x[1:])
        steps.update(zip(fields.actions.keys, map(merge_leading, self.actions), strict=True))
        return steps | {("rewards",): merge_leading(self.rewards)}

    @functools.cached_property
    def first_call(self) -> dict[KeyPath, Array]:
        """Views of what the first step was given, by field and key path."""
        fields = self._fields
        keys = *fields.observations.keys, *fields.actions.keys, *fields.rewards.keys
        rows = *(x[1] for x in self.observations), *(x[0] for x in self.actions), self.rewards[0]
        return dict(zip(keys, rows, strict=True))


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
    if size < 2 or x.dtype.hasobject:
        return x
    return x.reshape(*x.shape[:leading], size).view((np.void, size * x.itemsize))[..., 0]


def as_text(x: Array) -> Array:
    """Objects as numpy's strings, unless one ends in NUL, which those would drop."""
    if x.dtype != object or any(text.endswith("\0") for text in x.flat):
        return x
    return x.astype(str)
