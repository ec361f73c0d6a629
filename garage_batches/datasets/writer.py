"""Writing a data set bit by bit: by batches, or by the steps of one environment."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, Self

from garage_batches.batches.constructor import on_host
from garage_batches.batches.runs import RunBatch
from garage_batches.collect.background import is_encoding
from garage_batches.collect.policy import check_info
from garage_batches.collect.streamed_run import SingleSteps, StreamedRun
from garage_batches.core.arguments import choose, type_of
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.errors import DataWarning, StorageError
from garage_batches.core.messages import Message
from garage_batches.core.sealed import Sealed
from garage_batches.core.types import ArrayLike, NestLike
from garage_batches.datasets.appending import SHARD_BYTES, ShardAppender
from garage_batches.datasets.destination import is_lerobot
from garage_batches.files.paths import PathLike, is_url
from garage_batches.files.remote import requests
from garage_batches.files.staging import destination
from garage_batches.store.compression import Compression
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.store.parts import Part
from garage_batches.tables.appender import Appender


class DatasetWriter(Sealed):
    """Adds runs to a folder, which it creates or continues, in bounded memory.

    It takes batches, with `append`, or the steps of one environment, with `start` and `add`.
    Batches become visible and durable, in one step, at each `flush()` and at `close()`. A run of
    steps does so when it ends. A writer that is dropped, or is still open when the program ends,
    closes itself. Only one writer can have a folder at a time. `len` and `num_steps` count all the
    runs and steps so far but the open run, so a program that was killed can tell where to resume.

    Args:
        path: The folder, or a URL for one of ours.
        env_spec: The spec of every run, and of the data that is there already.
        format: "dataset", which is ours, or "lerobot". By default the folder's, or else ours.
        compression: As for `save`, or for `write` of LeRobot. It applies to what this writer adds.
        metadata: Strict JSON. Its entries are added to the folder's, or replace them. A new LeRobot
            folder needs "fps".
        overwrite: Replace a folder of ours instead, at the first flush. An exception that leaves
            the `with` block then discards what was not flushed. Otherwise it is flushed. Dropping
            the writer before its first flush does not replace data either.
        fill_missing: Accept batches whose info keys differ, as `concatenate` does.
        shard_bytes: About how much data goes into one shard, before compression. A run is never
            split.
        storage_options: For a URL, the arguments of its fsspec file system, such as credentials.
    """

    def __init__(
        self,
        path: PathLike,
        env_spec: EnvSpec,
        *,
        format: Literal["dataset", "lerobot"] | None = None,
        compression: Compression | Literal["h264", "av1"] = None,
        metadata: Metadata | None = None,
        overwrite: bool = False,
        fill_missing: bool = False,
        shard_bytes: int = SHARD_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_spec(env_spec)
        choose("format", format, None, "dataset", "lerobot")
        if not shard_bytes >= 1:
            raise ValueError(f"shard_bytes must be at least 1, but is {shard_bytes}.")
        self._env_spec, self._overwrite = env_spec, overwrite
        self._steps: SingleSteps | None = None
        self._run: StreamedRun | None = None
        self._runs_before: int | None = None  # from when the open run begins to be stored
        self._has_stored = False  # whether the latest run was
        self._feeders: list[Any] = []  # the recordings of vector environments, with their open runs
        self._user, self._entered = (os.getpid(), threading.current_thread()), False
        path = destination(path, storage_options)
        arguments: Any = path, env_spec, compression, check_metadata(metadata)
        self._appender: Appender
        if format == "lerobot" or (format is None and not overwrite and is_lerobot(path)):
            if is_url(path):
                raise StorageError(
                    f"{path} is a URL, where a LeRobot folder cannot change in one step. Record in "
                    "a local folder, and upload that with write() or garage-batches convert."
                )
            if overwrite:
                raise ValueError("overwrite is for our own format. Remove the LeRobot folder.")
            from garage_batches.formats.lerobot.appending import LeRobotAppender

            self._appender = LeRobotAppender(*arguments)
        elif compression in ("h264", "av1"):
            raise ValueError(
                Message(
                    "$compression is for LeRobot. Pass $format.",
                    compression=compression,
                    format="lerobot",
                )
            )
        else:
            self._appender = self._shards = ShardAppender(
                *arguments, overwrite=overwrite, fill_missing=fill_missing, shard_bytes=shard_bytes
            )
        self._closed = self._failed = False
        # For the end of the program, when `__del__` comes too late to write anything. Holding the
        # appender keeps the collector from closing the lock before `__del__` has flushed.
        weakref.finalize(self, _at_exit, weakref.ref(self), self._appender)
        if is_url(path):
            requests.before_exit(functools.partial(_at_exit, weakref.ref(self), None))

    @property
    def env_spec(self) -> EnvSpec:
        """The spec of its runs."""
        return self._env_spec

    def append(self, batch: RunBatch[Any, Any, Any]) -> None:
        """Add the runs of an `EpisodeBatch` or a `TrajectoryBatch`: all, or none if it raises.

        Our folder holds episodes for as long as every batch in it was an `EpisodeBatch`. A LeRobot
        folder takes each batch at once, in files of its own.
        """
        if not isinstance(batch, RunBatch):
            raise TypeError(
                f"append() takes an EpisodeBatch or a TrajectoryBatch, not a {type_of(batch)}"
                ". A segment has to_trajectories(), and save() stores a batch of any type."
            )
        self._append(on_host(batch), recorded=False)

    def _append(self, batch: RunBatch[Any, Any, Any], *, recorded: bool) -> None:
        self._use()
        if self._runs_before is not None:
            self.end()
        self._appender.append(batch, recorded=recorded)

    def _accept(self, cls: type, part: Part) -> None:
        self._shards.accept(cls, part)

    def start(
        self, observation: NestLike, episode_infos: Mapping[Any, object] | None = None
    ) -> None:
        """Begin a run with what `env.reset` returned. One that is open is cut, and kept.

        LeRobot's task is the text under "task" in `episode_infos`, or else in the metadata.
        """
        self._use()
        steps = self._steps = self._steps or SingleSteps(self._env_spec)
        first = steps.see(observation, reset=True)
        self._appender.check_infos({"episode_infos": episode_infos})
        self.end()
        self._run = StreamedRun(steps, first, episode_infos, self._appender.sink)
        self._has_stored = False

    def add(
        self,
        action: NestLike,
        observation: NestLike,
        reward: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        infos: Mapping[Any, object] | None = None,
        *,
        agent_infos: Mapping[str, object] | None = None,
    ) -> None:
        """Take one call of `env.step`: its action, then what it returned.

        Values are checked and copied as in a `TrajectoryBuffer`, and a call that is refused changes
        nothing. Frames are encoded in the background. If that has fallen behind, the call waits.
        A step that ends its episode returns when the episode is stored.

        Raises:
            StorageError: An encoder has failed, and the open run is dropped.
        """
        if truncated is None:
            raise TypeError("truncated must be true or false, but is None.")
        check_info(agent_infos)
        self._act(action)
        self._observe((observation, reward, terminated, truncated, infos), agent_infos)

    def _act(self, action: NestLike) -> None:
        self._use()
        if (run := self._run) is None or run.is_over:
            raise RuntimeError("No run is open: a reset, and so start(), must come before a step.")
        try:
            run.act(action)
        except StorageError:
            self._drop_run()
            raise

    def _observe(self, outcome: tuple[Any, ...], agent_infos: Any) -> None:
        assert self._run is not None
        self._appender.check_infos({"env_infos": outcome[4], "agent_infos": agent_infos})
        self._run.observe(outcome, agent_infos)
        if self._run.is_over:
            self.end()

    def end(self) -> None:
        """Cut the open run, if there is one, and store it. That flushes.

        After a failure, such as a full disk, call it again or `discard` the run.
        """
        self._use()
        if (run := self._run) is not None and len(run):
            try:
                if self._runs_before in (None, len(self)):  # or it went in before an interrupt
                    self._runs_before = len(self)
                    self._appender.append(run.finish(), recorded=True)
            except StorageError:
                if run.has_failed:
                    self._drop_run()
                raise
            self._run, self._runs_before, self._has_stored = None, None, True
            self._appender.release_sinks()
        elif run is not None:
            self._drop_run()
        if self._has_stored:
            self._appender.flush()

    def discard(self) -> None:
        """Drop the open run, to record it again. A run that has ended is stored, and stays."""
        self._use()
        if self._run is None and self._has_stored:
            raise RuntimeError(
                "No run is open, and the last one is stored already. To be able to discard an "
                "episode, keep terminated and truncated false until you know."
            )
        self._drop_run()

    def _drop_run(self) -> None:
        run, self._run, self._runs_before, self._has_stored = self._run, None, None, False
        if run is not None:
            run.cancel()
            self._appender.release_sinks()

    def flush(self) -> None:
        """Commit what was appended. Each flush ends a shard. One that failed may be tried again."""
        self._use()
        self._appender.flush()

    def close(self) -> None:
        """End the open run, flush, and let the next writer in. A first Ctrl-C waits for that.

        Closing again finishes whatever an interrupt left undone. After a failure, such as a full
        disk, it tries again, if no other writer has had the folder since.
        """
        self._close(flush=True)

    @property
    def num_steps(self) -> int:
        """The number of steps so far, flushed or not."""
        return self._appender.counts[1]

    def __len__(self) -> int:
        return self._appender.counts[0]

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close(flush=error_type is None or not self._overwrite)

    def __del__(self) -> None:
        if getattr(self, "_failed", False):
            self._close(flush=False)  # which deletes the shards that were not committed
        if not getattr(self, "_closed", True):
            # The collector may run in a thread that closing would wait for.
            if is_encoding() or (is_url(self._appender.folder) and requests.is_serving()):
                threading.Thread(target=self._abandon, daemon=False).start()
            else:
                self._abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A DatasetWriter holds its folder's lock, and cannot be pickled or copied.")

    def _abandon(self) -> None:
        """Close a writer that nobody will. In a forked process it is still the parent's."""
        if self._closed or self._user[0] != os.getpid():
            return
        # An error may have ended the work early, and a part must not replace the whole.
        keeps = not (self._overwrite and (self._entered or self._shards.would_replace))
        loses = not keeps and (self._run or (len(self) and not self._shards.is_flushed))
        self._close(flush=keeps)
        if loses:
            warnings.warn(
                f"A DatasetWriter with overwrite=True was never closed, so "
                f"{self._appender.folder} stays as it was when it was last flushed or saved.",
                DataWarning,
                stacklevel=3,
            )

    def _close(self, *, flush: bool) -> None:
        try:
            self._finish(flush)
        except Exception:
            if not self._closed:  # the flush failed, and what it was to store is kept
                self._closed = self._failed = True
                self._appender.suspend()
            if flush or not self._failed:
                raise
        except BaseException:
            self._finish(flush)  # an interrupted write is taken up again
            raise

    def _finish(self, flush: bool) -> None:
        if self._failed:
            self._appender.resume()
            self._closed = self._failed = False
        if flush and not self._closed:
            self.flush()  # first, so that a run that cannot be stored takes nothing with it
            self.end()
            while self._feeders:
                self._feeders[0].close()
        self._closed = True
        self._drop_run()
        self._appender.close()

    def _use(self) -> None:
        if self._closed:
            raise StorageError(f"The writer of {self._appender.folder} is closed.")
        if self._user[1] is not (thread := threading.current_thread()):
            self._user = self._user[0], thread


def _at_exit(reference: "weakref.ref[DatasetWriter]", appender: Appender | None) -> None:
    """A daemon thread that is still running may be in the middle of a call."""
    if (writer := reference()) is not None:
        thread = writer._user[1]
        if thread is threading.current_thread() or not thread.is_alive():
            writer._abandon()
