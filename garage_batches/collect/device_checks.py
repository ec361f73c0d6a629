"""All that the host must learn about a step's tensors, fetched with one wait for the device."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.collect import final_infos
from garage_batches.collect.autoreset import Mask
from garage_batches.collect.info_buffer import marks_in
from garage_batches.collect.step_field import StepField
from garage_batches.collect.step_storage import StepLayout
from garage_batches.core.arrays import Array, is_tensor
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest
from garage_batches.core.values import where_checked

# Masks that nest deeper are fetched one by one. This bounds the walk of a dict that holds itself.
_MARK_DEPTH = 6


class Checked(NamedTuple):
    """A vector step whose tensors all passed their quick checks.

    Attributes:
        outcome: What `env.step` returned, with the flags and the presence masks on the host.
        agent_infos: Likewise.
        rewarded: True where the reward is not 0.
        finals_equal: True where a batch of final observations has the returned one, if there is
            such a batch.
    """

    outcome: tuple[Any, ...]
    agent_infos: Any
    rewarded: Mask
    finals_equal: Mask | None


def check_on_device(
    fields: StepLayout, flag: StepField, actions: Nest, outcome: tuple[Any, ...], agent_infos: Any
) -> Checked | None:
    """Check a step's tensors. None means that the full checks must decide, and name any fault."""
    observations, rewards, terminated, truncated, infos = outcome
    download, each = _Download(fields.device), [infos] if flag.single else infos
    try:
        download.require(fields.actions, actions)
        returned = download.require(fields.observations, observations)
        rewarded = download.add(download.require(fields.rewards, rewards)[0] != 0)
        terminated = download.flags(flag, terminated)
        truncated = None if truncated is None else download.flags(flag, truncated)
        finals_fit, finals_equal = _check_finals(download, fields.observations, each, returned)
    except BatchError:
        return None
    infos, agent_infos = download.marks(infos), download.marks(agent_infos)
    download.run()
    ended = np.asarray(terminated, bool) | np.asarray(truncated, bool)
    if not (download.all_fit() and all(rows[ended].all() for rows in finals_fit)):
        return None
    outcome = observations, rewards, terminated, truncated, infos
    return Checked(
        outcome, agent_infos, rewarded, np.all(finals_equal, 0) if finals_equal else None
    )


def _check_finals(
    download: "_Download", field: StepField, infos: Any, returned: list[Array]
) -> tuple[list[Mask], list[Mask]]:
    """For each leaf of a batch of finals, the rows that fit, and those equal to the returned.

    Which rows will be read is not known until the flags have come.
    """
    key = final_infos.final_key(infos)
    if key is None:
        return [], []
    reported = final_infos.values_of(infos, key)
    if final_infos.one_by_one(reported):
        for final in reported:
            if final is not None:
                download.require(field, final, alone=True)
        return [], []
    finals = field.arrays_of(final_infos.without_marks(reported), alone=False)
    fit = download.rows_that_fit(field, finals)
    return fit, list(map(download.add, field.equal_rows(finals, returned)))


class _Download:
    """Bools on their way to the host. The arrays that it hands out are filled by `run`."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._waiting: list[tuple[NDArray[np.bool_], Array]] = []
        self._required: list[Mask] = []

    def add(self, x: Array) -> NDArray[np.bool_]:
        x = where_checked(x, self._device) if is_tensor(x) else x
        if not is_tensor(x):
            return np.asarray(x)
        self._waiting.append((host := np.empty(x.shape, bool), x))
        return host

    def rows_that_fit(self, field: StepField, arrays: list[Array]) -> list[Mask]:
        """The verdicts on the tensors. The host's own arrays are checked as they are written."""
        fit = []
        for leaf, check, x in zip(field.leaves, field.checks, arrays, strict=True):
            if x.shape[1:] != leaf.shape:
                raise BatchError("The shape is wrong.")
            if is_tensor(x):
                fit.append(self.add(check.passing_rows(x)))
            elif x.dtype.kind not in leaf.dtype_kinds:
                raise BatchError("The dtype is wrong.")
        return fit

    def require(self, field: StepField, value: Nest, *, alone: bool = False) -> list[Array]:
        arrays = field.arrays_of(value, alone=alone or field.single)
        self._required += self.rows_that_fit(field, arrays)
        return arrays

    def flags(self, field: StepField, value: Any) -> Array:
        (x,) = self.require(field, value)
        flags = self.add(x != 0) if is_tensor(x) else x
        return flags.reshape(()) if field.single else flags

    def marks(self, infos: Any, depth: int = 0) -> Any:
        if not isinstance(infos, Mapping) or depth > _MARK_DEPTH:
            return infos
        marks = {f"_{key}": self.add(x) for key, x in marks_in(infos).items()}
        return {key: self.marks(x, depth + 1) for key, x in infos.items()} | marks

    def run(self) -> None:
        if not self._waiting:
            return
        torch = sys.modules["torch"]
        packed = torch.cat([x.reshape(-1) for _, x in self._waiting])
        fetched, start = np.empty(len(packed), bool), 0
        torch.from_numpy(fetched).copy_(packed)
        for host, _ in self._waiting:
            host[...] = fetched[start : start + host.size].reshape(host.shape)
            start += host.size

    def all_fit(self) -> bool:
        return all(rows.all() for rows in self._required)
