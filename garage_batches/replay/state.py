"""All of a `TrajectoryBuffer`'s state, as settings and tables of arrays on the host.

A checkpoint and a pickle both hold just that. Fields go by their names in the schema, and a
field's leaves by their positions. The tables are:

- `lanes`: the index's lanes.
- `envs`: each environment's latest observation, its reset's infos, and its place in its episode.
- `runs`: the records of the runs that are held, and their episode infos.
- `slots`, in several parts: the slots in use, in order, with their index entries and step fields.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from garage_batches.collect.reset_infos import ResetInfos
from garage_batches.collect.step_buffer import ordinary_tensors
from garage_batches.collect.step_storage import as_text
from garage_batches.core.arrays import Array, numpy_dtype, take_rows, to_device, to_host
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.spaces import Leaf
from garage_batches.core.values import check_leaf
from garage_batches.replay.info_ring import without_missing_finals
from garage_batches.replay.ring import STEP_INFOS, STEP_TYPES, Ring
from garage_batches.replay.ring_index import COLUMNS, LATEST, MISSING, OPEN, RECORD
from garage_batches.store.spec_json import expect

VERSION = 2

_PART_BYTES = 1 << 26


def settings_of(buffer: Any) -> dict[str, Any]:
    """What a settled buffer has besides its arrays. All but the spec can be JSON."""
    steps, ring = buffer._steps, buffer._ring
    codecs = map(ring.codecs.get, steps.observations.keys)
    return {
        "version": VERSION,
        "env_spec": buffer.env_spec,
        "capacity": buffer.capacity,
        "num_envs": None if steps.autoreset.single else steps.autoreset.num_envs,
        "device": buffer._device and str(buffer._device),
        "codecs": [codec and codec.name for codec in codecs],
        "total": ring.index.total,
        "started": steps.started,
        "autoreset": steps.autoreset.settings(),
        "reset_keys": steps.resets and sorted(map(str, steps.resets.keys)),
        "omitted": {name: sorted(x.omitted) for name, x in steps.fields.info_keys.items()},
    }


def tables_of(buffer: Any) -> Iterator[tuple[str, Nest]]:
    """Copies of a settled buffer's tables, by name."""
    for name, table in _tables(buffer):
        yield name, map_leaves(lambda x: to_host(x).copy(), table)


def _tables(buffer: Any) -> Iterator[tuple[str, Nest]]:
    steps, ring, index = buffer._steps, buffer._ring, buffer._ring.index
    records = np.unique(index.slots[: index.filled, RECORD])  # which are numbered anew
    infos = {name: x.arrays() for name, x in ring.infos.items()}
    lanes = index.lanes[:LATEST].copy()
    lanes[OPEN] = np.where(lanes[OPEN] < 0, -1, records.searchsorted(lanes[OPEN]))
    yield "lanes", {"index": lanes.T}
    yield (
        "envs",
        {
            "flags": np.stack((steps.autoreset.pending, steps.autoreset.fresh, buffer._joins), 1),
            "observations": _by_position(as_text(to_host(x)) for x in steps.storage.latest()),
            "episode_infos": steps.storage.latest_reset_infos(),
        },
    )
    if len(records):
        if ring.marks_finals:
            infos["episode_infos"][MISSING_FINAL] = index.records[:, MISSING].astype(bool)
        columns = {"index": index.records, "episode_infos": infos["episode_infos"]}
        yield "runs", take_rows(columns, records)
    columns = {"index": index.slots} | {name: infos[name] for name in STEP_INFOS}
    for name, specs in ring.specs.items():
        columns[name] = _by_position(ring.arrays[key] for key, _ in leaves(specs, (name,)))
    row_bytes = sum(to_host(x[:1]).nbytes for _, x in leaves(columns))
    size = _PART_BYTES // (row_bytes + steps.call_bytes // steps.fields.num_envs) + 1
    for start in range(0, index.filled, size):
        table = dict(take_rows(columns, slice(start, min(start + size, index.filled))))
        table["index"] = table["index"].copy()
        table["index"][:, RECORD] = records.searchsorted(table["index"][:, RECORD])
        yield "slots", table


def _by_position(arrays: Iterable[Array]) -> dict[str, Array]:
    return {str(i): x for i, x in enumerate(arrays)}


