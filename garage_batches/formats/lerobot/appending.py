"""Adding episodes to a LeRobot folder, for a `DatasetWriter`.

Each commit is written by the ordinary writer, in new files, and the journal moves those in. The
features never change: what is not among them is kept in our own subfolder.
"""

import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from garage_batches.batches.open_table import HeldRuns
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.collect.background import Sink
from garage_batches.core.arguments import choose
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.layout import RowType
from garage_batches.core.schema import contents, trusted
from garage_batches.core.spaces import Leaf
from garage_batches.core.unknown import BOUNDARIES, ENDINGS, REWARDS, require_known
from garage_batches.files import locks, writing
from garage_batches.files.errors import as_storage_error, failing_as
from garage_batches.files.journal import COMMITTED, Journal
from garage_batches.files.paths import PathLike, exists, names_in, resolve
from garage_batches.formats.lerobot import FORMAT, continuing
from garage_batches.formats.lerobot.continuing import COPY_IT
from garage_batches.formats.lerobot.declared import require_writable, with_info
from garage_batches.formats.lerobot.endings import FLAGS
from garage_batches.formats.lerobot.folder import INFO, Folder
from garage_batches.formats.lerobot.frames import codec_for
from garage_batches.formats.lerobot.own import OWN_LAYOUT, missing_own_file, own_layout
from garage_batches.formats.lerobot.sinks import ImageSink, VideoSink
from garage_batches.formats.lerobot.trial import Trial
from garage_batches.formats.lerobot.writer import Start, Writer, rate_of
from garage_batches.store.draft import require_same_spec
from garage_batches.store.metadata import Metadata
from garage_batches.store.spec_json import spec_from_json
from garage_batches.store.spooled import SpooledFrames
from garage_batches.store.transaction import lock_folder
from garage_batches.tables.appender import Appender
from garage_batches.tables.export import Export


