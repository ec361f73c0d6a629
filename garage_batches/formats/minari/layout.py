"""Where a Minari data set keeps its files, and which episode infos fit in its infos."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest
from garage_batches.files.paths import is_file
from garage_batches.tables.own_fields import OWN

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"

# TorchRL takes every member of the main file for an episode or its data, so our own fields lie in
# a second file. An episode names its group there in an attribute, which follows it if it is moved.
OWN_FILE = f"{OWN}.hdf5"


def home() -> Path:
    """Where Minari keeps the data sets that it knows by id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def data_folder(path: Path) -> Path | None:
    """The folder that holds the data of the set at `path`, if there is one."""
    for folder in (path / "data", path):
        if is_file(folder / METADATA) or is_file(folder / MAIN_FILE):
            return folder
    return None


def fits_beside(value: Nest, rows: NDArray[Any]) -> bool:
    """Whether an episode info is one row of the same shape and kind as these."""
    is_row = getattr(value, "shape", ())[:1] == (1,) and value.dtype.kind != "O"
    return is_row and RowType.of(value).joins(RowType.of(rows))
