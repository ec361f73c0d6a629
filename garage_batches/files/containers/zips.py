"""Zip files."""

import contextlib
import functools
import zipfile

from garage_batches.files.file import File
from garage_batches.files.paths import is_clutter

SIGNATURE = b"PK"


class Archive:
    """An open zip file, for `File.opened`.

    Attributes:
        entries: Its files, by their paths in it.
        member: Gives an entry's open file, which remembers how far it has been read.
    """

    def __init__(self, file: File, stack: contextlib.ExitStack) -> None:
        self._zip = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.stream())))
        listed = (e for e in self._zip.infolist() if not (e.is_dir() or is_clutter(e.filename)))
        self.entries = {entry.filename: entry for entry in listed}
        self.member = functools.cache(lambda name: stack.enter_context(self._zip.open(name)))

    def span(self, name: str) -> tuple[int, int]:
        """About where an entry lies, with its header, whose size is known only once it is read."""
        entry = self.entries[name]
        return entry.header_offset, entry.header_offset + len(name) + 128 + entry.compress_size

    def read(self, name: str, start: int, stop: int) -> bytes:
        """Some bytes of an entry, or as many of them as it has."""
        with self._zip.open(name) as member:
            member.seek(start)
            return member.read(max(stop - start, 0))


def sizes_in(file: File) -> dict[str, int]:
    """The unpacked size of each file in a zip file, by its path there."""
    with file.opened(Archive) as archive:
        return {name: entry.file_size for name, entry in archive.entries.items()}
