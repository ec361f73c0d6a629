"""Changing a folder safely: the locks, the atomic commit, and clearing up."""

import contextlib
import errno
from io import FileIO
from pathlib import Path

from garage_batches.batches.runs import EpisodeBatch, no_episodes
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError
from garage_batches.files import locks, writing
from garage_batches.files.errors import failing_as
from garage_batches.files.paths import exists, names_in
from garage_batches.store.draft import Draft
from garage_batches.store.files import union_of
from garage_batches.store.manifest import (
    MANIFEST,
    Manifest,
    NewerVersionError,
    file_sets,
    is_stored,
    manifest_bytes,
    read_any_manifest,
    require_runs,
)
from garage_batches.store.metadata import NO_METADATA
from garage_batches.store.parts import Part
from garage_batches.store.shards import SHARD_NAME, Shard, check_sizes, remove_shard, write_shard
from garage_batches.store.spec_json import spec_to_json

_LOCK = ".garage_batches.lock"
NEXT = ".garage_batches.next"


class Transaction:
    """The sole right to change a folder. Readers see nothing of it until `commit`.

    Attributes:
        folder: The folder, as an absolute path.
        start: The draft to begin from, with the runs that are there unless they are overwritten.
        continues: Whether the folder has a manifest that stays good until something is added.
    """

    def __init__(self, folder: Path, env_spec: EnvSpec | None, *, overwrite: bool) -> None:
        self.folder = folder
        self.start = Draft(self.folder, EpisodeBatch, env_spec, [], None, NO_METADATA, {})
        self.continues = False
        self._left: bytes | None = None  # the manifest at `suspend`
        if env_spec:
            spec_to_json(env_spec)  # refuses a spec before anything is touched
        self._take(overwrite)

    def _take(self, overwrite: bool) -> None:
        with failing_as("write", self.folder):
            writing.make_folder(self.folder, parents=True)
            self._lock = lock_folder(self.folder)
            try:
                self._begin(overwrite)
            except BaseException:
                locks.unlock(self._lock)
                raise
        self._may_delete = True

    def _begin(self, overwrite: bool) -> None:
        names = names_in(self.folder)
        if MANIFEST not in names:
            if not (overwrite or NEXT in names) and any(map(SHARD_NAME.fullmatch, names)):
                raise StorageError(
                    f"{self.folder / MANIFEST} is missing, but its shards are there."
                )
            self._mark_as_new()
        else:
            try:
                old = read_any_manifest(self.folder)
            except StorageError as error:
                if isinstance(error, NewerVersionError) or not (
                    overwrite and is_stored(self.folder)
                ):
                    raise
                return
            self.start = self.start._replace(replaces_buffer=old.is_buffer)
            if not overwrite:
                self.start.check_kind(is_buffer=False)
                self._continue(old)
        self._sweep()

    def _mark_as_new(self) -> None:
        """Until the first commit, tell shards that a kill left from ones whose manifest is lost."""
        writing.touch(self.folder / NEXT)

    def _continue(self, old: Manifest) -> None:
        require_runs(self.folder, old)
        check_sizes(self.folder, old.shards)
        self.start.check_spec(old.env_spec)
        shards = [shard for shard in old.shards if shard.rows["step"]]
        layouts = [files.layout for files in file_sets(shards)]
        layout = union_of(layouts, old.env_spec) if shards else None
        self.start = Draft(self.folder, old.cls, old.env_spec, shards, layout, old.metadata, {})
        self.continues = True

    def commit(self, draft: Draft) -> None:
        """Replace the manifest, atomically and durably. An empty shard stands for no shards."""
        draft.check_values()  # of shards that other processes wrote
        shards = draft.shards or [write_shard(self.folder, [Part.of(no_episodes(draft.env_spec))])]
        self._publish(Manifest(draft.cls, draft.env_spec, shards, draft.metadata, draft.unknown))

    def _publish(self, manifest: Manifest) -> None:
        with failing_as("write", self.folder / MANIFEST):
            writing.write_file(self.folder / NEXT, [manifest.encode()])
            writing.replace(self.folder / NEXT, self.folder / MANIFEST)

    def suspend(self) -> None:
        """Let the next writer in, but keep the shards that are not committed, for `resume`."""
        self._may_delete, self._left = False, None
        with contextlib.suppress(OSError, StorageError):
            try:
                self._left = self._manifest_bytes()
            finally:
                locks.unlock(self._lock)

    def resume(self, shards: list[Shard]) -> None:
        """Take the folder again, unless another writer has changed it or deleted these shards."""
        with failing_as("write", self.folder):
            self._lock = lock_folder(self.folder)
            try:
                names = set(names_in(self.folder))
                if self._manifest_bytes() != self._left or {s.name for s in shards} - names:
                    raise StorageError(
                        f"Another writer has had {self.folder} since close() failed, so what was "
                        "not flushed can no longer be stored."
                    )
                check_sizes(self.folder, shards)
            except BaseException:
                locks.unlock(self._lock)
                raise
        self._may_delete = True

    def _manifest_bytes(self) -> bytes:
        return manifest_bytes(self.folder) if exists(self.folder / MANIFEST) else b""

    def close(self) -> None:
        """Delete the shards that the manifest on disk does not list, and let the next writer in.

        A call that was interrupted can be repeated.
        """
        try:
            if self._may_delete:
                self._sweep()
        finally:
            self._may_delete = False  # from here on, unlisted shards may be the next writer's
            with failing_as("unlock", self.folder):
                locks.unlock(self._lock)

    def _sweep(self) -> None:
        # Whatever stops this only leaves files for the next writer to delete.
        with contextlib.suppress(OSError, StorageError):
            names = set(names_in(self.folder))
            if MANIFEST in names:
                names -= {shard.name for shard in read_any_manifest(self.folder).shards}
            if unlisted := list(filter(SHARD_NAME.fullmatch, names)):
                writing.sync(self.folder)  # the manifest that listed them must not come back
                locks.require_unpinned(self.folder)  # later readers get the present manifest
                for name in unlisted:
                    remove_shard(self.folder / name)


def lock_folder(folder: Path) -> FileIO:
    """Take the writers' lock of a folder, or refuse."""
    try:
        return locks.lock(folder / _LOCK)
    except BlockingIOError:
        raise StorageError(f"{folder} is in use by another writer.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise StorageError(
            f"Cannot lock {folder}: {error.strerror}. A writer needs a file system with flock. "
            "Write to a local disk, and copy the folder afterwards."
        ) from error
