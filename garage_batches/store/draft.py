"""What a commit to a folder is to record, and the checks of whatever is added to that."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from garage_batches.batches.runs import EpisodeBatch
from garage_batches.core.casts import holds
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError, KeyPath, StorageError
from garage_batches.core.nest import EMPTY
from garage_batches.core.schema import contents
from garage_batches.core.unknown import KNOWN, Unknown
from garage_batches.files.remote.urls import afresh
from garage_batches.store.exactness import doubtful, exact_dtype, leaves_at
from garage_batches.store.files import Fields, FileSet, union_of
from garage_batches.store.manifest import Manifest, file_sets
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.store.parts import Part
from garage_batches.store.shards import Shard, unread_fields


class Draft(NamedTuple):
    """What a commit is to record. Each change makes a new draft, so none is ever half made.

    Attributes:
        folder: Where shards are to be written.
        cls: The type of the batch.
        env_spec: Its spec. If None was given, the first that is met.
        shards: The shards to list.
        layout: The union of the layouts so far, or None while there are no runs.
        metadata: What to record beside the data.
        admitted: The sets of files that have joined it, each mapped to a copy for shards to share.
        unknown: That of transitions, which have no runs to record it in.
        exact: For each leaf whose dtypes leave a doubt, one that holds its values so far, or None
            if they have not been read.
        replaces_buffer: Whether the folder has a saved buffer. None if it has no sound manifest.
    """

    folder: Path
    cls: Any
    env_spec: Any
    shards: list[Shard]
    layout: Fields | None
    metadata: Metadata
    admitted: dict[FileSet, FileSet]
    unknown: Unknown = KNOWN
    exact: Mapping[KeyPath, np.dtype[Any] | None] = EMPTY
    replaces_buffer: bool | None = None

    def check_spec(self, env_spec: EnvSpec) -> None:
        """Refuse a spec other than this one's."""
        require_same_spec(self.folder, self.env_spec or env_spec, env_spec)

    def check_kind(self, is_buffer: bool) -> None:
        """Refuse to replace a data set by a saved buffer, or the reverse."""
        if self.replaces_buffer not in (None, is_buffer):
            old, new = ("a data set", "a saved TrajectoryBuffer")[:: 1 if is_buffer else -1]
            raise StorageError(
                f"{self.folder} holds {old}, which is not replaced by {new}. Name another folder, "
                "or remove this one."
            )

    def admit(self, cls: type, env_spec: EnvSpec, files: FileSet, *, fill_missing: bool) -> Self:
        """Make room for runs of the type `cls`, or refuse infos that do not join those so far."""
        cls = self.cls if self.layout and cls is EpisodeBatch else cls
        if files in self.admitted:
            return self._replace(cls=cls)
        layouts = [self.layout, files.layout] if self.layout else [files.layout]
        with self._joining():
            layout = union_of(layouts, env_spec, fill_missing=fill_missing)
        if not self.admitted:
            layouts += [x.layout for x in file_sets(self.shards)]
        return self._replace(
            cls=cls,
            env_spec=self.env_spec or env_spec,
            layout=layout,
            admitted=self.admitted | {files: files},
            exact={**dict.fromkeys(doubtful(layouts)), **self.exact},
        )

    def check_values(self, new: Sequence[Part] = (), waiting: Iterable[Part] = ()) -> Self:
        """Refuse values that no dtype holds together with those in the shards and in `waiting`.

        The earlier values are read only when the new ones do not fit the dtype so far.
        """
        if not self.exact:
            return self
        exact, fields, old = dict(self.exact), [contents(x.batch) for x in new], None
        folder = afresh(self.folder)  # with the shards that were written since it was opened
        for path, dtype in self.exact.items():
            if dtype is None or not all(holds(dtype, x) for x in leaves_at(path, fields)):
                old = old or [
                    *(unread_fields(folder, shard) for shard in self.shards),
                    *(contents(x.batch) for x in waiting),
                ]
                with self._joining():
                    exact[path] = exact_dtype(path, [*old, *fields])
        return self._replace(exact=exact)

    @contextlib.contextmanager
    def _joining(self) -> Iterator[None]:
        try:
            yield
        except BatchError as error:
            message = f"The new data (batch 1) does not join {self.folder} (batch 0): {error}"
            raise BatchError(message, error.field, error.path) from None

    def describe(self, metadata: Metadata) -> Self:
        """Record these entries too, in place of any of the same names."""
        metadata = check_metadata({**self.metadata, **metadata})
        self.check_kind(Manifest(self.cls, self.env_spec, [], metadata).is_buffer)
        return self._replace(metadata=metadata)

    def add(self, shards: Sequence[Shard]) -> Self:
        """List written shards too."""
        return self._replace(shards=[*self.shards, *shards])


def require_same_spec(folder: Path, held: EnvSpec, given: EnvSpec) -> None:
    """Refuse runs of another spec than that of the folder that they are for."""
    if difference := spec_difference(held, given):
        message = f"{folder} can hold only one spec: {difference}."
        if difference.startswith("env_spec.max_episode_length"):
            message += (
                " To add runs with another limit, give the writer the folder's spec, "
                "Dataset(path).env_spec, and append batch.evolve(env_spec=writer.env_spec)."
            )
        raise BatchError(message, "env_spec")
