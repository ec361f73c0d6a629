"""Wide columns of numbers, which are unpacked to a temporary file instead of into memory.

Parquet gives no row without those before it in its group, which would be too slow to sample from.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from garage_batches.core.layout import RowType
from garage_batches.files.containers.arrow import from_arrow
from garage_batches.files.containers.parquet import column_blocks
from garage_batches.files.file import File
from garage_batches.files.spool import MappedRows, Spool
from garage_batches.formats.lerobot.folder import REWARD, Folder
from garage_batches.tables.errors import check_interrupt

_ROW_BYTES, _COLUMN_BYTES, _BLOCK_BYTES = 512, 1 << 22, 1 << 20
_DTYPES = [np.dtype(code).name for code in "?bBhHiIqQefd"]


def wide_type(folder: Folder, name: str) -> RowType | None:
    """The stated type of a column's rows, if they are wide and are stated to be many."""
    feature, rows = folder.features.get(name, {}), folder.info.get("total_frames")
    dtype, shape = feature.get("dtype"), feature.get("shape")
    if dtype not in _DTYPES or not isinstance(shape, list) or name in (REWARD, "reward"):
        return None
    if len(shape) >= 32 or not all(type(size) is int and size > 0 for size in [*shape, rows]):
        return None
    size = math.prod(shape) * np.dtype(dtype).itemsize
    is_wide = size >= _ROW_BYTES and size * folder.info["total_frames"] >= _COLUMN_BYTES
    return RowType(np.dtype(dtype), tuple(shape)) if is_wide else None


def unpacked(name: str, stated: RowType, files: Sequence[File], rows: int) -> MappedRows | None:
    """A column of some files, end to end, if it has so many rows and each is as stated."""
    spool, shapes = Spool(None), (stated.shape, (math.prod(stated.shape),))
    for file in files:
        for block in column_blocks(file, "lerobot", name, _BLOCK_BYTES // stated.row_bytes + 1):
            check_interrupt()
            x: Any = from_arrow(block.column(0), block.field(0))
            if type(x) is not np.ndarray or x.dtype != stated.dtype or x.shape[1:] not in shapes:
                return None
            spool.add(x.tobytes())
            rows -= len(x)
    return None if rows else MappedRows(spool, stated)
