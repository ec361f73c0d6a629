"""What tells that a file has changed."""

import os
from typing import NamedTuple


class Version(NamedTuple):
    """A file's size, with when it was written, in nanoseconds, or with its server's name for it."""

    size: int
    modified: int
    tag: str = ""

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        """That of a local file with this status."""
        return cls(status.st_size, status.st_mtime_ns)


UNREADABLE = Version(0, -1)
"""Stands for a broken link, or a folder that may not be listed."""