class LeRobotAppender(Appender):
    """Commits each batch or run at once. The arguments are `DatasetWriter`'s."""

    def __init__(
        self, path: PathLike, env_spec: EnvSpec, compression: Any, metadata: Metadata
    ) -> None:
        choose("compression", compression, None, *FORMAT.compressions)
        FORMAT.check_spec(env_spec)
        self._env_spec, self._compression = env_spec, compression
        self._start: Start | None = None
        self._statistics: tuple[int, Mapping[str, Any]] = -1, {}  # after so many episodes
        self._videos: Path | None = None
        with failing_as("write", folder := resolve(path)):
            self.folder, self._journal = (
                folder,
                Journal(folder, (OWN_LAYOUT, INFO), continuing.marked),
            )
            if is_new := not (exists(folder / COMMITTED) or exists(folder / INFO)):
                self._plan_new(metadata)  # which refuses what it can before anything is touched
            writing.make_folder(folder, parents=True)
            self._lock = lock_folder(folder)
        try:
            self._journal.settle()
            self._journal.sweep()
            if not is_new or exists(folder / INFO):
                self._plan_continued(metadata)
                self._measured()  # now, so that the first episode does not wait for it
        except BaseException:
            locks.unlock(self._lock)
            raise

    def _plan_new(self, metadata: Metadata) -> None:
        if not all(name.startswith(".") for name in names_in(self.folder)):
            raise StorageError(
                f"{self.folder} is neither empty nor a LeRobot folder. Name another folder, or "
                "leave out format to continue one of ours."
            )
        self._trial = Trial(self._env_spec, self._compression, metadata, {})
        self._info, self._metadata = self._trial.info, {**metadata, **self._trial.info}

    def _plan_continued(self, metadata: Metadata) -> None:
        with contextlib.ExitStack() as stack, as_storage_error(self.folder):
            continuing.require_whole(folder := Folder(self.folder, stack))
            own, info = own_layout(folder), folder.info
            if own and (name := missing_own_file(folder, own)):
                raise StorageError(f"{name} is gone. {COPY_IT}")
            spec = spec_from_json(own["env_spec"]) if own else self._env_spec
        require_same_spec(self.folder, spec, self._env_spec)
        if metadata.get("fps", info["fps"]) != info["fps"]:
            raise StorageError(f"{self.folder} has {info['fps']} fps, not {metadata['fps']!r:.40}.")
        self._trial = Trial(self._env_spec, self._compression, info, own.get("fields", {}))
        self._trial.require_fit(self.folder, info["features"])
        self._info = info | {
            key: metadata[key] for key in ("robot_type", "tools") if key in metadata
        }
        if not info["total_episodes"]:  # lerobot describes its videos with the first one
            found = self._trial.info["features"]
            self._info["features"] = {name: found[name] for name in info["features"]}
        self._metadata = {**own.get("metadata", {}), **metadata, **self._info}

    def _started(self) -> Start:
        """What the folder has. A commit that was cut short is finished first."""
        if self._start is None:
            self._journal.settle()
            with as_storage_error(self.folder):
                is_new = not exists(self.folder / INFO)
                self._start = Start() if is_new else continuing.start_of(self.folder)
        return self._start

    def _measured(self) -> Mapping[str, Any]:
        """The statistics of what the folder has, with a sample to take quantiles of."""
        if (start := self._started()).episodes != self._statistics[0]:
            with as_storage_error(self.folder):
                self._statistics = start.episodes, continuing.measured(self.folder, start)
        return self._statistics[1]

    @property
    def counts(self) -> tuple[int, int]:
        """The episodes and their rows."""
        return self._started()[:2]

    def sink(self, path: KeyPath, leaf: Leaf) -> Sink:
        """A video or an image of each frame, as the feature has it. Other arrays wait raw."""
        layout, row_type = self._trial.layout, RowType(leaf.dtype, leaf.shape)
        name = next(n for n, at in layout.steps.items() if at == ("observations", path))
        if name not in layout.cameras:
            return SpooledFrames(self.folder, row_type, None)
        is_first = layout.channels_first[name]
        if layout.cameras[name] == "image":
            jpeg = self._compression == "jpeg" and name in layout.colour
            return ImageSink(row_type, is_first, self.folder, jpeg=jpeg)
        self._videos = self._videos or self._journal.scratch()
        video = self._videos / f"{writing.random_name()}.mp4"
        return VideoSink(
            row_type, is_first, video, rate_of(self._info), codec_for(self._compression)
        )

    def release_sinks(self) -> None:
        """Delete the videos."""
        if (videos := self._videos) is not None:
            self._videos = None
            self._journal.sweep(videos)

    def check_infos(self, infos: Mapping[str, Any]) -> None:
        """They must be numbers or text, and a step needs a value for each feature."""
        require_writable(infos, ())
        for declared in self._trial.declared if "env_infos" in infos else ():
            declared.rows(infos)

    def append(self, batch: RunBatch[Any, Any, Any], *, recorded: bool = False) -> None:
        """Commit the runs. Infos that are no features may differ from those of any other batch."""
        require_same_spec(self.folder, self._env_spec, batch.env_spec)
        if not len(batch):
            return
        start = self._started()
        source = HeldRuns(self._conformed(batch, is_first=not start.info))
        start = start._replace(statistics=copy.deepcopy(self._measured()), info=self._info)
        metadata = {**self._metadata, "features": self._info["features"]}
        staged = self._journal.scratch()
        try:
            with failing_as("write", self.folder), contextlib.ExitStack() as stack:
                export = Export(source, staged, self.folder, metadata, self._compression)
                writer = Writer(export, stack, start)
                for table in export.tables():
                    writer.add(table)
                writer.finish()
                continuing.fit_episodes(self.folder, staged)
                continuing.join_own_files(self.folder, staged, start)
            self._start, self._statistics = None, (-1, {})
            self._journal.commit(staged)
        finally:
            self._journal.sweep(staged)
        self._statistics = self.counts[0], writer.statistics

    def _conformed(self, batch: Any, *, is_first: bool) -> TrajectoryBatch[Any, Any]:
        """The runs with a value of its own type for each feature."""
        batch = batch.to_trajectories() if isinstance(batch, EpisodeBatch) else batch
        features, reward = self._info["features"], self._trial.layout.fields["rewards"][0]
        if is_first:  # a new folder has no features for what its first runs leave unknown
            lacking = [reward] * (REWARDS in batch.unknown)
            lacking += [*FLAGS.values()] * (ENDINGS in batch.unknown)
            features = {name: x for name, x in features.items() if name not in lacking}
        needed = [BOUNDARIES]
        needed += [REWARDS] * (reward in features)
        needed += [ENDINGS] * (not features.keys().isdisjoint(FLAGS.values()))
        require_known(batch.unknown, f"Adding it to {self.folder}", *needed)
        fields = self._trial.in_dtypes(contents(batch), features)
        for path, x in [(x.path, x.rows(fields, batch.num_steps)) for x in self._trial.declared]:
            fields = with_info(fields, path, x)
        self._info = self._info | {"features": features}
        return trusted(TrajectoryBatch, self._env_spec, fields)

    def flush(self) -> None:
        """Each batch is committed already."""
        self._started()

    def suspend(self) -> None:
        """Keep the open run's videos, until the next writer deletes them."""
        locks.unlock(self._lock)

    def resume(self) -> None:
        """Go on from what the folder has now."""
        with failing_as("write", self.folder):
            self._lock, self._start = lock_folder(self.folder), None

    def close(self) -> None:
        """Delete the scratch files."""
        if not self._lock.closed:
            try:
                self._started()
                self._journal.sweep()
            finally:
                locks.unlock(self._lock)
