"""Reading batches from lists of dicts: garage's step lists and paths."""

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
from garage_batches.core.schema import FLAG, Field, schema
from garage_batches.core.validate import Entry, check_arrays, find_arrays

B = TypeVar("B")


def read_dicts(
    cls: type[B],
    env_spec: EnvSpec,
    dicts: Iterable[Mapping[str, Any]],
    noun: str,
    to_arguments: Callable[[EnvSpec, dict[str, Any]], dict[str, Any]] = lambda _, given: given,
) -> B:
    """Check each dict as a batch of its own, then join them. Errors count rows within a dict."""
    check_spec(env_spec)
    parts: list[Any] = []
    out_of_bounds: list[BatchError] = []
    used = {field.argument for field in schema(cls)} | {"env_spec", "terminals"}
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


def path_arguments(env_spec: EnvSpec, path: dict[str, Any], *, whole: bool) -> dict[str, Any]:
    """The constructor's arguments for one path. A `whole` episode must begin at a reset."""
    for name in ("observations", "actions", "rewards"):
        if path.get(name) is None:
            raise BatchError(f"{name} is missing.", name)
    dones = path.pop("dones", None)
    if path.get("step_types") is None and dones is not None:
        path["terminals"] = _checked_dones(dones)
    # The path has as many steps as most of its fields say, so that an error names the odd one.
    fields: list[Any] = [path.get(name) for name in ("rewards", "step_types", "terminals")]
    fields += [x for _, x in leaves(path["actions"])][:1]
    counts = [len(x) for x in fields if isinstance(x, (list, tuple)) or getattr(x, "shape", None)]
    steps = Counter(counts or [1]).most_common(1)[0][0]
    path["lengths"] = [steps]
    path["observations"], path["last_observations"] = _split_observations(
        env_spec, path["observations"], path.pop("next_observations", None), steps
    )
    from_reset = copy_to_numpy(FLAG, path.pop("from_reset", True), "from_reset")
    if not whole:
        path["from_reset"] = np.atleast_1d(from_reset)
    elif not np.all(from_reset):
        message = "from_reset is false, but an episode begins at a reset. Use TrajectoryBatch."
        raise BatchError(message, "from_reset")
    return path


def _checked_dones(dones: Any) -> Any:
    dones = copy_to_numpy(FLAG, dones, "dones")
    if getattr(dones, "dtype", bool) != np.bool_:
        message = f"dones has dtype {dones.dtype}, but must hold bools. Pass np.array(dones, bool)."
        raise BatchError(message, "dones")
    return dones


def _split_observations(
    env_spec: EnvSpec, observations: Nest, following: Nest, steps: int
) -> tuple[Nest, Nest]:
    """A path's T observations and its last one."""
    observations = _rows(env_spec, observations, "observations", (steps, steps + 1))
    if following is not None:
        following = _rows(env_spec, following, "next_observations", (steps,))
        for (path, x), (_, after) in zip(leaves(observations), leaves(following), strict=True):
            _check_follows(x[1:], after[: len(x) - 1], path)
    elif any(len(x) == steps for _, x in leaves(observations)):
        raise BatchError(
            f"observations has {steps} rows for {steps} steps and there are no next_observations, "
            f"so the last observation is unknown. Give {steps + 1} rows, or next_observations.",
            "observations",
        )
    last = map_leaves(lambda x: x[-1:], observations if following is None else following)
    return map_leaves(lambda x: x[:steps], observations), last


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
