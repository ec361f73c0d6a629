"""64-bit hashes of rows, by which steps are recognised without holding them.

Equal numbers hash alike, whatever their dtype or device. Saved priorities hold these hashes, so
changing them would make those refuse to load.
"""

import math
import zlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array, Rows, take, to_host
from garage_batches.core.nest import Nest, leaves

Hashes: TypeAlias = NDArray[np.uint64]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_VALUES_AT_ONCE = 1 << 18


def columns_of(nest: Nest, *, images: bool) -> list[Array]:
    """The leaves that are images, or the others. It goes by shape, so a stored copy agrees."""
    columns = (x for _, x in leaves(nest))
    return [x for x in columns if (len(x.shape) > 2 and math.prod(x.shape[1:]) >= 64) == images]


def hash_rows(columns: Sequence[Array], rows: Rows) -> Hashes:
    """One hash of all the columns for each of these rows. A few rows are read at a time."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in columns:
        size = max(_VALUES_AT_ONCE // max(math.prod(column.shape[1:]), 1), 1)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            words = _words(to_host(take(column, rows[part])))
            salts = np.arange(1, words.shape[1] + 1, dtype=np.uint64) * GOLDEN
            hashes[part] = combined(hashes[part], _mixed(words + salts).sum(1, np.uint64))
    return hashes


def combined(first: Hashes, second: Hashes) -> Hashes:
    """A hash of each pair."""
    return _mixed(first * GOLDEN + second)


def _words(x: NDArray[np.generic]) -> Hashes:
    """[rows, values], with a word for each value."""
    if x.dtype.kind in "biuf":
        words = np.add(x, 0.0, dtype=np.float64).view(np.uint64)  # adding 0 makes -0.0 into 0.0
    else:
        words = np.array([zlib.crc32(ascii(v).encode()) for v in x.ravel().tolist()], np.uint64)
    rows: Hashes = words.reshape(len(x), math.prod(x.shape[1:]))
    return rows


def _mixed(x: Hashes) -> Hashes:
    """The finaliser of SplitMix64."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
