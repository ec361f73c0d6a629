"""What one call of `step` means in each autoreset mode. Nothing else in the package decides it."""

import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any, Self

import attrs
import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import TimeLimit
from numpy.typing import NDArray

from garage_batches.collect import final_infos
from garage_batches.collect.final_infos import TIME_LIMIT, Finals
from garage_batches.core.arrays import Array, Rows, is_tensor, to_host
from garage_batches.core.env_spec import layers_of
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, leaves

Mask = NDArray[np.bool_]
"""A bool for each environment, on the host."""

_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
_DISABLED = AutoresetMode.DISABLED
_LEARNED = ("declared", "assumed_a_reset")
_WRONG_MODE = "Its autoreset_mode is probably SAME_STEP, and must be declared so."
_NO_MODE = (
    "Declare autoreset_mode, as an argument of SegmentBuilder or TrajectoryBuffer or else in the "
    "environment's metadata: NEXT_STEP if the call after an end only resets, or SAME_STEP if the "
    "ending call does."
)


@attrs.define(eq=False)  # which is quicker to make and read than a NamedTuple
class Call:
    """The meaning of one vector step: a call of `step` for N environments.

    Attributes:
        terminated: True where an episode terminated.
        ended: True where an episode terminated or was truncated.
        ends: The indices where `ended` is true.
        skipped: True where the call only reset the environment, and so was no step.
        pending: True where an episode ended, and its reset is still to come.
        fresh: True where the returned observation is that of a reset.
        any_fresh: Whether that is anywhere.
        infos: The step's infos, except where `fresh`. A dict of arrays, or a dict per environment.
        reset_infos: Likewise, the reset's infos where `fresh`.
        ending_infos: Each of these has more of the step's infos, where `ended`.
        finals: The final observations, unless they are the returned ones.
        final_key: The info key that they came from.
        missing: The environments that ended and were reset, and have no final observation.
        mixed_keys: Those of `reset_infos` that are taken for the ending step's.
    """

    terminated: Mask
    ended: Mask
    ends: Rows
    skipped: Mask
    pending: Mask
    fresh: Mask
    any_fresh: bool
    infos: Any
    reset_infos: Any
    ending_infos: Sequence[Any] = ()
    finals: Finals = ()
    final_key: str | None = None
    missing: Sequence[int] = ()
    mixed_keys: Set[str] = frozenset()


