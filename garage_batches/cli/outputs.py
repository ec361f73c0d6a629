"""The commands that write a data set: `convert` and `collect`."""

import contextlib
import json
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from garage_batches.cli.destination import destination_of
from garage_batches.cli.editing import check_edits, read_edited
from garage_batches.cli.inputs import find_policy, make_env, new_reader, size_on_disk
from garage_batches.cli.terminal import (
    WrongCall,
    as_wrong_call,
    complain,
    describe,
    in_bytes,
    one_line,
    progress,
)
from garage_batches.collect.collector import Collector
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, StorageError
from garage_batches.core.images import is_image_like
from garage_batches.core.messages import Message
from garage_batches.core.nest import leaves, member
from garage_batches.datasets.dataset import Dataset
from garage_batches.datasets.reading import Reader
from garage_batches.datasets.streaming import InTurn, Streamed
from garage_batches.datasets.writer import DatasetWriter
from garage_batches.datasets.writing import check_compression, try_out, write_table
from garage_batches.files import writing
from garage_batches.files.paths import is_url
from garage_batches.files.staging import is_vacant, require_finished
from garage_batches.formats import dataset
from garage_batches.formats.registry import FORMATS, by_suffix
from garage_batches.store.compression import Compression, codecs_for
from garage_batches.store.metadata import SEEDS, Metadata, check_metadata
from garage_batches.tables.errors import check_interrupt, interruptible

# These name formats that are not written, so a folder is surely not what is meant.
_OTHER_SUFFIXES = (".npz", ".npy", ".csv", ".json", ".pkl")
_FLUSH_SECONDS = 30
_MANY_TIMES = 4
_LEROBOT = "lerobot"


def convert(arguments: Namespace) -> int:
    """Edit or join data sets, or write one in another format, a little at a time."""
    out, format = _destination(arguments)
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(new_reader(arguments, path)) for path in arguments.paths]
        check_edits(arguments, readers)
        for reader in readers:
            _check_rate(arguments, format, reader.metadata)
        streams, view = read_edited(arguments, readers)
        _check_codecs(compression := arguments.compression, format, view.env_spec)
        is_ours = format == dataset.FORMAT.name
        # Frames stay as they are stored between our own folders, or where a codec is named.
        may_copy = is_ours and (compression is not None or all(x.format == format for x in readers))
        if format != _LEROBOT and not (may_copy and view._table.has_frames):
            _warn_of_growth(view, [x.path for x in readers], format, compression)
        with progress(len(view), "writing") as tell:
            source = InTurn(view._open_source, streams, tell)
            write_table(
                source, out, format, {}, "none" if is_ours and not may_copy else compression
            )
    for reader in readers:
        reader.warn(describe)
    return _done(out, format, len(view), view.num_steps)


def collect(arguments: Namespace) -> int:
    """Record episodes of an environment, writing them as they finish."""
    out, format = _destination(arguments)
    policy = find_policy(arguments.policy) if arguments.policy else None
    with make_env(arguments) as env:
        # Seeded like the environment, the random actions would repeat its random numbers.
        env.action_space.seed(None if arguments.seed is None else arguments.seed + 1)
        collector = Collector(env, policy or (lambda _: env.action_space.sample()), arguments.seed)
        spec = collector.env_spec
        _check_codecs(arguments.compression, format, spec)
        _check_rate(arguments, format, {})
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
    return _done(out, format, *sizes)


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


def _destination(arguments: Namespace) -> tuple[Path, str]:
    require_finished(found := destination_of(arguments.out, arguments))
    out = found if is_url(found) else Path(arguments.out).expanduser()
    if not is_vacant(found):
        raise WrongCall(f"{out} exists already. Remove it, or choose another name.")
    formats = by_suffix()
    format = arguments.to or formats.get(out.suffix.lower())
    if not format and out.suffix.lower() in _OTHER_SUFFIXES:
        raise WrongCall(
            f"{out.suffix} files are not written. Use {', '.join(formats)} or a folder."
        )
    format = format or dataset.FORMAT.name
    with as_wrong_call():
        check_compression(arguments.compression, FORMATS[format])
    return out, format


def _check_codecs(compression: Compression, format: str, spec: EnvSpec) -> None:
    if compression not in (None, "none") and format == dataset.FORMAT.name:
        with as_wrong_call():
            codecs = codecs_for(compression, spec)
        if not any(codec for _, codec in leaves(codecs)):
            complain("warning", "--compression has no effect, as no observation is like an image.")


def _check_rate(arguments: Namespace, format: str, known: Metadata) -> None:
    if format == _LEROBOT and not (arguments.fps or isinstance(known.get("fps"), (int, float))):
        raise WrongCall("LeRobot needs the number of steps a second. Give it, as in --fps 30.")


def _provenance(env: Any, seed: int | None) -> dict[str, Any]:
    """What makes the environment again. Only the first reset is seeded."""
    metadata = {"env_id": env.spec.id} | ({} if seed is None else {"seed": seed, SEEDS: [seed]})
    try:
        return metadata | dict(check_metadata({"env_spec": json.loads(env.spec.to_json())}))
    except (ValueError, TypeError) as error:
        complain("warning", f"The environment's spec is not recorded, as it is not JSON: {error}")
        return metadata


def _warn_of_growth(
    runs: Dataset[Any, Any], sources: list[Path], format: str, compression: Compression
) -> None:
    specs, codecs = runs.env_spec._observation_leaves, codecs_for(compression, runs.env_spec)
    raw = (leaf for path, leaf in leaves(specs) if not member(codecs, path))
    if not (frame_bytes := sum(leaf.low.nbytes for leaf in raw if is_image_like(leaf))):
        return
    size = frame_bytes * runs.num_steps
    if size >= _MANY_TIMES * (source := max(sum(map(size_on_disk, sources)), 1)):
        where = "" if format == dataset.FORMAT.name else " in a folder of the format dataset"
        complain(
            "warning",
            f"Uncompressed frames will take about {in_bytes(size)}, {size // source:,} times "
            f"the source's {in_bytes(source)}. --compression zstd (exact) or --compression jpeg "
            f"(lossy) keeps them small{where}.",
        )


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


def _done(out: Path, format: str, episodes: int, steps: int) -> int:
    print(f"{one_line(out)}: wrote {episodes:,} episodes and {steps:,} steps as {format}")
    return 0
