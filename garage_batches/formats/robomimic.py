"""robomimic's HDF5 files, and those of robosuite, LIBERO, MimicGen and Isaac Lab."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import take
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest, leaves, nested
from garage_batches.core.run_index import Ending
from garage_batches.files.containers.hdf5 import Hdf5
from garage_batches.files.paths import in_order
from garage_batches.store.metadata import SEEDS
from garage_batches.tables.episodes import (
    absent,
    as_metadata,
    episode,
    one_row,
    require_hdf5,
    sole_hdf5,
    stated,
    usual_names,
)
from garage_batches.tables.mapping import map_columns, names_in
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import Format, Location, Options, RawData
from garage_batches.tables.undecoded import includes


def _detect(location: Location) -> bool:
    if not (found := sole_hdf5(location)) or not found.has("data"):
        return False
    try:
        data = require_hdf5(found)[1].group("data")
    except StorageError:
        return False
    return "env_args" in data.attributes or any(re.fullmatch("demo_[0-9]+", name) for name in data)


def _open(location: Location, options: Options) -> RawData:
    _, file = require_hdf5(location)
    if "data" not in file:
        raise StorageError(f"It lacks the group data. Its keys are {list(file)!s:.200}.")
    data = file.group("data")
    names, findings = _masked(file, in_order(data), options.split)
    if empty := _empty(data, names):
        message = f"Demos with no steps are left out: {empty!s:.200}."
        findings.append(Finding("warning", "empty-episode", message, case="stored"))
        names = [name for name in names if name not in empty]
    metadata = as_metadata(file.attributes) | _metadata(data, names)
    claimed = metadata.get("num_demos")
    if options.split is None and type(claimed) is int and claimed > len(data):
        message = f"num_demos is {claimed:,}, but there are {len(data):,}."
        findings.append(absent(message, "num_demos"))
    if metadata.get("macros_image_convention") == "opengl":
        message = "The frames are upside down, as macros_image_convention is 'opengl'."
        findings.append(Finding("note", "upside-down", message, field="observations"))

    ids = list(filter(options.wants, range(len(names))))

    def parts() -> Iterator[RawTable]:
        total, rows = metadata.get("total"), 0
        for name in map(names.__getitem__, ids):
            part = _demo(data, name, metadata.get("problem_info"), options)
            rows += part.rows
            if name == names[-1] and options.split is None and total not in (None, rows):
                message = f"total is {total!s:.60}, but there are {rows:,} rows. All are read."
                stale = Finding("warning", "conflict", message, field="total")
                part = part._replace(findings=[*part.findings, stale])
            yield part

    return RawData(parts, len(ids), findings=findings, metadata=metadata, ids=ids)


def _empty(data: Hdf5, names: list[str]) -> list[str]:
    """Two resets in a row make Isaac Lab write a demo with only its initial state.

    Its `num_samples` counts `actions`, so is 0 throughout a file that has them under another name.
    """
    counts = {name: as_metadata(data.attribute(name, "num_samples")) for name in names}
    counted = any(counts.values())
    return [
        name
        for name, count in counts.items()
        if not count and ((counted and count == 0) or set(data.group(name)) <= {"initial_state"})
    ]


def _metadata(data: Hdf5, names: list[str]) -> dict[str, Any]:
    """The attributes of `data`. Raw robosuite files have `env_info` in place of `env_args`."""
    metadata: dict[str, Any] = as_metadata(data.attributes)
    env_id = stated(metadata, "env_args", "env_name") or stated(metadata, "env_info", "env_name")
    if env_id and isinstance(env_id, str):
        metadata["env_id"] = env_id
    if fps := _fps(metadata):
        metadata.setdefault("fps", fps)
    seeds = [as_metadata(data.attribute(name, "seed")) for name in names]
    if any(type(seed) is int for seed in seeds):
        metadata[SEEDS] = [seed if type(seed) is int else None for seed in seeds]
    return metadata


def _fps(metadata: dict[str, Any]) -> float | None:
    """robosuite states its control rate. Isaac Lab acts once in so many steps of its physics."""
    settings = stated(metadata, "env_args", "env_kwargs") or stated(metadata, "env_info")
    if isinstance(rate := stated(settings, "control_freq"), (int, float)):
        return rate
    dt, steps = (stated(metadata, "env_args", "sim_args", key) for key in ("dt", "decimation"))
    if isinstance(dt, float) and isinstance(steps, int) and dt * steps > 1e-9:
        return round(1 / (dt * steps), 6)
    return None


def _masked(file: Hdf5, names: list[str], split: str | None) -> tuple[list[str], list[Finding]]:
    """The demos that a mask lists, or all of them."""
    masks: Any = file.group("mask") if "mask" in file else {}
    if split is None:
        message: str = Message(
            f"All demos are read. $split takes any of the masks {list(masks)!s:.200}.", split=None
        )
        return names, [Finding("note", "splits", message)] if masks else []
    if split not in masks:
        raise StorageError(f"It has no mask {split!r:.60}. Its masks are {list(masks)!s:.500}.")
    mask = masks[split]
    if isinstance(mask, dict) or len(mask.shape) != 1 or mask.dtype.kind not in "SUf":
        raise StorageError(f"mask/{split} is not a list of names.")
    listed = set(mask.take(slice(0, mask.shape[0])).astype(str).tolist())
    missing = in_order(listed.difference(names))
    message = f"mask/{split} lists demos that the file lacks: {missing!s:.200}."
    findings = [absent(message, "mask")] if missing else []
    return [name for name in names if name in listed], findings


def _demo(data: Hdf5, name: str, problem: Any, options: Options) -> RawTable:
    """`dones` may mean success, the last step or either, so it is only an info."""
    demo = data.group(name)
    named = dict(demo)
    infos = {"initial_state": named.pop("initial_state")} if "initial_state" in named else {}
    defaults = usual_names(
        named,
        options.columns,
        observations=["obs", "states"],
        actions=["actions"],
        rewards=["rewards"],
    )
    findings, seen = [], names_in({**defaults, **(options.columns or {})}["observations"])
    if defaults.get("observations") == "obs" and "next_obs" in named:
        defaults["next_observations"] = "next_obs"
    is_late = options.pairing is None and _are_late(seen, named, bool(problem), bool(infos))
    if is_late and infos and (states := _from_start(infos["initial_state"], named["states"])):
        named["states"], is_late = states, False
    fields = map_columns(
        named, defaults, options.columns, next_name=lambda name: re.sub("^obs", "next_obs", name)
    )
    keys = [
        {path for path, _ in leaves(fields.get(field, fields["observations"]))}
        for field in ("observations", "next_observations")
    ]
    if keys[0] != keys[1]:
        del fields["next_observations"]
        message = "next_obs has other keys than obs, and is left out."
        findings.append(Finding("warning", "skipped", message, field="next_obs"))
    if isinstance(success := demo.attributes.get("success"), (bool, np.bool_)):
        infos["success"] = one_row(success)
    task = stated(as_metadata(demo.attributes.get("ep_meta")), "lang")
    if isinstance(task := task or stated(problem, "language_instruction"), str):
        infos["task"] = one_row(task)
    part = episode(fields | {"episode_infos": infos}, Ending.UNKNOWN, findings)
    return part._replace(pairing="after" if is_late else "before")


def _are_late(seen: list[str], named: dict[str, Nest], is_libero: bool, is_isaac: bool) -> bool:
    """Whether these columns were recorded after their row's action.

    LIBERO does that with `obs` and `robot_states`, and Isaac Lab with `states`.
    """
    groups = ["states"] if is_isaac else []
    if is_libero and not is_isaac and "next_obs" not in named:
        groups = ["obs", "robot_states"]
    late = [name for name in seen if includes(groups, name)]
    if late and len(late) < len(seen):
        raise StorageError(
            Message(
                f"Of the observations, only {late!s:.200} were recorded after their row's action. "
                "Choose columns of one kind, or pass $pairing to keep the rows as stored.",
                pairing="before",
            )
        )
    return bool(late)


def _from_start(initial: Nest, states: Nest) -> dict[str, Nest] | None:
    """Isaac Lab's states with the initial one before them, if the two have the same members."""
    firsts, rest = ({"/".join(map(str, at)): x for at, x in leaves(n)} for n in (initial, states))
    shapes = {name: (1, *x.shape[1:]) for name, x in rest.items()}
    if not isinstance(states, dict) or shapes != {name: x.shape for name, x in firsts.items()}:
        return None
    every = slice(None)
    return nested(
        {n: np.concatenate([take(firsts[n], every), take(x, every)]) for n, x in rest.items()}
    )


FORMAT = Format("robomimic", _detect, _open, options=("columns", "split"))
