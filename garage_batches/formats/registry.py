"""Every format. Reading, writing, detection and the command's choices all follow from this list."""

from garage_batches.core.errors import StorageError
from garage_batches.formats import d3rlpy, d4rl, dataset, imitation, minari, parquet, sb2
from garage_batches.formats.source import Format, Location

# Detection asks them in this order.
_ALL = (
    dataset.FORMAT,
    minari.FORMAT,
    d3rlpy.FORMAT,
    d4rl.FORMAT,
    imitation.FORMAT,
    sb2.FORMAT,
    parquet.FORMAT,
)

FORMATS = {format.name: format for format in _ALL}


def writable() -> list[str]:
    """The names of the formats that can be written."""
    return [name for name, format in FORMATS.items() if format.write]


def by_suffix() -> dict[str, str]:
    """The name of the format that each suffix of a destination stands for."""
    return {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def detect(location: Location) -> Format:
    """The format of a file or a folder, by its contents."""
    for format in FORMATS.values():
        if format.detect(location):
            return format
    if location.path.is_dir():
        raise StorageError(f"The folder has neither manifest.json nor Minari's {minari.METADATA}.")
    raise StorageError(f"Its keys, {list(location.keys)!s:.200}, are those of no known format.")
