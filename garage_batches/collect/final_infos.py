"""What simulators report in their infos about an episode that has just ended.

Infos are one dict of arrays with a row per environment, or a list with a dict for each.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from garage_batches.collect.info_buffer import marks_in
from garage_batches.core.arrays import Rows, to_host
from garage_batches.core.nest import Nest

Finals = Sequence[tuple[Any, Nest]]
"""Each is an index and that environment's observation, or indices and the observations of all."""

TIME_LIMIT = "TimeLimit.truncated"
"""The info that tells a time-out from a termination, where there is only `done`."""

# gymnasium 1 and Isaac Lab; gymnasium 0.29 and ManiSkill; Stable-Baselines3.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_REPORTS = frozenset(mark + key for key in (*_FINAL_KEYS, "final_info") for mark in ("", "_"))


def final_key(infos: Any) -> str | None:
    """The key under which `infos` has final observations, if it has any."""
    if type(infos) is dict and _REPORTS.isdisjoint(infos):
        return None
    dicts = [infos] if isinstance(infos, Mapping) else [info for info in infos or () if info]
    return next((key for key in _FINAL_KEYS for info in dicts if info.get(key) is not None), None)


def values_of(infos: Any, key: str) -> Any:
    """The array under `key`, or a list with each environment's value. None where it is absent."""
    if isinstance(infos, Mapping):
        return infos.get(key)
    return [info.get(key) if info else None for info in infos or ()]


def one_by_one(reported: Any) -> bool:
    """Whether final observations come as an object for each environment, and not as a batch."""
    return isinstance(reported, list) or (type(reported) is np.ndarray and reported.dtype == object)


def finals_in(infos: Any, key: str, ends: Rows) -> tuple[Finals, list[int]]:
    """The final observations of the environments `ends`, and those of them that have none."""
    reported = values_of(infos, key)
    if reported is None or one_by_one(reported):
        size = 0 if reported is None else len(reported)
        given = [(env, reported[env] if env < size else None) for env in ends.tolist()]
        lacking = [env for env, final in given if final is None]
        return [(env, final) for env, final in given if final is not None], lacking
    mark = infos.get(f"_{key}")
    has = np.ones(len(ends), bool) if mark is None else to_host(mark).astype(bool)[ends]
    return [(ends[has], without_marks(reported))] if has.any() else [], ends[~has].tolist()


def without_marks(batch: Nest) -> Nest:
    """A batch of Dict observations, less the presence masks that gymnasium adds to each dict."""
    if not isinstance(batch, Mapping):
        return batch
    marks = {f"_{key}" for key in marks_in(batch)}
    return {key: without_marks(x) for key, x in batch.items() if key not in marks}


def without_finals(infos: Any, *others: str) -> Any:
    """`infos` less the final observations, the final infos and the keys `others`."""
    unwanted = _REPORTS.union(others) if others else _REPORTS
    return _selected(infos, lambda info: info.keys() - unwanted)


def split_at_reset(infos: Any) -> tuple[Any, list[Any], set[str]]:
    """The infos of a step that ends and resets: the reset's, the ending step's, and mixed keys.

    A mixed key is in both of the others, as nothing in the step shows that it is the reset's.
    """
    reset_infos = _selected(infos, lambda info: info.keys() - _REPORTS - _statistics(info))
    final_info, mixed = values_of(infos, "final_info"), keys_in(reset_infos)
    if isinstance(infos, Mapping) and isinstance(final_info, Mapping):
        # gymnasium masks each key of its members, so one with no mask was added by a wrapper.
        mixed -= {*final_info, *(f"{mark}{key}" for key in marks_in(infos) for mark in ("", "_"))}
    elif "final_info" in keys_in(infos):
        mixed = set()
    ending = final_info, _selected(infos, lambda info: _statistics(info) | mixed)
    return reset_infos, [part for part in ending if part is not None and len(part)], mixed


def keys_in(infos: Any) -> set[str]:
    """The keys that any environment has."""
    if isinstance(infos, Mapping):
        return set(infos)
    return {key for info in infos or () if info for key in info}


def _statistics(info: Mapping[str, Any]) -> set[str]:
    """The keys of a return and a length, which a vector wrapper adds beside the reset's infos."""
    keys = [key for key, x in info.items() if isinstance(x, Mapping) and "r" in x and "l" in x]
    return {*keys, *(f"_{key}" for key in keys)}


def _selected(infos: Any, keys_of: Callable[[Any], Collection[str]]) -> Any:
    if not infos:
        return infos
    if not isinstance(infos, Mapping):
        return [_selected(info, keys_of) for info in infos]
    keys = keys_of(infos)
    return {key: x for key, x in infos.items() if key in keys}
