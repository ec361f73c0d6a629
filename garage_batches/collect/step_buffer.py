"""What every way of collecting writes to: the checked steps of N environments."""

import contextlib
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from garage_batches.collect.autoreset import Autoreset, Call, Mask
from garage_batches.collect.device_checks import Checked, check_on_device
from garage_batches.collect.final_infos import Finals
from garage_batches.collect.info_keys import InfoKeys
from garage_batches.collect.reset_infos import ResetInfos
from garage_batches.collect.step_field import OutOfBounds, StepField
from garage_batches.collect.step_storage import StepLayout, StepStorage
from garage_batches.core.arrays import Array, Rows, put, to_host
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest
from garage_batches.core.spaces import make_leaf, reward_leaf

_BOOL = np.dtype(bool)
_FALSE, _TRUE = np.array([False]), np.array([True])  # a single environment's, never written
_FLAG = make_leaf("bool", _BOOL, False, True, "iub")
_INFOS = ("env_infos", "agent_infos", "episode_infos")
_SEQUENCES = frozenset([list, tuple])
_NO_CONTEXT = contextlib.nullcontext()


def ordinary_tensors(device: Any) -> contextlib.AbstractContextManager[object]:
    """Tensors made under `inference_mode` could not be written, or trained on, outside it."""
    return _NO_CONTEXT if device is None else sys.modules["torch"].inference_mode(False)


def _are_infos(values: Sequence[object]) -> bool:
    return bool(values) and isinstance(values[0], Mapping)


