"""What one call of `step` means in each autoreset mode. Nothing else in the package decides it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from garage_batches.core.arrays import Array, library, nonzero, to_device
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest

_FINAL_KEYS = frozenset({"final_obs", "_final_obs", "final_info", "_final_info"})
_ADVICE = "Its autoreset mode is probably SAME_STEP, and must be declared so."
_OLDER_KEYS = frozenset({"terminal_observation", "TimeLimit.truncated"})


class Call(NamedTuple):
    """The meaning of one call, for N environments.

    Attributes:
        skipped: True where the call only reset the environment, and so was no step.
        terminated: True where an episode terminated.
        ended: True where an episode terminated or was truncated.
        ends: The indices where `ended` is true.
        fresh: True where the returned observation and `infos` are those of a reset.
        any_fresh: Whether that is anywhere.
        finals: The final observations, where they are not the returned ones. Each is an index
            and that environment's observation, or indices and the observations of all N.
        infos: A dict of arrays, or a dict per environment.
        final_infos: Likewise, the step's infos where `infos` are a reset's.
    """

    skipped: Array
    terminated: Array
    ended: Array
    ends: Array
    fresh: Array
    any_fresh: bool
    finals: Sequence[tuple[Any, Nest]]
    infos: Any
    final_infos: Any


class Autoreset:
    """Follows N environments through their steps and resets.

    Attributes:
        single: Whether the values are those of a single environment, which has no batch axis.
        pending: True where an episode has ended and no reset has followed.
        fresh: True where the latest observation is that of a reset.
        calls: The number of calls of `step` since all were reset.
    """

    def __init__(self, num_envs: int, mode: AutoresetMode | str, device: Any = None) -> None:
        self.num_envs = num_envs
        self.mode = AutoresetMode(mode)
        self.device = device
        self.single = False
        self.calls = 0
        # `pending` is this very array whenever it is all false, which saves looking through it.
        self._nobody = to_device(np.zeros(num_envs, bool), device)
        self.pending = self.fresh = self._nobody
        self._count = library(self._nobody).count_nonzero
        self._obeys_masks = self._reset_clears_pending = True

    @classmethod
    def of(cls, env: Any) -> Self:
        """For a gymnasium environment. A single one is a vector of one that never resets itself."""
        if isinstance(env, gymnasium.Env):
            self = cls(1, AutoresetMode.DISABLED)
            self.single = True
            return self
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"env must be a gymnasium Env or VectorEnv, but is of type {type(env).__name__}. "
                "SegmentBuilder takes the steps of other vector environments."
            )
        # Older gymnasium shares the metadata between vector environments of one class.
        own = getattr(env.unwrapped, "autoreset_mode", None)
        self = cls(env.num_envs, own or env.metadata.get("autoreset_mode", "NextStep"))
        self._obeys_masks = own is not None or self.mode is AutoresetMode.DISABLED
        # Without shared memory, a worker that was reset after an end resets again on its next call.
        self._reset_clears_pending = (
            getattr(env.unwrapped, "shared_memory", True)
            or self.mode is not AutoresetMode.NEXT_STEP
            or tuple(map(int, gymnasium.__version__.split(".")[:2])) > (1, 4)
        )
        return self

    def mask_in(self, options: Mapping[str, Any] | None) -> Array | None:
        """The environments that `reset(options=options)` is about to reset, or None for all."""
        mask = options.get("reset_mask") if options and not self.single else None
        if mask is not None and not self._obeys_masks:
            raise ValueError(
                "This vector environment resets itself and may ignore reset_mask, which would "
                "join two episodes into one. Reset all its environments, or use SyncVectorEnv."
            )
        return mask

    def reset(self, mask: Array | None) -> Array:
        """Note a reset of the environments in `mask`, or of all, and return where it took."""
        if mask is None:
            mask, self.calls = ~self._nobody, 0
        if self._reset_clears_pending:
            waiting = self.pending & ~mask
            self.pending = waiting if self._count(waiting) else self._nobody
        self.fresh = (self.fresh | mask) & ~self.pending
        return mask & ~self.pending

    def awaits_reset(self) -> bool:
        """Whether an environment has ended that does not reset itself."""
        return self.pending is not self._nobody and self.mode is AutoresetMode.DISABLED

    def check_ready(self) -> None:
        """Refuse to step an environment that has ended and does not reset itself."""
        if self.awaits_reset():
            raise self._fault(self.pending, "has ended, and must be reset before its next step.")

    def read(self, terminated: Array, truncated: Array | None, infos: Any) -> Call:
        """Interpret a call, changing nothing. Without `truncated`, it is in the older style."""
        if truncated is None:
            return self._read_older(terminated, infos)
        skipped, ended = self.pending, terminated | truncated
        ends = ended.nonzero()[0] if self.device is None else nonzero(ended)
        resets = skipped is not self._nobody
        if len(ends):
            if self.mode is AutoresetMode.SAME_STEP:
                return self._read_same_step(terminated, ended, ends, infos)
            if resets and self._count(ended & skipped):
                raise self._fault(ended & skipped, f"ends in a call that only resets it. {_ADVICE}")
            if infos and isinstance(infos, Mapping) and "final_obs" in infos:
                raise self._fault(ended, f"reports 'final_obs'. {_ADVICE}")
        return Call(skipped, terminated, ended, ends, skipped, resets, (), infos, None)

    def _read_same_step(self, terminated: Array, ended: Array, ends: Array, infos: Any) -> Call:
        finals, final_infos = (
            infos.get(key) if isinstance(infos, Mapping) else _column(infos, key)
            for key in ("final_obs", "final_info")
        )
        finals = self._finals(finals, ends, "final_obs")
        infos = _without(infos, _FINAL_KEYS)
        return Call(self._nobody, terminated, ended, ends, ended, True, finals, infos, final_infos)

    def _read_older(self, dones: Array, infos: Any) -> Call:
        if not isinstance(infos, (list, tuple)) or len(infos) != self.num_envs:
            message = f"With truncated=None, infos must be a list of {self.num_envs} dicts."
            raise BatchError(message, "infos")
        limited = to_device(np.array(_column(infos, "TimeLimit.truncated"), bool), self.device)
        ended, ends = dones | False, nonzero(dones)  # a copy, since it outlives the call
        finals = self._finals(_column(infos, "terminal_observation"), ends, "terminal_observation")
        infos = _without(infos, _OLDER_KEYS)
        flags = self._nobody, ended & ~limited, ended, ends
        return Call(*flags, ended, len(ends) > 0, finals, infos, infos)

    def _finals(self, reported: Any, envs: Array, key: str) -> list[tuple[Any, Nest]]:
        boxed = isinstance(reported, list) or str(getattr(reported, "dtype", "")) == "object"
        if reported is not None and not boxed:
            return [(envs, reported)]
        for env in envs.tolist():
            if reported is None or env >= len(reported) or reported[env] is None:
                raise BatchError(
                    f"At step {self.calls}, environment {env} ended and was reset, but infos has "
                    f"no {key!r} for it, so its final observation is lost.",
                    "final_observations",
                    row=env,
                )
        return [(env, reported[env]) for env in envs.tolist()]

    def advance(self, call: Call) -> None:
        """Move on past a call that `read` interpreted."""
        self.pending = call.ended if len(call.ends) and not call.finals else self._nobody
        self.fresh = call.fresh
        self.calls += 1

    def _fault(self, mask: Array, text: str) -> BatchError:
        env = int(nonzero(mask)[0])
        return BatchError(f"At step {self.calls}, environment {env} {text}", row=env)


def _column(infos: Sequence[Mapping[str, Any]] | None, key: str) -> list[Any]:
    return [info.get(key) for info in infos or ()]


def _without(infos: Any, keys: frozenset[str]) -> Any:
    if isinstance(infos, Mapping):
        return {key: value for key, value in infos.items() if key not in keys}
    return [_without(info, keys) for info in infos]
