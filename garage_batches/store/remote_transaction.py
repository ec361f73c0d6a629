"""Changing a folder at a URL: under a lease, and by a swap of its manifest."""

import contextlib

from garage_batches.core.errors import StorageError
from garage_batches.files import writing
from garage_batches.files.paths import exists, names_in
from garage_batches.files.remote import uploads
from garage_batches.files.remote.leases import Lease
from garage_batches.files.remote.urls import Url
from garage_batches.store.manifest import MANIFEST, Manifest, manifest_bytes, parse_manifest
from garage_batches.store.shards import FILE_NAME, SHARD_NAME, Shard
from garage_batches.store.transaction import NEXT, Transaction


class RemoteTransaction(Transaction):
    """A commit succeeds only if the manifest is still the one that this writer last saw or wrote.

    That stops a writer that lost its lease by being cut off for a while.

    Nothing tells which shards are in use. So it deletes only those that were unlisted when it
    began, and only after a commit of its own, when their writer can no longer commit them. The
    shards that it replaces stay for their readers, until the next writer.
    """

    folder: Url

    def _take(self, overwrite: bool) -> None:
        self._lease = Lease(self.folder)
        try:
            self._lease.hold()
            self.folder.place.forget()  # the last writer may have committed meanwhile
            self._look(overwrite)
        except BaseException:
            self._lease.release()
            raise

    def _look(self, overwrite: bool) -> None:
        path = self.folder / MANIFEST
        old = manifest_bytes(self.folder) if exists(path) else None
        # A commit that failed may have been made all the same, so it is expected too.
        self._expected, self._leftovers = [old], [self.folder / NEXT] * (old is None)
        self._begin(overwrite)
        with contextlib.suppress(StorageError):
            listed = {shard.name for shard in parse_manifest(path, old).shards} if old else set()
            for name in filter(SHARD_NAME.fullmatch, set(names_in(self.folder)) - listed):
                files = filter(FILE_NAME.fullmatch, names_in(self.folder / name))
                self._leftovers += (self.folder / name / file for file in files)

    def _mark_as_new(self) -> None:
        uploads.swap(self.folder / NEXT, [None], b"\n")

    def _publish(self, manifest: Manifest) -> None:
        self._lease.hold()
        self._expected.append(data := manifest.encode(commit=writing.random_name()))
        if not uploads.swap(self.folder / MANIFEST, self._expected, data):
            raise StorageError(
                f"Another writer has changed {self.folder} while this one was cut off from it, so "
                "what was not flushed is not stored. Give each writer a folder of its own."
            )
        self._expected = [data]
        leftovers, self._leftovers = self._leftovers, []
        with contextlib.suppress(StorageError):  # which leaves them to the next writer
            uploads.remove(leftovers)

    def suspend(self) -> None:
        """Let the next writer in."""
        self._lease.release()

    def resume(self, shards: list[Shard]) -> None:
        """The next commit takes the lease, and finds out whether another writer has had it."""

    def close(self) -> None:
        """Shards that are not committed are left to the next writer."""
        self._lease.release()

    def _sweep(self) -> None:
        """Nothing may be deleted before a commit."""
