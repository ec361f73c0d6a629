"""Reading ranges of many files in turn. At a URL, those to come are on their way meanwhile."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from garage_batches.files.file import File

Range: TypeAlias = tuple[File, int, int]
"""A file, and a start and a stop in it."""

AHEAD_BYTES = 1 << 25
"""So much is asked for at once. It stays in memory until it is read."""

# What is fetched with a range, since it is rounded to whole blocks.
_SLACK_BYTES = 1 << 12


def prefetch(ranges: Iterable[Range]) -> None:
    """Start to fetch as many of these ranges as are asked for at once."""
    for file, spans in _by_file(next(rounds(ranges), [])):
        file.prefetch(spans)


def read_ranges(ranges: Sequence[Range]) -> Iterator[bytes]:
    """The bytes in each range."""
    for some in rounds(ranges):
        if some[0][0].is_remote and any(file is not some[0][0] for file, _, _ in some):
            prefetch(some)
        for file, spans in _by_file(some):
            yield from file.read_ranges(spans)


def rounds(ranges: Iterable[Range]) -> Iterator[list[Range]]:
    """The ranges in order, as many at a time as are asked for at once."""
    some, size = list[Range](), 0
    for file, start, stop in ranges:
        some.append((file, start, stop))
        if (size := size + stop - start + _SLACK_BYTES) >= AHEAD_BYTES:
            yield some
            some, size = [], 0
    if some:
        yield some


def _by_file(ranges: Iterable[Range]) -> Iterator[tuple[File, list[tuple[int, int]]]]:
    for file, alike in itertools.groupby(ranges, operator.itemgetter(0)):
        yield file, [(start, stop) for _, start, stop in alike]
