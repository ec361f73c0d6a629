"""An MP4 file's index: where each frame lies, and when it is shown.

It tells which bytes of a remote video to fetch. FFmpeg shows its own index only in newer versions
of PyAV, and then without the times of showing. What it decodes never depends on these positions.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.files.file import File

_MAX_BOXES = 16  # before the index, in a file that is not in fragments
_MAX_INDEX_BYTES = 1 << 28
_MAX_FRAMES = 1 << 26


class Index(NamedTuple):
    """The packets of a video's frames.

    Attributes:
        starts: Where each begins in the file, in the order of decoding.
        stops: Where each ends.
        ticks: When each is shown, from the first that is shown.
        keys: The packets at which decoding can start.
        delay: How many packets a decoder may need past the one that it is to show.
        is_whole: Whether every frame is shown, with no edit that cuts some out.
    """

    starts: Rows
    stops: Rows
    ticks: Rows
    keys: Rows
    delay: int
    is_whole: bool

    def spans(self, frames: Rows) -> tuple[Rows, Rows]:
        """The bytes from each frame's key frame up to itself."""
        frames = frames.clip(0, last := len(self.starts) - 1)
        keys = self.keys[self.keys.searchsorted(frames, "right") - 1]
        return self.starts[keys], self.stops[np.minimum(frames + self.delay, last)]


def read_index(file: File) -> Index | None:
    """That of a file's first video, unless it is not an MP4 file with a plain index."""
    with contextlib.suppress(KeyError, IndexError, ValueError, struct.error):
        for name, start, stop in itertools.islice(_boxes(file.read, file.size), _MAX_BOXES):
            if name == b"moov" and stop - start <= _MAX_INDEX_BYTES:
                return _index(file.read(start, stop))
            if name not in (b"ftyp", b"free", b"skip", b"wide", b"mdat", b"uuid", b"moov"):
                break
    return None


def _boxes(read: Callable[[int, int], bytes], end: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each box, and where its contents start and stop."""
    position = 0
    while position + 8 <= end:
        header = read(position, position + 16)
        size, name = struct.unpack_from(">I4s", header)
        start = position + (16 if size == 1 else 8)
        size = struct.unpack_from(">Q", header, 8)[0] if size == 1 else size or end - position
        if (position := position + size) < start:
            raise ValueError("A box is smaller than its header.")
        yield name, start, position


def _members(box: bytes) -> Iterator[tuple[bytes, bytes]]:
    return ((name, box[a:b]) for name, a, b in _boxes(lambda a, b: box[a:b], len(box)))


def _inside(box: bytes, *names: bytes) -> dict[bytes, bytes]:
    members = dict(_members(box))
    return _inside(members[names[0]], *names[1:]) if names else members


def _table(box: bytes, width: int, dtype: str = ">u4", start: int = 4) -> Rows:
    """The columns of a box that has a count, and then so many rows."""
    (count,) = struct.unpack_from(">I", box, start)
    return np.frombuffer(box, dtype, count * width, start + 4).astype(np.int64).reshape(-1, width).T


def _repeated(counts: Rows, values: Rows, total: int) -> Rows:
    if not 0 < counts.sum() == total <= _MAX_FRAMES:
        raise ValueError("Its tables are of different numbers of frames.")
    return values.repeat(counts)


def _scale(header: bytes) -> int:
    """The ticks in a second, by the header of a movie or of a track's media."""
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0])


def _index(movie: bytes) -> Index | None:
    tracks = (box for name, box in _members(movie) if name == b"trak")
    track = next((x for x in tracks if _inside(x, b"mdia")[b"hdlr"][8:12] == b"vide"), None)
    if track is None or b"mvex" in _inside(movie):  # more frames may follow, in fragments
        return None
    tables = _inside(track, b"mdia", b"minf", b"stbl")
    size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    counts, steps = _table(tables[b"stts"], 2)
    ticks = offsets_of(_repeated(counts, steps, count))[:-1]
    if b"ctts" in tables:
        counts, shifts = _table(tables[b"ctts"], 2, ">i4")
        ticks = ticks + _repeated(counts, shifts, count)
    sizes = np.full(count, size) if size else _table(tables[b"stsz"], 1, start=8)[0]
    (chunks,) = (
        _table(tables[b"co64"], 1, ">u8") if b"co64" in tables else _table(tables[b"stco"], 1)
    )
    first_chunks, per_chunk, _ = _table(tables[b"stsc"], 3)
    per_chunk = _repeated(np.diff(first_chunks, append=len(chunks) + 1), per_chunk, len(chunks))
    packed = offsets_of(sizes)[:-1]
    starts = packed + _repeated(per_chunk, chunks - packed[offsets_of(per_chunk)[:-1]], count)
    keys = _table(tables[b"stss"], 1)[0] - 1 if b"stss" in tables else np.arange(count)
    if len(keys) and not 0 <= keys.min() <= keys.max() < count:
        raise ValueError("It lists a key frame that it lacks.")
    late = int((ticks.argsort() - np.arange(count)).max())
    is_whole = _shows_all(movie, track, int(ticks.min()), int(ticks.max()))
    keys = np.union1d(0, keys)
    return Index(starts, starts + sizes, ticks - ticks.min(), keys, late + bool(late), is_whole)


def _shows_all(movie: bytes, track: bytes, first: int, last: int) -> bool:
    if b"edts" not in _inside(track):
        return True
    edits = _inside(track, b"edts")[b"elst"]
    rows = struct.iter_unpack(">Qqi" if edits[0] else ">Iii", edits[8:])
    if len(shown := [row[:2] for row in rows if row[1] >= 0]) != 1:  # the others are pauses
        return False
    (duration, start), own = shown[0], _scale(_inside(track, b"mdia")[b"mdhd"])
    return bool(
        start <= first and (last - start) * _scale(_inside(movie)[b"mvhd"]) < duration * own
    )
