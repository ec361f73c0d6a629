"""The command that edits, joins and rewrites data sets."""

import contextlib
from argparse import Namespace
from pathlib import Path
from typing import Any

from garage_batches.cli.editing import check_edits, read_edited
from garage_batches.cli.inputs import new_reader, size_on_disk
from garage_batches.cli.outputs import LEROBOT, check_codecs, check_rate, new_output, report_written
from garage_batches.cli.terminal import complain, describe, in_bytes, progress
from garage_batches.core.images import is_image_like
from garage_batches.core.nest import leaves, member
from garage_batches.datasets.dataset import Dataset
from garage_batches.datasets.streaming import InTurn
from garage_batches.datasets.writing import write_table
from garage_batches.formats import dataset
from garage_batches.store.compression import Compression, codecs_for

_MANY_TIMES = 4


def convert(arguments: Namespace) -> int:
    """Edit or join data sets, or write one in another format, a little at a time."""
    out, format = new_output(arguments)
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(new_reader(arguments, path)) for path in arguments.paths]
        check_edits(arguments, readers)
        for reader in readers:
            check_rate(arguments, format, reader.metadata)
        streams, view = read_edited(arguments, readers)
        check_codecs(compression := arguments.compression, format, view.env_spec)
        is_ours = format == dataset.FORMAT.name
        # Frames stay as they are stored between our own folders, or where a codec is named.
        may_copy = is_ours and (compression is not None or all(x.format == format for x in readers))
        if format != LEROBOT and not (may_copy and view._table.has_frames):
            _warn_of_growth(view, [x.path for x in readers], format, compression)
        with progress(len(view), "writing") as tell:
            source = InTurn(view._open_source, streams, tell)
            write_table(
                source, out, format, {}, "none" if is_ours and not may_copy else compression
            )
    for reader in readers:
        reader.warn(describe)
    return report_written(out, format, len(view), view.num_steps)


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