def arguments_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that make an empty buffer with these settings, but for the device."""
    env_spec = settings["env_spec"]
    names = iter(settings["codecs"])

    def by_key(specs: Nest) -> Any:
        if isinstance(specs, Leaf):
            return next(names, None)
        members = specs.items() if isinstance(specs, dict) else enumerate(specs)
        return {key: by_key(sub) for key, sub in members}

    compression = by_key(env_spec._observation_leaves) if any(settings["codecs"]) else None
    sizes = {name: settings[name] for name in ("capacity", "num_envs")}
    return {"env_spec": env_spec, "compression": compression, **sizes}


def restore(buffer: Any, settings: dict[str, Any], tables: Iterable[tuple[str, Nest]]) -> None:
    """Give a buffer that was just made its state. What does not fit is a ValueError or KeyError."""
    steps, ring, index = buffer._steps, buffer._ring, buffer._ring.index
    index.total, steps.started = expect(settings["total"], int), expect(settings["started"], bool)
    steps.autoreset.restore(settings["autoreset"])
    steps.resets = None if settings["reset_keys"] is None else ResetInfos(settings["reset_keys"])
    for name, paths in settings["omitted"].items():
        steps.fields.info_keys[name].omitted.update(map(tuple, paths))
    start, found = 0, set()
    with ordinary_tensors(buffer._device):
        for name, table in tables:
            found.add(name)
            if name == "lanes":
                index.lanes[:LATEST] = _like(index.lanes[:LATEST].T, table["index"], name).T
            elif name == "envs":
                _restore_envs(buffer, table)
            elif name == "runs":
                _restore_runs(ring, table)
            else:
                start = _restore_slots(ring, table, start, buffer._device)
    if start != index.filled or not found >= {"lanes", "envs"}:
        raise ValueError("some of its shards are missing")
    index.check_and_map()
    ring.rebuild_table()


def _restore_envs(buffer: Any, table: Nest) -> None:
    steps = buffer._steps
    flags = _like(np.zeros((steps.fields.num_envs, 3), bool), table["flags"], "envs")
    pending, steps.autoreset.fresh, buffer._joins = flags.T.copy()
    steps.autoreset.pending = steps.autoreset.canonical_mask(pending)
    steps.storage.from_reset = steps.autoreset.fresh
    for i, latest in enumerate(steps.storage.latest() if steps.started else ()):
        x = _checked(steps.observations.leaves[i], table["observations"][str(i)], "envs")
        latest[...] = to_device(x, buffer._device)
    steps.storage.write_reset_infos(0, table["episode_infos"], None)


def _restore_runs(ring: Ring, table: Nest) -> None:
    count = len(table["index"])
    model = np.zeros((count, len(COLUMNS)), np.int64)
    ring.index.records = _like(model, table["index"], "runs").copy()
    infos, ring.marks_finals = without_missing_finals(table["episode_infos"])
    ring.infos["episode_infos"].reserve(count)
    ring.infos["episode_infos"].replace(np.arange(count), infos, True)


def _restore_slots(ring: Ring, table: Nest, start: int, device: Any) -> int:
    """Write some slots from `start` on, and return where they stop."""
    slots = slice(start, start + len(table["index"]))
    ring.index.slots[slots] = _like(ring.index.slots[slots], table["index"], "slots")
    for name, specs in ring.specs.items():
        for i, (key, leaf) in enumerate(leaves(specs, (name,))):
            if name not in table and key in ring.defaults:  # it was declared after the save
                block = ring.defaults[key]
            elif key in ring.codecs:  # each frame is checked when it is decoded
                block = _like(ring.arrays[key][slots], table[name][str(i)], "frames")
            else:
                block = _checked(leaf, table[name][str(i)], name)
                block = ring.fitted(key, to_device(block, None if key == STEP_TYPES else device))
            ring.arrays[key][slots] = block
    for name in STEP_INFOS:
        ring.infos[name].replace(np.arange(start, slots.stop), table[name], not start)
    return int(slots.stop)


def _like(model: Array, x: Array, name: str) -> Array:
    if (x.dtype, x.shape) != (model.dtype, model.shape):
        raise ValueError(f"{name} has {x.dtype} {x.shape}, not {model.dtype} {model.shape}")
    return x


def _checked(leaf: Leaf, x: Array, name: str) -> Array:
    check_leaf(leaf, x, name)
    if leaf.kind not in ("Text", "reward") and numpy_dtype(x.dtype) != leaf.dtype:
        raise ValueError(f"{name} has dtype {x.dtype} for a space of {leaf.dtype}")
    return x
