"""The commands that write a data set: `convert` and `collect`."""

import contextlib
import shutil
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from garage_batches.cli.inputs import find_policy, make_env, open_reader
from garage_batches.cli.terminal import WrongCall, describe, one_line, progress
from garage_batches.collect.collector import Collector
from garage_batches.core.errors import BatchError, StorageError
from garage_batches.formats import dataset
from garage_batches.formats.errors import check_interrupt, interruptible
from garage_batches.formats.reader import OnInvalid, Reader
from garage_batches.formats.registry import by_suffix
from garage_batches.formats.writer import write_stream
from garage_batches.store import system
from garage_batches.store.writer import DatasetWriter

# These name formats that are not written, so a folder is surely not what is meant.
_OTHER_SUFFIXES = (".npz", ".npy", ".csv", ".json", ".pkl")
_FLUSH_SECONDS = 30


def convert(arguments: Namespace) -> int:
    """Write a data set in another format, a little at a time."""
    out, format = _destination(arguments)
    with open_reader(arguments) as reader:
        sizes = _copy(reader, arguments.on_invalid, out, format)
    reader.warn(describe)
    return _done(out, format, *sizes)


def collect(arguments: Namespace) -> int:
    """Record episodes of an environment, writing them as they finish."""
    out, format = _destination(arguments)
    policy = find_policy(arguments.policy) if arguments.policy else None
    with make_env(arguments) as env:
        # Seeded like the environment, the random actions would repeat its random numbers.
        env.action_space.seed(None if arguments.seed is None else arguments.seed + 1)
        collector = Collector(env, policy or (lambda _: env.action_space.sample()), arguments.seed)
        # A policy or a format that cannot work should fail at once, and leave nothing behind.
        first = _episode(collector, 0)
        with tempfile.TemporaryDirectory() as trial:
            write_stream(
                lambda: [first.to_trajectories()], first.env_spec, Path(trial, "a"), format
            )
        # The inner block uses up an interrupt, so that the finished episodes are still converted.
        with _recording(out, format) as folder, interruptible():
            sizes = _record(collector, first, arguments.episodes, folder)
    return _done(out, format, *sizes)


@contextlib.contextmanager
def _recording(out: Path, format: str) -> Iterator[Path]:
    """The folder to record in. For another format it is converted, however the recording ends."""
    if format == dataset.FORMAT.name:
        yield out
        return
    folder = out.with_name(f"{out.name}.recording-{system.random_name()[:8]}")
    system.make_folder(folder, parents=True)
    try:
        yield folder
    finally:
        try:
            with Reader(folder) as reader:
                _copy(reader, "raise", out, format)
        except (StorageError, ImportError) as error:
            raise StorageError(f"{error} The episodes are kept in {folder}.") from error
        shutil.rmtree(folder)


def _destination(arguments: Namespace) -> tuple[Path, str]:
    out = Path(arguments.out).expanduser()
    if not system.is_vacant(system.resolve(arguments.out)):
        raise WrongCall(f"{out} exists already. Remove it, or choose another name.")
    formats = by_suffix()
    format = arguments.to or formats.get(out.suffix.lower())
    if not format and out.suffix.lower() in _OTHER_SUFFIXES:
        raise WrongCall(
            f"{out.suffix} files are not written. Use {', '.join(formats)} or a folder."
        )
    return out, format or dataset.FORMAT.name


def _copy(reader: Reader, on_invalid: OnInvalid, out: Path, format: str) -> list[int]:
    sizes = [0, 0]

    def batches() -> Any:
        sizes[:] = 0, 0
        for batch in reader.batches(on_invalid):
            sizes[:] = sizes[0] + len(batch), sizes[1] + batch.num_steps
            yield batch

    write_stream(batches, reader.env_spec, out, format)
    return sizes


def _record(collector: Collector, first: Any, episodes: int, out: Path) -> tuple[int, int]:
    with (
        DatasetWriter(out, collector.env_spec, fill_missing=True) as writer,
        progress(episodes) as tell,
    ):
        flushed = time.monotonic()
        for done in range(episodes):
            writer.append(_episode(collector, done) if done else first)
            if time.monotonic() > flushed + _FLUSH_SECONDS:
                writer.flush()
                flushed = time.monotonic()
            tell(done + 1)
            check_interrupt()
        return len(writer), writer.num_steps


def _episode(collector: Collector, number: int) -> Any:
    try:
        return collector.episodes(1)
    except Exception as error:  # from the user's policy or environment
        raise BatchError(f"Episode {number} failed: {type(error).__name__}: {error}") from error


def _done(out: Path, format: str, episodes: int, steps: int) -> int:
    print(f"{one_line(out)}: wrote {episodes:,} episodes and {steps:,} steps as {format}")
    return 0