class Autoreset:
    """Follows N environments through their steps and resets.

    With no mode declared it is NEXT_STEP, or SAME_STEP if the first end shows that. A later call
    that casts doubt on NEXT_STEP is refused, as is an end among tensors that shows neither.

    Attributes:
        single: Whether the values are those of a single environment, which has no batch axis.
        pending: True where an episode has ended and no reset has followed.
        fresh: True where the latest observation is that of a reset.
        calls: The number of calls of `step` since all were reset.
        plain: What `read` gives for every call that has no end, reset or info.
    """

    def __init__(self, num_envs: int, mode: AutoresetMode | str | None) -> None:
        self.num_envs = num_envs
        self.mode = _NEXT_STEP if mode is None else AutoresetMode(mode)
        self.single = False
        self.calls = 0
        # `pending` is this very array whenever it is all false, which saves looking through it.
        nobody = self._nobody = np.zeros(num_envs, bool)
        self.pending = self.fresh = nobody
        self.plain = Call(nobody, nobody, np.arange(0), nobody, nobody, nobody, False, None, None)
        self._no_flags, self._declared = nobody.tobytes(), mode is not None
        self._obeys_masks = self._reset_clears_pending = True
        self._assumed_a_reset = False
        self._resetting_again = nobody

    @classmethod
    def of(cls, env: Any) -> Self:
        """For a gymnasium environment. A single one is a vector of one."""
        if isinstance(env, VectorEnv):  # first, because envpool's are of both kinds
            return cls._of_vector(env)
        if not isinstance(env, gymnasium.Env):
            remedy = (
                "For PettingZoo, pass garage_batches.pettingzoo.JointEnv(env)."
                if hasattr(env, "possible_agents")
                else "SegmentBuilder takes the steps of other vector environments."
            )
            raise TypeError(
                f"env must be a gymnasium Env or VectorEnv, but is of type {type(env).__name__}. "
                + remedy
            )
        # An Autoreset wrapper does not see the ends that a time limit outside it makes.
        outer = itertools.takewhile(lambda x: not isinstance(x, TimeLimit), layers_of(env))
        resets_itself = any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in outer)
        self = cls(1, _NEXT_STEP if resets_itself else _DISABLED)
        self.single, self._declared = True, resets_itself
        return self

    @classmethod
    def _of_vector(cls, env: Any) -> Self:
        # Older gymnasium shares the metadata between vector environments of one class.
        own = getattr(env.unwrapped, "autoreset_mode", None)
        self = cls(env.num_envs, own or env.metadata.get("autoreset_mode"))
        self._obeys_masks = own is not None or self.mode is _DISABLED
        # Without shared memory, a worker that was reset after an end resets again on its next call.
        shares_memory = getattr(env.unwrapped, "shared_memory", True)
        self._reset_clears_pending = shares_memory or self.mode is not _NEXT_STEP
        return self

    def settings(self) -> dict[str, Any]:
        """What it has been told or has learned, as JSON. `pending` and `fresh` are apart."""
        learned = {name: getattr(self, f"_{name}") for name in _LEARNED}
        return {"mode": self.mode.value, "calls": self.calls, **learned}

    def restore(self, settings: dict[str, Any]) -> None:
        """Take over another's `settings()`."""
        self.mode, self.calls = AutoresetMode(settings["mode"]), int(settings["calls"])
        for name in _LEARNED:
            setattr(self, f"_{name}", bool(settings[name]))

    def mask_in(self, options: dict[str, Any] | None) -> Any:
        """The environments that `reset(options=options)` is about to reset, or None for all."""
        mask = options.get("reset_mask") if options and not self.single else None
        if mask is not None and not self._obeys_masks:
            raise ValueError(
                "This vector environment resets itself and may ignore reset_mask, which would "
                "join two episodes into one. Reset all its environments, or use SyncVectorEnv."
            )
        return mask

    def reset(self, mask: Mask | None) -> Mask:
        """Note a reset of the environments in `mask`, or of all, and return where it took."""
        if mask is None:
            mask, self.calls = ~self._nobody, 0
        if self._reset_clears_pending:
            self.pending = self.canonical_mask(self.pending & ~mask)
        else:
            self._resetting_again = self.pending & mask
        self.fresh = (self.fresh | mask) & ~self.pending
        taken: Mask = mask & ~self.pending
        return taken

    def follow(self, other: "Autoreset") -> None:
        """Before a reset, learn from the last to use the environments which will reset twice."""
        if not self._reset_clears_pending and other.num_envs == self.num_envs:
            self.pending = self.canonical_mask(other.pending)

    def canonical_mask(self, mask: Mask) -> Mask:
        """Return the shared all-false mask if none is set."""
        return mask if np.count_nonzero(mask) else self._nobody

    def running(self) -> Mask:
        """True where an episode has taken a step and has not ended."""
        running: Mask = ~(self.pending | self.fresh)
        return running

    def check_ready(self) -> None:
        """Refuse to step an environment that has ended and does not reset itself."""
        if self.pending is not self._nobody and self.mode is _DISABLED:
            raise self._error(self.pending, "has ended, and must be reset before its next step.")

    def read(
        self,
        rewards: Array,
        terminated: Mask,
        truncated: Mask | None,
        infos: Any,
        differ: Callable[[Finals], bool] | None,
        observations: Nest,
    ) -> Call:
        """Interpret a call, without moving past it. With no `truncated`, it is in the older style.

        `differ` says whether final observations in `infos` are other than `observations`.
        """
        if truncated is None:
            return self._read_older(terminated, infos)
        skipped = self.pending
        resets = skipped is not self._nobody
        # Comparing bytes is several times quicker than numpy on a few flags.
        if terminated.tobytes() == self._no_flags == truncated.tobytes():
            if not (resets or infos):
                return self.plain
            ended, ends = self._nobody, self.plain.ends
        else:
            ended = terminated | truncated
            ends = ended.nonzero()[0]
        if self.mode is not _SAME_STEP and len(ends):
            reported = differ and self._check_finals(ended, ends, infos, differ)
            assumed = self.mode is _NEXT_STEP and not (self._declared or reported)
            if assumed and any(is_tensor(x) for _, x in leaves(observations)):
                # Simulators that give tensors often reset within the call, and report nothing.
                found = "ends with no final observation in infos, and may have been reset already."
                raise self._error(ended, f"{found} {_NO_MODE}")
        if self.mode is not _SAME_STEP and resets:
            self._check_resets(rewards, ended, ends)
        if self.mode is _SAME_STEP:
            return self._read_same_step(terminated, ended, ends, infos)
        pending = ended if len(ends) else self._nobody
        return Call(terminated, ended, ends, skipped, pending, skipped, resets, infos, infos)

    def advance(self, call: Call) -> None:
        """Move on past a call that `read` interpreted."""
        self.pending, self.fresh, self.calls = call.pending, call.fresh, self.calls + 1

    def _check_finals(
        self, ended: Mask, ends: Rows, infos: Any, differ: Callable[[Finals], bool]
    ) -> bool:
        """Whether a final observation is reported. One that was not returned shows a reset."""
        key = final_infos.final_key(infos)
        if key is None:
            return False
        finals, _ = final_infos.finals_in(infos, key, ends)
        try:
            if not differ(finals):
                return bool(finals)
        except BatchError as error:
            error.add_note(f"The value is that of infos[{key!r}], taken for a final observation.")
            raise
        if self._declared:
            found = f"reports {key!r}, which is not the observation that the call returned."
            raise self._error(ended, f"{found} {_WRONG_MODE}")
        if self._assumed_a_reset:
            found = "was reset within the ending call, so earlier steps were mistaken for resets."
            raise self._error(ended, f"{found} {_NO_MODE}")
        self.mode = _SAME_STEP
        return True

    def _check_resets(self, rewards: Array, ended: Mask, ends: Rows) -> None:
        """A step that only resets should not end an episode, or return a reward unless wrapped."""
        if len(ends) and np.count_nonzero(ending := ended & self.pending):
            advice = _WRONG_MODE if self._declared else _NO_MODE
            raise self._error(ending, f"ends in a call that only resets it. {advice}")
        if not self._declared:
            self._refuse_rewards(rewards, self.pending, _NO_MODE)
            self._assumed_a_reset = True
        elif self._resetting_again is not self._nobody:
            again, self._resetting_again = self._resetting_again & self.pending, self._nobody
            advice = "Make the AsyncVectorEnv with shared_memory=True, so that it resets only once."
            self._refuse_rewards(rewards, again, advice)

    def _refuse_rewards(self, rewards: Array, resetting: Mask, advice: str) -> None:
        nonzero = (to_host(rewards) != 0).reshape(len(resetting), -1).any(1)
        if np.count_nonzero(rewarded := resetting & nonzero):
            found = "pays a reward in the call after an end, which may be a step or only a reset."
            raise self._error(rewarded, f"{found} {advice}")

    def _read_same_step(self, terminated: Mask, ended: Mask, ends: Rows, infos: Any) -> Call:
        masks = terminated, ended, ends, self._nobody, self._nobody, ended
        step_infos = final_infos.without_finals(infos)
        if not len(ends):
            return Call(*masks, False, step_infos, None)
        key = final_infos.final_key(infos)
        finals, missing = final_infos.finals_in(infos, key or "final_obs", ends)
        reset_infos, ending_infos, mixed = final_infos.split_at_reset(infos)
        return Call(
            *masks, True, step_infos, reset_infos, ending_infos, finals, key, missing, mixed
        )

    def _read_older(self, dones: Mask, infos: Any) -> Call:
        if not isinstance(infos, (list, tuple)) or len(infos) != self.num_envs:
            message = f"With truncated=None, infos must be a list of {self.num_envs} dicts."
            raise BatchError(message, "infos")
        limited = np.array(final_infos.values_of(infos, TIME_LIMIT), bool)
        ended, ends = dones.copy(), dones.nonzero()[0]  # a copy, since it outlives the call
        key = final_infos.final_key(infos) or "terminal_observation"
        finals, missing = final_infos.finals_in(infos, key, ends)
        if missing and self.mode is not _SAME_STEP:
            raise BatchError(
                f"At step {self.calls}, environment {missing[0]} ended and was reset, but infos "
                f"has no {key!r} for it. If it reports none, declare autoreset_mode=SAME_STEP, "
                "and its final observations will be marked as missing.",
                "final_observations",
                row=missing[0],
            )
        infos = final_infos.without_finals(infos, TIME_LIMIT)
        masks = ended & ~limited, ended, ends, self._nobody, self._nobody, ended
        return Call(*masks, len(ends) > 0, infos, None, [infos], finals, key, missing)

    def check_limits(self, at_limit: Mask, infos: Any) -> None:
        """Refuse ends at the time limit, in the older style, that do not say if they timed out."""
        unsaid = at_limit & [x is None for x in final_infos.values_of(infos, TIME_LIMIT)]
        if np.count_nonzero(unsaid):
            raise self._error(
                unsaid,
                f"is done at max_episode_length, but its info has no {TIME_LIMIT!r} to say whether "
                "it terminated or timed out. Add that key, or pass both terminated and truncated.",
            )

    def _error(self, mask: Mask, text: str) -> BatchError:
        env = int(mask.argmax())
        return BatchError(f"At step {self.calls}, environment {env} {text}", row=env)
