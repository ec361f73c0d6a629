"""Reading batches from lists of dicts: garage's step lists and paths."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from garage_batches.batches.concatenate import concatenate
from garage_batches.batches.constructor import (
    adopt,
    check_arguments,
    check_spec,
    copy_arguments,
    report_out_of_bounds,
)
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import equal_values
from garage_batches.core.errors import BatchError, DataWarning, KeyPath, place, warn
from garage_batches.core.nest import MAX_DEPTH, Nest, in_order_of, leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.schema import FLAG, Field, schema
from garage_batches.core.step_type import StepType
from garage_batches.core.unknown import BOUNDARIES, ENDINGS, FINALS, REWARDS, Flag, Unknown
from garage_batches.core.validate import Entry, check_arrays, find_arrays

B = TypeVar("B")

_KEY_OF_UNKNOWN = {ENDINGS: "step_types", REWARDS: "rewards", FINALS: "next_observations"}
_TIMEOUTS = ("timeouts", "truncated", "truncations")
_FLAGS = "unknown_flags"


def read_dicts(
    cls: type[B],
    env_spec: EnvSpec,
    dicts: Iterable[Mapping[str, Any]],
    noun: str,
    to_arguments: Callable[[EnvSpec, dict[str, Any]], dict[str, Any]],
) -> B:
    """Check each dict as a batch of its own, then join them. Errors count rows within a dict."""
    check_spec(env_spec)
    parts: list[Any] = []
    out_of_bounds: list[BatchError] = []
    used = {field.argument for field in schema(cls)} | {"env_spec", "terminals", "unknown"}
    ignored: dict[str, None] = {}
    for index, given in enumerate(dicts):
        if not isinstance(given, Mapping):
            raise BatchError(
                f"Each {noun} must be a dict, but {index} is a {type(given).__name__}."
            )
        try:
            arguments = to_arguments(env_spec, dict(given)) | {"env_spec": env_spec}
            fields, outside = check_arguments(cls, copy_arguments(cls, arguments))
        except BatchError as error:
            raise _within(noun, index, error) from None
        out_of_bounds += [_within(noun, index, error) for error in outside]
        ignored |= dict.fromkeys(key for key in arguments if key not in used)
        parts.append(object.__new__(cls))
        adopt(parts[-1], env_spec, fields)
    if not parts:
        raise BatchError(f"The list of {noun}s is empty, but needs at least one dict.")
    batch = concatenate(cls, parts, fill_missing=True)
    report_out_of_bounds(out_of_bounds)
    if ignored:
        warn(f"The {noun} keys {list(ignored)} are not fields, and were left out.", DataWarning)
    return batch


def _within(noun: str, index: int, error: BatchError) -> BatchError:
    return BatchError(f"In {noun} {index}: {error}", error.field, error.path, error.row)


def without_unknown(arguments: dict[str, Any], unknown: Unknown) -> dict[str, Any]:
    """One dict of a list form. Only doubtful boundaries cannot be told by a key's absence."""
    absent = {_KEY_OF_UNKNOWN.get(name) for name in unknown}
    if BOUNDARIES not in unknown:
        absent.add(_FLAGS)
    return {key: x for key, x in arguments.items() if key not in absent}


