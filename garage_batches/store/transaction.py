"""Changing a folder safely: the locks, the atomic commit, and clearing up."""

import contextlib
import errno
from collections.abc import Sequence
from io import FileIO
from pathlib import Path
from typing import Any

from garage_batches.batches.runs import EpisodeBatch, RunBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError, StorageError
from garage_batches.store import system
from garage_batches.store.layout import Layout
from garage_batches.store.manifest import (
    MANIFEST,
    Manifest,
    NewerVersionError,
    is_stored,
    joined_infos,
    layouts_of,
    read_manifest,
)
from garage_batches.store.shards import SHARD_NAME, Shard, check_sizes, remove_shard
from garage_batches.store.spec_json import spec_to_json
from garage_batches.store.system import PathLike, failing_as, resolve

_LOCK = ".garage_batches.lock"
_NEXT = ".garage_batches.next"


class Transaction:
    """The sole right to change a folder. Readers see nothing of it until `commit`.

    Attributes:
        folder: Where shards are to be written.
        cls: The type that the next commit will record.
        env_spec: The spec that it will record. If None was given, the first that it meets.
        shards: The shards that it will list.
    """

    def __init__(
        self,
        path: PathLike,
        env_spec: EnvSpec | None,
        *,
        overwrite: bool,
        fill_missing: bool = False,
    ) -> None:
        self.folder = resolve(path)
        self.env_spec: Any = env_spec
        self.cls: Any = EpisodeBatch
        self.shards: list[Shard] = []
        self._fill_missing = fill_missing
        if env_spec:
            spec_to_json(env_spec)  # refuses a spec before anything is touched
        with failing_as("write", self.folder):
            system.make_folder(self.folder, parents=True)
            self._lock = _lock(self.folder)
            try:
                self._begin(overwrite)
            except BaseException:
                system.unlock(self._lock)
                raise
        self._admitted: set[Layout] = set()
        self._infos = joined_infos(layouts_of(s for s in self.shards if s.rows["step"]))
        self._layouts: dict[Layout, Layout] = {}

    def _begin(self, overwrite: bool) -> None:
        names = system.names_in(self.folder)
        if MANIFEST not in names:
            if not (overwrite or _NEXT in names) and any(map(SHARD_NAME.fullmatch, names)):
                raise StorageError(
                    f"{self.folder / MANIFEST} is missing, but its shards are there."
                )
            # Until the first commit, this tells shards that a kill left from ones that were lost.
            system.touch(self.folder / _NEXT)
        else:
            try:
                old = read_manifest(self.folder)
            except StorageError as error:
                if isinstance(error, NewerVersionError) or not (
                    overwrite and is_stored(self.folder)
                ):
                    raise
                return
            if not overwrite:
                require_runs(self.folder, old)
                check_sizes(self.folder, old.shards)
                self.check_spec(old.env_spec)
                self.cls, self.env_spec, self.shards = old
        self._sweep()

    def check_spec(self, env_spec: EnvSpec) -> None:
        """Refuse a spec other than this one's."""
        self.env_spec = self.env_spec or env_spec
        if difference := spec_difference(self.env_spec, env_spec):
            raise BatchError(f"{self.folder} can hold only one spec: {difference}.", "env_spec")

    def admit(self, layout: Layout) -> None:
        """Refuse a layout whose infos cannot be joined to those so far."""
        if layout in self._admitted:
            return
        try:
            self._infos = joined_infos([layout], self._infos, fill_missing=self._fill_missing)
        except BatchError as error:
            message = f"The new data (batch 1) does not join {self.folder} (batch 0): {error}"
            raise BatchError(message, error.field, error.path) from None
        self._admitted.add(layout)

    def add(self, cls: Any, shards: Sequence[Shard]) -> None:
        """List written shards of a batch of the type `cls` in the next commit."""
        if self.shards and not self.shards[0].rows["step"]:
            self.shards = []  # an empty shard stands only where there is no other
        self.cls = self.cls if self.shards and cls is EpisodeBatch else cls
        shared = self._layouts.setdefault  # a layout takes more memory than the rest of a shard
        self.shards += [
            shard._replace(layout=shared(shard.layout, shard.layout)) for shard in shards
        ]

    def commit(self) -> None:
        """Replace the manifest, atomically and durably."""
        data = Manifest(self.cls, self.env_spec, self.shards).encode()
        with failing_as("write", self.folder / MANIFEST):
            system.write_file(self.folder / _NEXT, [data])
            system.replace(self.folder / _NEXT, self.folder / MANIFEST)

    def close(self) -> None:
        """Delete the shards that the manifest on disk does not list, and let the next writer in."""
        try:
            self._sweep()
        finally:
            with failing_as("unlock", self.folder):
                system.unlock(self._lock)

    def _sweep(self) -> None:
        # Whatever stops this only leaves files for the next writer to delete.
        with contextlib.suppress(OSError, StorageError):
            names = set(system.names_in(self.folder))
            if MANIFEST in names:
                names -= {shard.name for shard in read_manifest(self.folder).shards}
            if unlisted := list(filter(SHARD_NAME.fullmatch, names)):
                system.sync(self.folder)  # the manifest that listed them must not come back
                system.require_unpinned(self.folder)  # later readers get the present manifest
                for name in unlisted:
                    remove_shard(self.folder / name)


def _lock(folder: Path) -> FileIO:
    try:
        return system.lock(folder / _LOCK)
    except BlockingIOError:
        raise StorageError(f"{folder} is in use by another writer.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise StorageError(
            f"Cannot lock {folder}: {error.strerror}. A writer needs a file system with flock. "
            "Write to a local disk, and copy the folder afterwards."
        ) from error


def require_runs(folder: Path, manifest: Manifest) -> None:
    """Refuse a folder that holds transitions or a segment."""
    if not issubclass(manifest.cls, RunBatch):
        raise StorageError(
            f"{folder} holds a {manifest.cls.__name__}, but this needs runs: an EpisodeBatch or a "
            "TrajectoryBatch. load() reads any type."
        )