class StepBuffer:
    """Checks each vector step and writes it to `storage`, where it counts only once it is whole.

    So whatever interrupts a step, the storage holds those before it, and can take more.

    Attributes:
        started: Whether there has been a reset.
        resets: If it is set, the storage is given the infos of resets too.
        call_bytes: About the size of one vector step in the storage.
    """

    def __init__(
        self, env_spec: EnvSpec, autoreset: Autoreset, reward_dtype: DTypeLike, device: Any = None
    ) -> None:
        require_spec(env_spec)
        if np.dtype(reward_dtype).kind != "f":
            raise TypeError(f"reward_dtype must be a float dtype, but is {np.dtype(reward_dtype)}.")
        rule: OutOfBounds = "refuse" if env_spec.strict_bounds else "warn"
        field = functools.partial(StepField, autoreset=autoreset, out_of_bounds=rule, device=device)
        self.autoreset, self._device = autoreset, device
        self.observations = field("observations", env_spec._observation_leaves)
        self.actions = field("actions", env_spec._action_leaves)
        self._rewards = field("rewards", reward_leaf(env_spec.reward_shape, np.dtype(reward_dtype)))
        self._flags = {name: field(name, _FLAG) for name in ("terminated", "truncated", "mask")}
        self._flag_shape = None if autoreset.single else (autoreset.num_envs,)
        self.fields = StepLayout(
            env_spec,
            autoreset.num_envs,
            device,
            self.observations,
            self.actions,
            self._rewards,
            {name: InfoKeys(name) for name in _INFOS},
        )
        self.storage = StepStorage(self.fields, 0, autoreset.fresh)
        self.started = False
        self.resets: ResetInfos | None = None
        self._ages: Rows = np.zeros(autoreset.num_envs, np.int64)
        specs = (*self.observations.leaves, *self.actions.leaves, *self._rewards.leaves)
        self.call_bytes: int = autoreset.num_envs * sum(leaf.low.nbytes for leaf in specs)

    def next_storage(self, length: int) -> StepStorage:
        """Empty storage for `length` steps that go on from here, to put in `storage`'s place."""
        return StepStorage(self.fields, length, self.autoreset.fresh, self.storage)

    def cut_by(self, mask: Any) -> Mask:
        """Where a reset of the environments in `mask`, or of all, would cut an episode short."""
        running = self.autoreset.running()
        return running if mask is None else running & self._flag("mask", mask)

    def reset(self, observations: Nest, mask: Any = None, infos: Any = None) -> Mask:
        """Take the first observations of the environments in `mask`, or of all. Returns which."""
        if mask is None:
            envs, self.autoreset.calls = np.arange(self.autoreset.num_envs), 0
        elif self.started:
            mask = self._flag("mask", mask)
            envs = mask.nonzero()[0]
        else:
            raise RuntimeError("The first reset must be of all the environments, with no mask.")
        received = self.observations.receive(observations, envs, reset=True)
        if self._device is not None:
            received = self.observations.on_device(received)
        if self.resets is not None:
            infos = self.resets.of_reset(infos, single=self.autoreset.single)
            self.storage.write_reset_infos(self.storage.filled, infos, mask)
        for latest, x in zip(self.storage.latest(), received, strict=True):
            put(latest, envs, x)
        taken = self.autoreset.reset(mask)
        self._ages[envs] = 0
        if not self.storage.filled:
            self.storage.from_reset = self.autoreset.fresh
        self.started = True
        return taken

    def add(self, actions: Nest, outcome: tuple[Any, ...], agent_infos: Any) -> None:
        """`act` and `observe`, with one wait for a device unless a value needs a closer look."""
        if type(outcome[3]) in _SEQUENCES and outcome[4] is None and _are_infos(outcome[3]):
            outcome = (
                *outcome[:3],
                None,
                outcome[3],
            )  # `step` gave `dones`, and so only four values
        if self._device is None:
            self.act(actions)
            self.observe(outcome, agent_infos)
            return
        with ordinary_tensors(self._device):
            flag = self._flags["mask"]
            checked = check_on_device(self.fields, flag, actions, outcome, agent_infos)
            if checked is not None:
                outcome, agent_infos = checked.outcome, checked.agent_infos
            self.act(actions, checked is not None)
            self.observe(outcome, agent_infos, checked)

    def act(self, actions: Nest, tensors_fit: bool = False) -> None:
        """Take the actions of the next step."""
        if not self.started:
            raise RuntimeError(
                "There is no first observation yet: a reset must come before a step."
            )
        if self.autoreset.pending is not self.autoreset.plain.pending:
            self.autoreset.check_ready()
        try:
            received = self.actions.receive(actions, tensors_fit=tensors_fit)
        except BatchError as error:
            # The pairs that the policies of garage and Stable-Baselines3 return.
            paired = type(actions) is tuple and len(actions) == 2
            if paired and type(self.actions.specs) is not tuple:
                error.args = (f"{error} An action and its info go in a PolicyStep, not a tuple.",)
            raise
        if self._device is not None:
            received = self.actions.on_device(received)
        storage = self.storage
        for i, x in enumerate(received):
            storage.actions[i][storage.filled] = x

    def stored_actions(self) -> Nest:
        """Copies of what `act` stored, in the form that the environment takes."""
        storage = self.storage
        return self.actions.hand_out([x[storage.filled] for x in storage.actions])

    def observe(
        self, outcome: tuple[Any, ...], agent_infos: Any, checked: Checked | None = None
    ) -> Call:
        """Take what `env.step` returned for those actions, which completes the step."""
        observations, rewards, terminated, truncated, infos = outcome
        autoreset, storage, fit = self.autoreset, self.storage, checked is not None
        t = storage.filled
        if autoreset.single:
            infos, agent_infos = infos and [infos], agent_infos and [agent_infos]
        returned = self.observations.receive(observations, tensors_fit=fit)
        (rewards,) = self._rewards.receive(rewards, tensors_fit=fit)
        call = autoreset.read(
            rewards if checked is None else checked.rewarded,
            self._flag("terminated", terminated),
            None if truncated is None else self._flag("truncated", truncated),
            infos,
            functools.partial(self._differ, returned, checked) if infos else None,
            observations,
        )
        ages = self._ages_after(call, infos) if truncated is None else self._ages
        if self._device is not None:
            returned = self.observations.on_device(returned)
            (rewards,) = self._rewards.on_device([rewards])
        for i, x in enumerate(returned):
            storage.observations[i][t + 1] = x
        storage.rewards[t] = rewards
        try:
            if agent_infos or call is not autoreset.plain:
                if call.finals or call.missing:
                    self._write_reported_finals(call, fit)
                elif len(call.ends):
                    storage.write_finals(returned, call.ends)
                storage.write_flags_and_infos(call, agent_infos)
                if self.resets is not None and (infos := self.resets.of_call(call)):
                    storage.write_reset_infos(t + 1, infos, call.fresh)
            # One statement with no call in it, so that Ctrl-C cannot come between its parts.
            autoreset.pending, autoreset.fresh, storage.filled = call.pending, call.fresh, t + 1
        except BaseException:
            storage.erase_unfinished()
            raise
        autoreset.calls += 1
        self._ages = ages
        return call

    def _ages_after(self, call: Call, infos: Any) -> Rows:
        """The steps in each episode after one with only `dones`, whose ends are checked."""
        ages, limit = self._ages + 1, self.fields.env_spec.max_episode_length
        if len(call.ends):
            if limit is not None:
                self.autoreset.check_limits(call.ended & (ages >= limit), infos)
            ages[call.ends] = 0
        return ages

    def _differ(self, returned: list[Array], checked: Checked | None, finals: Finals) -> bool:
        if checked is None or checked.finals_equal is None:
            return self.observations.differ(returned, finals)
        return not all(checked.finals_equal[envs].all() for envs, _ in finals)

    def _write_reported_finals(self, call: Call, tensors_fit: bool) -> None:
        storage, start = self.storage, self.storage.num_finals
        if call.missing:  # the observation that the step was taken from is the placeholder
            storage.write_finals(storage.latest(), call.ends)
        for envs, final in call.finals:
            received = self.observations.receive(final, envs, tensors_fit=tensors_fit)
            if self._device is not None:
                received = self.observations.on_device(received)
            if call.missing:
                storage.replace_finals(start + call.ends.searchsorted(np.ravel(envs)), received)
            else:
                storage.write_finals(received, np.arange(np.size(envs)))
        for name in ("env_infos", "episode_infos") if call.final_key else ():
            self.fields.info_keys[name].omitted.add((call.final_key,))  # even where it came before

    def _flag(self, name: str, value: Any) -> Mask:
        if self._flag_shape is None:
            if type(value) is bool or type(value) is np.bool_:
                return _TRUE if value else _FALSE
        elif type(value) is np.ndarray and value.dtype is _BOOL and value.shape == self._flag_shape:
            return value
        (x,) = self._flags[name].receive(value)
        return to_host(x).astype(bool)
