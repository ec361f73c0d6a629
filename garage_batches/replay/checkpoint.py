"""A `TrajectoryBuffer`'s state in a folder, which the store writes and checks.

The settings are in the metadata. Each table is a shard of one run in empty spaces, whose
`env_infos[name]` has the table's arrays.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.schema import trusted
from garage_batches.core.step_type import MID
from garage_batches.core.transfer import resolve_device
from garage_batches.datasets.destination import begin
from garage_batches.files.paths import PathLike, locate
from garage_batches.replay import version_1
from garage_batches.replay.state import VERSION, arguments_of, restore, settings_of, tables_of
from garage_batches.store.folder import pin_stored
from garage_batches.store.manifest import BUFFER, read_any_manifest
from garage_batches.store.parts import Part
from garage_batches.store.shards import read_shards, write_shard
from garage_batches.store.spec_json import MALFORMED, expect, spec_from_json, spec_to_json

_NO_SPACES = EnvSpec(spaces.Dict({}), spaces.Dict({}))


def save_buffer(buffer: Any, path: PathLike) -> None:
    """Write a buffer that is settled and locked."""
    settings = settings_of(buffer) | {"env_spec": spec_to_json(buffer.env_spec)}
    with contextlib.closing(begin(path, _NO_SPACES, overwrite=True)) as transaction:
        draft = transaction.start._replace(cls=TrajectoryBatch).describe({BUFFER: settings})
        for name, table in tables_of(buffer):
            draft = draft.add([write_shard(draft.folder, [Part.of(_as_run(name, table))])])
        transaction.commit(draft)


def _as_run(name: str, table: Nest) -> TrajectoryBatch:
    size = len(next(leaves(table))[1])
    fields: dict[str, Nest] = {key: {} for key in ("observations", "last_observations", "actions")}
    fields |= {
        "rewards": np.zeros(size, bool),
        "step_types": np.full(size, MID, np.int8),
        "lengths": np.array([size]),
        "env_infos": {name: table},
    }
    return trusted(TrajectoryBatch, _NO_SPACES, fields)


def load_buffer(cls: Any, path: PathLike, device: Any) -> Any:
    """Read a buffer, on `device` if that is not None."""
    folder = locate(path)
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
        tables: Iterator[tuple[str, Nest]] = (
            table for shard in shards for table in shard.env_infos.items()
        )
        with _as_damage(folder):
            settings = json.loads(json.dumps(manifest.metadata[BUFFER]))  # in plain dicts and lists
            if expect(settings["version"], int) > VERSION:
                raise StorageError(f"{folder} was saved by a later release. Upgrade the package.")
            saved_on = settings["device"]
        device = _present(saved_on, folder) if device is None else resolve_device(device)
        with _as_damage(folder):
            settings["env_spec"] = spec_from_json(settings["env_spec"])
            buffer = cls(**arguments_of(settings), device=device)
            if settings["version"] == 1:
                settings = version_1.upgraded_settings(settings)
                tables = version_1.upgraded_tables(tables, buffer.env_spec)
            restore(buffer, settings, tables)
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
