"""Minari's data sets: read from HDF5, arrow or parquet, and written in HDF5."""

from garage_batches.files.paths import is_folder
from garage_batches.formats.minari.layout import MAIN_FILE, METADATA, data_folder
from garage_batches.formats.minari.reader import open_minari
from garage_batches.formats.minari.writer import write_minari
from garage_batches.tables.source import Format, Location


def _detect(location: Location) -> bool:
    if is_folder(location.path):
        return data_folder(location.path) is not None
    if location.path.name in (METADATA, MAIN_FILE):
        return True
    return location.has("episode_0") and not location.has("rewards")


FORMAT = Format(
    "minari",
    _detect,
    open_minari,
    write_minari,
    options=("columns",),
    holds_reward_vectors=True,
    is_folder=True,
)
