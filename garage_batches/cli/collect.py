"""The command that records episodes of an environment."""

import contextlib
import json
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from garage_batches.cli.inputs import find_policy, make_env
from garage_batches.cli.outputs import check_codecs, check_rate, new_output, report_written
from garage_batches.cli.terminal import complain, progress
from garage_batches.collect.collector import Collector
from garage_batches.core.errors import BatchError, StorageError
from garage_batches.core.messages import Message
from garage_batches.datasets.reading import Reader
from garage_batches.datasets.streaming import Streamed
from garage_batches.datasets.writer import DatasetWriter
from garage_batches.datasets.writing import try_out, write_table
from garage_batches.files import writing
from garage_batches.files.paths import is_url
from garage_batches.formats import dataset
from garage_batches.store.metadata import SEEDS, check_metadata
from garage_batches.tables.errors import check_interrupt, interruptible

_FLUSH_SECONDS = 30


def collect(arguments: Namespace) -> int:
    """Record episodes of an environment, writing them as they finish."""
    out, format = new_output(arguments)
    policy = find_policy(arguments.policy) if arguments.policy else None
    with make_env(arguments) as env:
        # Seeded like the environment, the random actions would repeat its random numbers.
        env.action_space.seed(None if arguments.seed is None else arguments.seed + 1)
        collector = Collector(env, policy or (lambda _: env.action_space.sample()), arguments.seed)
        spec = collector.env_spec
        check_codecs(arguments.compression, format, spec)
        check_rate(arguments, format, {})
        metadata = _provenance(env, arguments.seed)
        metadata |= {"fps": arguments.fps} if arguments.fps else {}
        stored = {"metadata": metadata, "compression": arguments.compression}
        recorded = stored if format == dataset.FORMAT.name else {"metadata": metadata}
        # A policy or a format that cannot work should fail at once, and leave nothing behind.
        first = _episode(collector, 0)
        with writing.temporary_folder() as trial:
            try_out(first, trial / "a", format, metadata, arguments.compression)
        # The inner block uses up an interrupt, so that the finished episodes are still converted.
        with _recording(out, format, arguments.compression) as folder, interruptible():
            sizes = _record(collector, first, arguments.episodes, folder, recorded)
    return report_written(out, format, *sizes)


@contextlib.contextmanager
def _recording(out: Path, format: str, compression: Any) -> Iterator[Path]:
    """The folder to record in. For another format it is converted, however the recording ends."""
    if format == dataset.FORMAT.name:
        yield out
        return
    name = f"{out.name}.recording-{writing.random_name()[:8]}"
    folder = Path(name) if is_url(out) else out.with_name(name)
    writing.make_folder(folder, parents=True)
    try:
        yield folder
    finally:
        try:
            with Reader(folder) as reader:
                write_table(Streamed(reader, "raise"), out, format, {}, compression)
        except (StorageError, ImportError) as error:
            raise StorageError(
                Message(str(error), f" The episodes are kept in {folder}.")
            ) from error
        writing.remove_tree(folder)


def _provenance(env: Any, seed: int | None) -> dict[str, Any]:
    """What makes the environment again. Only the first reset is seeded."""
    metadata = {"env_id": env.spec.id} | ({} if seed is None else {"seed": seed, SEEDS: [seed]})
    try:
        return metadata | dict(check_metadata({"env_spec": json.loads(env.spec.to_json())}))
    except (ValueError, TypeError) as error:
        complain("warning", f"The environment's spec is not recorded, as it is not JSON: {error}")
        return metadata


def _record(
    collector: Collector, first: Any, episodes: int, out: Path, stored: dict[str, Any]
) -> tuple[int, int]:
    with (
        DatasetWriter(out, collector.env_spec, fill_missing=True, **stored) as writer,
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
