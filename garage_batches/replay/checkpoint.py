"""A `TrajectoryBuffer` on disk: tables of arrays, in a folder that the store writes and checks.

Each shard is one run in empty spaces, whose `env_infos[name]` has some rows of the table `name`.
The rest is in the metadata. The tables are:

- `slots`: the slots in use, in order: their entries in the index, `arrays`, and infos.
- `runs`: the records that those refer to, and their episode infos.
- `lanes`: the index's lanes.
- `envs`: each environment's latest observation, and where it stands in its episode.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.step_storage import as_text
from garage_batches.core.arrays import Array, Rows, numpy_dtype, take, take_rows, to_device, to_host
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL, Ending
from garage_batches.core.schema import STEP_TYPE, trusted
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import MID
from garage_batches.core.transfer import resolve_device
from garage_batches.core.values import check_leaf
from garage_batches.files.system import PathLike, resolve
from garage_batches.replay.ring import without_missing_finals
from garage_batches.replay.ring_index import COLUMNS, ENDING, FLAGS, MISSING, OPEN, RECORD
from garage_batches.store.folder import pin_stored
from garage_batches.store.manifest import BUFFER, read_any_manifest
from garage_batches.store.parts import Part
from garage_batches.store.shards import read_shards, write_shard
from garage_batches.store.spec_json import MALFORMED, expect, spec_from_json, spec_to_json
from garage_batches.store.transaction import Transaction

if TYPE_CHECKING:
    from garage_batches.replay.trajectory_buffer import TrajectoryBuffer

VERSION = 2
"""It adds unknown endings and the column `FLAGS` to `runs`. With no use for those, 1 is written."""

_NO_SPACES = EnvSpec(spaces.Dict({}), spaces.Dict({}))
_STEP_INFOS = ("env_infos", "agent_infos")
_SHARD_BYTES = 1 << 26


def state_of(buffer: Any) -> dict[str, Any]:
    """A copy of a settled buffer, for pickle."""
    settings, records, version = _settings(buffer)
    tables = [(k, _as_run(k, x).env_infos[k]) for k, x in _tables(buffer, records, version)]
    return {"settings": settings, "tables": tables}


def restore(buffer: Any, state: dict[str, Any]) -> None:
    """Make a new object the buffer that `state_of` copied."""
    settings = state["settings"]
    buffer.__init__(**_arguments(settings), device=settings["device"])
    _restore(buffer, settings, iter(state["tables"]))


def _settings(buffer: Any) -> Any:
    steps, ring = buffer._steps, buffer._ring
    records = np.unique(ring.index.slots[: ring.index.filled, RECORD])  # which are numbered anew
    entries = ring.index.records[records]
    version = (
        VERSION if entries[:, FLAGS].any() or (entries[:, ENDING] > Ending.TIMED_OUT).any() else 1
    )
    settings = {
        "version": version,
        "env_spec": spec_to_json(buffer.env_spec),
        "capacity": buffer.capacity,
        "num_envs": None if steps.autoreset.single else steps.autoreset.num_envs,
        "device": buffer._device and str(buffer._device),
        "codecs": [codec and codec.name for codec in ring.codecs],
        "total": ring.index.total,
        "started": steps.started,
        "autoreset": steps.autoreset.settings(),
        "omitted": {name: sorted(x.omitted) for name, x in steps.fields.info_keys.items()},
    }
    return settings, records, version


def save_buffer(buffer: "TrajectoryBuffer[Any, Any, Any]", path: PathLike) -> None:
    """Write a buffer that is settled and locked."""
    settings, records, version = _settings(buffer)
    with contextlib.closing(Transaction(path, _NO_SPACES, overwrite=True)) as transaction:
        draft = transaction.start._replace(cls=TrajectoryBatch).describe({BUFFER: settings})
        for name, table in _tables(buffer, records, version):
            draft = draft.add([write_shard(draft.folder, [Part.of(_as_run(name, table))])])
        transaction.commit(draft)


def _tables(
    buffer: "TrajectoryBuffer[Any, Any, Any]", records: Rows, version: int
) -> Iterator[tuple[str, Nest]]:
    steps, ring, index = buffer._steps, buffer._ring, buffer._ring.index
    infos = {name: x.arrays() for name, x in ring.infos.items()}
    lanes = index.lanes.copy()
    lanes[OPEN] = np.where(lanes[OPEN] < 0, -1, records.searchsorted(lanes[OPEN]))
    yield "lanes", {"index": lanes.T}
    flags = steps.autoreset.pending, steps.autoreset.fresh, buffer._joins
    latest = [as_text(to_host(x)) for x in steps.storage.latest()]
    yield "envs", {"flags": np.stack(flags, 1), "arrays": _by_position(latest)}
    if len(records):
        if ring.marks_finals:
            infos["episode_infos"][MISSING_FINAL] = index.records[:, MISSING].astype(bool)
        columns = {"index": index.records[:, : _width(version)], "infos": infos["episode_infos"]}
        yield "runs", take_rows(columns, records)
    columns = {"index": index.slots, "arrays": _by_position(ring.arrays)}
    columns |= {name: infos[name] for name in _STEP_INFOS}
    row_bytes = sum(to_host(x[:1]).nbytes for _, x in leaves(columns))
    size = _SHARD_BYTES // (row_bytes + steps.call_bytes // steps.fields.num_envs) + 1
    for start in range(0, index.filled, size):
        table = dict(take_rows(columns, slice(start, min(start + size, index.filled))))
        table["index"] = table["index"].copy()
        table["index"][:, RECORD] = records.searchsorted(table["index"][:, RECORD])
        yield "slots", table


def _width(version: int) -> int:
    return FLAGS if version == 1 else len(COLUMNS)


def _by_position(arrays: list[Array]) -> dict[str, Array]:
    return {str(i): x for i, x in enumerate(arrays)}


def _as_run(name: str, table: Nest) -> TrajectoryBatch:
    size = len(next(leaves(table))[1])
    fields: dict[str, Nest] = {key: {} for key in ("observations", "last_observations", "actions")}
    fields |= {
        "rewards": np.zeros(size, bool),
        "step_types": np.full(size, MID, np.int8),
        "lengths": np.array([size]),
        "env_infos": {name: map_leaves(lambda x: to_host(x).copy(), table)},  # to be frozen
    }
    return trusted(TrajectoryBatch, _NO_SPACES, fields)


def load_buffer(cls: Any, path: PathLike, device: Any) -> Any:
    """Read a buffer, on `device` if that is not None."""
    folder = resolve(path)
    pin = pin_stored(folder)
    try:
        manifest = read_any_manifest(folder)
        if not manifest.is_buffer:
            raise StorageError(
                f"{folder} holds a data set, not a saved TrajectoryBuffer. Make a buffer, and pass "
                "Dataset(path) to its extend()."
            )
        shards = (
            read_shards(folder, manifest.cls, manifest.env_spec, [x]) for x in manifest.shards
        )
        tables = (table for shard in shards for table in shard.env_infos.items())
        with _as_damage(folder):
            settings = json.loads(json.dumps(manifest.metadata[BUFFER]))  # in plain dicts and lists
            if expect(settings["version"], int) > VERSION:
                raise StorageError(f"{folder} was saved by a later release. Upgrade the package.")
            saved_on = settings["device"]
        device = _present(saved_on, folder) if device is None else resolve_device(device)
        with _as_damage(folder):
            buffer = cls(**_arguments(settings), device=device)
            _restore(buffer, settings, tables)
        return buffer
    finally:
        pin.release()


def _present(device: Any, folder: PathLike) -> Any:
    try:
        return None if device is None else resolve_device(device)
    except (ImportError, RuntimeError, TypeError) as error:
        raise StorageError(
            f"{folder} was saved on the device {device!r:.40}, which cannot be used here. Name "
            'another, as in load(path, device="cpu").'
        ) from error


@contextlib.contextmanager
def _as_damage(folder: PathLike) -> Iterator[None]:
    try:
        yield
    except (*MALFORMED, AttributeError, MemoryError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise StorageError(f"{folder} cannot be loaded as a buffer: {reason}.") from error


def _arguments(settings: dict[str, Any]) -> dict[str, Any]:
    env_spec = spec_from_json(settings["env_spec"])
    names = iter(settings["codecs"])

    def by_key(specs: Nest) -> Any:
        if isinstance(specs, Leaf):
            return next(names, None)
        members = specs.items() if isinstance(specs, dict) else enumerate(specs)
        return {key: by_key(sub) for key, sub in members}

    compression = by_key(env_spec._observation_leaves) if any(settings["codecs"]) else None
    sizes = {name: settings[name] for name in ("capacity", "num_envs")}
    return {"env_spec": env_spec, "compression": compression, **sizes}


def _restore(buffer: Any, settings: dict[str, Any], tables: Iterator[tuple[str, Nest]]) -> None:
    steps, ring, index = buffer._steps, buffer._ring, buffer._ring.index
    index.total, steps.started = expect(settings["total"], int), expect(settings["started"], bool)
    steps.autoreset.restore(settings["autoreset"])
    for name, paths in settings["omitted"].items():
        steps.fields.info_keys[name].omitted.update(map(tuple, paths))
    start, found = 0, set()
    for name, table in tables:
        found.add(name)
        if name == "lanes":
            index.lanes = _like(index.lanes.T, table["index"], name).T.copy()
        elif name == "envs":
            flags = _like(np.zeros((steps.fields.num_envs, 3), bool), table["flags"], name)
            pending, steps.autoreset.fresh, buffer._joins = flags.T.copy()
            steps.autoreset.pending = steps.autoreset.or_nobody(pending)
            steps.storage.from_reset = steps.autoreset.fresh
            for i, latest in enumerate(steps.storage.latest() if steps.started else ()):
                x = _checked(steps.observations.leaves[i], table["arrays"][str(i)], name)
                latest[...] = to_device(x, buffer._device)
        elif name == "runs":
            count = len(table["index"])
            index.records = np.zeros((count, len(COLUMNS)), np.int64)
            stored = index.records[:, : _width(settings["version"])]
            stored[...] = _like(stored, table["index"], name)
            infos, ring.marks_finals = without_missing_finals(table["infos"])
            ring.infos["episode_infos"].reserve(count)
            ring.infos["episode_infos"].replace(np.arange(count), infos, True)
        else:
            start = _restore_slots(buffer, table, start)
    if start != index.filled or not found >= {"lanes", "envs"}:
        raise ValueError("some of its shards are missing")
    index.check_and_map()
    ring.show()


def _restore_slots(buffer: Any, table: Nest, start: int) -> int:
    """Write some slots from `start` on, and return where they stop."""
    ring, slots = buffer._ring, slice(start, start + len(table["index"]))
    ring.index.slots[slots] = _like(ring.index.slots[slots], table["index"], "slots")
    blocks = [table["arrays"][str(i)] for i in range(len(ring.arrays))]
    for i, leaf in enumerate(ring.leaves):
        if i < len(ring.codecs) and ring.codecs[i]:  # each is checked when it is decoded
            blocks[i] = _like(take(ring.arrays[i], slots), blocks[i], "frames")
        else:
            blocks[i] = to_device(_checked(leaf, blocks[i], "slots"), buffer._device)
    _checked(STEP_TYPE, blocks[-1], "step_types")
    ring.write([(slots, slice(None))], blocks)
    for name in _STEP_INFOS:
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