def step_arguments(env_spec: EnvSpec, given: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments for one dict of transitions."""
    steps = _count_steps(given)
    _read_flags(given, steps, first=False)
    unknown = {name for name, key in _KEY_OF_UNKNOWN.items() if given.get(key) is None}
    if given.get("terminals") is not None:
        unknown.discard(ENDINGS)
    if ENDINGS in unknown:
        given["step_types"] = np.full(steps, StepType.MID, np.int8)
    if REWARDS in unknown:
        given["rewards"] = np.zeros((steps, *env_spec.reward_shape), np.float32)
    return given | {"unknown": frozenset(unknown)}


def path_arguments(env_spec: EnvSpec, path: dict[str, Any], *, whole: bool) -> dict[str, Any]:
    """The constructor's arguments for one path. A `whole` episode must begin at a reset."""
    steps = _count_steps(path)
    path["lengths"] = [steps]
    from_reset = copy_to_numpy(FLAG, path.pop("from_reset", True), "from_reset")
    if not whole:
        path["from_reset"] = np.atleast_1d(from_reset)
    elif not np.all(from_reset):
        message = "from_reset is false, but an episode begins at a reset. Use TrajectoryBatch."
        raise BatchError(message, "from_reset")
    flags = _read_ending(env_spec, path, steps, bool(np.all(from_reset)), whole)
    if path.get("rewards") is None:
        path["rewards"] = np.zeros((steps, *env_spec.reward_shape), np.float32)
        flags |= Flag.REWARDS
    _split_observations(env_spec, path, steps)
    if flags:
        path[_FLAGS] = copy_to_numpy(None, path.get(_FLAGS, [0]), _FLAGS).astype(np.int32) | flags
    return path


def _count_steps(given: dict[str, Any]) -> int:
    """As many as most of the fields have, so that an error names the odd one."""
    for name in ("observations", "actions"):
        if given.get(name) is None:
            raise BatchError(f"{name} is missing.", name)
    fields: list[Any] = [
        given.get(name) for name in ("rewards", "step_types", "terminals", "dones")
    ]
    fields += [x for _, x in leaves(given["actions"])][:1]
    counts = [len(x) for x in fields if isinstance(x, (list, tuple)) or getattr(x, "shape", None)]
    return Counter(counts or [1]).most_common(1)[0][0]


def _read_ending(
    env_spec: EnvSpec, path: dict[str, Any], steps: int, from_reset: bool, whole: bool
) -> int:
    """Give a path `step_types` or `terminals`. Returns the `Flag` bits of an unknown ending."""
    first, last = (np.arange(steps) == 0) & from_reset, np.arange(steps) == steps - 1
    has_dones = path.get("terminals") is None and path.get("dones") is not None
    _read_flags(path, steps, first)
    if path.get("step_types") is not None:
        return 0
    if (terminals := path.get("terminals")) is None:
        path["step_types"] = StepType.from_flags(False, last & whole, first)
        return Flag.ENDING | Flag.ENDED * whole
    if has_dones and steps >= (env_spec.max_episode_length or math.inf) and terminals[-1]:
        path["step_types"] = StepType.from_flags(path.pop("terminals") & ~last, last, first)
        return Flag.ENDING | Flag.ENDED
    return 0


def _read_flags(given: dict[str, Any], steps: int, first: Any) -> None:
    """With no step types, make `terminals` of `dones`, or step types of either and time-outs."""
    found = {"dones": given.pop("dones", None), "terminals": given.get("terminals")}
    name = "dones" if found["terminals"] is None else "terminals"
    if given.get("step_types") is not None or found[name] is None:
        return
    ended = _flags(name, found[name], steps)
    if (timeouts := _timeouts(given, steps)) is None:
        given["terminals"] = ended
    else:
        given["terminals"] = ended & ~timeouts if name == "dones" else ended
        given["step_types"] = StepType.from_flags(given["terminals"], timeouts, first)


def _timeouts(given: dict[str, Any], steps: int) -> Any:
    """Take out the flags of time-outs, or read those that old gym's TimeLimit put in the infos."""
    for name in _TIMEOUTS:
        if given.get(name) is not None:
            return _flags(name, given.pop(name), steps)
    infos = given.get("env_infos")
    if isinstance(infos, Mapping) and (name := "TimeLimit.truncated") in infos:
        return _flags(name, copy_to_numpy(None, infos[name], name).astype(bool), steps)
    return None


def _flags(name: str, given: Any, steps: int) -> Any:
    flags = copy_to_numpy(FLAG, given, name)
    if name != "terminals" and getattr(flags, "dtype", bool) != np.bool_:
        message = f"{name} has dtype {flags.dtype}, but must hold bools."
        raise BatchError(f"{message} Pass np.array({name}, bool).", name)
    entries: list[Entry] = []
    find_arrays(Field(name, name, "step", FLAG), FLAG, flags, entries)
    check_arrays(entries, {"step": (steps,)}, None)
    return flags


def _split_observations(env_spec: EnvSpec, path: dict[str, Any], steps: int) -> None:
    """Give a path T observations and its last one, which may be a placeholder."""
    observations = _rows(env_spec, path["observations"], "observations", (steps, steps + 1))
    if (following := path.pop("next_observations", None)) is not None:
        following = _rows(env_spec, following, "next_observations", (steps,))
        for (keys, x), (_, after) in zip(leaves(observations), leaves(following), strict=True):
            _check_follows(x[1:], after[: len(x) - 1], keys)
    elif any(len(x) == steps for _, x in leaves(observations)):
        infos = path.get("episode_infos") or {}
        if isinstance(infos, Mapping):
            path["episode_infos"] = {**infos, MISSING_FINAL: [True]}
    last = observations if following is None else following
    path["last_observations"] = map_leaves(lambda x: x[-1:], last)
    path["observations"] = map_leaves(lambda x: x[:steps], observations)


def _rows(env_spec: EnvSpec, value: Any, name: str, counts: tuple[int, ...]) -> Nest:
    field = Field(name, name, "step", "observation")
    specs = field.specs(env_spec)
    nest = copy_to_numpy(specs, value, name)
    entries: list[Entry] = []
    find_arrays(field, specs, nest, entries)
    size = entries[0][3].shape[:1] if entries else ()
    check_sizes = size if size in [(count,) for count in counts] else counts[-1:]
    check_arrays(entries, {"step": check_sizes}, None)
    return in_order_of(specs, nest)


def _check_follows(observations: Any, following: Any, path: KeyPath) -> None:
    same = equal_values(observations, following)
    if not same.all():
        row = int(np.argwhere(~same)[0, 0])
        raise BatchError(
            f"{place('next_observations', path)} at row {row} is not the observation at row "
            f"{row + 1}, but a path's steps must be consecutive.",
            "next_observations",
            path,
            row,
        )


def with_episode_axis(paths: Iterable[Any]) -> list[Any]:
    """Give bare `episode_infos` values the leading axis of 1 that `to_list` writes.

    Only a key whose value is an array with that axis in every path is taken to have it already.
    """
    paths = list(paths)
    infos = [path.get("episode_infos") if isinstance(path, Mapping) else None for path in paths]
    bare = {
        key
        for info in infos
        for key, x in _info_values(info)
        if getattr(x, "shape", ())[:1] != (1,)
    }

    def lift(info: Any, path: KeyPath) -> Any:
        if isinstance(info, Mapping) and len(path) < MAX_DEPTH:
            return {key: lift(x, (*path, key)) for key, x in info.items()}
        return [info] if path in bare else info

    return [
        {**path, "episode_infos": lift(info, ())} if isinstance(info, Mapping) else path
        for path, info in zip(paths, infos, strict=True)
    ]


def _info_values(info: Any, path: KeyPath = ()) -> Iterable[tuple[KeyPath, Any]]:
    if isinstance(info, Mapping) and len(path) < MAX_DEPTH:
        for key, x in info.items():
            yield from _info_values(x, (*path, key))
    else:
        yield path, info
