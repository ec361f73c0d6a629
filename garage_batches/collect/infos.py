"""Infos whose keys come, go and nest, gathered into arrays that mark where each was present."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from garage_batches.core import arrays
from garage_batches.core.arrays import Array, is_tensor, library, nonzero, put, take, to_device
from garage_batches.core.errors import DataWarning, KeyPath, place, warn
from garage_batches.core.layout import holding
from garage_batches.core.nest import MAX_DEPTH


class Omissions:
    """What has been left out of one infos field. Its tables share this, to warn only once."""

    def __init__(self, name: str) -> None:
        self.keys: set[KeyPath] = set()
        self._name = name
        self._reported: set[KeyPath] = set()

    def add(self, path: KeyPath, reason: str, *, whole: bool) -> None:
        """Report one value, or with `whole` the key at every step, as left out."""
        if whole:
            self.keys.add(path)
        if path not in self._reported:
            self._reported.add(path)
            extent = "altogether" if whole else "at such steps"
            warn(f"{place(self._name, path)} {reason}, so it is left out {extent}.", DataWarning)


class InfoTable:
    """`size` rows of infos. A column appears with its key, and widens its dtype as needed."""

    def __init__(self, size: int, omissions: Omissions, device: Any = None) -> None:
        self._omissions, self._device = omissions, device
        self._size = size
        self._present: dict[KeyPath, Array] = {}
        self._values: dict[KeyPath, Array] = {}

    def reserve(self, size: int) -> None:
        """Make room for at least `size` rows."""
        if size > self._size:
            size = max(size, 2 * self._size)
            for columns in (self._present, self._values):
                columns.update({path: arrays.grown(x, size) for path, x in columns.items()})
            self._size = size

    def write(self, rows: Array, infos: Any, mask: Array | None = None) -> None:
        """Copy entry i of `infos` to `rows[i]`, where `mask` is true.

        `infos` is a dict per entry, or one dict of arrays in which `_key` marks where `key` is.
        """
        if isinstance(infos, Mapping):
            self._write_dict((), infos, rows, mask, alone=False)
        elif len(infos) != len(rows):
            self._omissions.add((), f"is not a dict, nor {len(rows)} of them", whole=False)
        else:
            self._write_each((), infos, rows, mask)

    def _write_each(self, path: KeyPath, values: Any, rows: Array, mask: Array | None) -> None:
        for i in range(len(rows)) if mask is None else nonzero(mask).tolist():
            if path:
                self._write(path, values[i], rows[i : i + 1], None, alone=True)
            elif values[i]:
                self._write_dict((), values[i], rows[i : i + 1], None, alone=True)

    def _write_dict(
        self, path: KeyPath, infos: Mapping[Any, Any], rows: Array, mask: Array | None, alone: bool
    ) -> None:
        shape = () if alone else (len(rows),)
        marks = {key: infos[f"_{key}"] for key in infos if _is_mark(infos.get(f"_{key}"), shape)}
        companions = {f"_{key}" for key in marks}
        for key, value in infos.items():
            if key in companions:
                continue
            here = mask
            if key in marks:
                mark = marks[key] if is_tensor(marks[key]) else np.asarray(marks[key])
                mark = to_device(mark.reshape(-1), self._device)
                here = mark if mask is None else mask & mark
            self._write((*path, str(key)), value, rows, here, alone)

    def _write(self, path: KeyPath, x: Any, rows: Array, mask: Array | None, alone: bool) -> None:
        omit = self._omissions.add
        if path in self._omissions.keys or path[:1] in self._omissions.keys:
            return
        chosen = slice(None) if mask is None else nonzero(mask)
        if not len(targets := take(rows, chosen)):
            return
        if isinstance(x, Mapping):
            if path in self._values:
                return omit(path, "is a dict at only some steps", whole=True)
            if len(path) >= MAX_DEPTH:
                return omit(path[:1], f"nests deeper than {MAX_DEPTH} levels", whole=True)
            self._mark(path, targets)
            return self._write_dict(path, x, rows, mask, alone)
        given, x = x, _as_array(x)
        if x is not None and alone:
            x = x[None]
        if not alone and (x is None or x.dtype == object) and _has_length(given, len(rows)):
            return self._write_each(path, given, rows, mask)
        if x is None or x.dtype == object:
            kind = type(given).__name__
            return omit(path, f"holds a {kind} that cannot become an array", whole=False)
        if x.shape[:1] != (len(rows),):
            reason = f"has shape {tuple(x.shape)}, not a row for each of {len(rows)} environments"
            return omit(path, reason, whole=False)
        x = to_device(take(x, chosen), self._device)
        if path not in self._values:
            if path in self._present:
                return omit(path, "is a dict at only some steps", whole=True)
            self._values[path] = arrays.zeros((self._size, *x.shape[1:]), x)
        column = self._values[path]
        if column.dtype != x.dtype or column.shape[1:] != x.shape[1:]:
            was, now = holding(column), holding(x)
            if was != now:
                return omit(path, f"holds {was} at one step and {now} at another", whole=True)
            column = self._values[path] = arrays.astype(column, arrays.common_dtype(column, x))
        put(column, targets, x)
        self._mark(path, targets)

    def _mark(self, path: KeyPath, rows: Array) -> None:
        if path not in self._present:
            self._present[path] = arrays.zeros_on((self._size,), bool, self._device)
        self._present[path][rows] = True

    def read(self, arrange: Callable[[Array], Array], valids: Array = None) -> dict[str, Any]:
        """The infos, with `arrange` applied to each column. `_key` marks a key that some lack.

        Rows where `valids` is false may lack any key.
        """
        dicts: dict[KeyPath, dict[str, Any]] = {(): {}}
        for path, marks in self._present.items():
            parent, key = dicts.get(path[:-1]), str(path[-1])
            if parent is None or path in self._omissions.keys:
                continue
            if key.startswith("_") and (*path[:-1], key[1:]) in self._present:
                self._omissions.add(path, f"has the name of the marks of {key[1:]!r}", whole=True)
            elif (present := arrange(marks)).any():
                column = self._values.get(path)
                parent[key] = dicts.setdefault(path, {}) if column is None else arrange(column)
                if not (present if valids is None else present | ~valids).all():
                    parent[f"_{key}"] = present
        return dicts[()]


def _is_mark(x: Any, shape: tuple[int, ...]) -> bool:
    dtype = getattr(x, "dtype", type(x))
    is_bool = dtype == library(x).bool if is_tensor(x) else dtype == np.bool_ or dtype is bool
    return bool(is_bool) and getattr(x, "shape", ()) == shape


def _has_length(x: Any, length: int) -> bool:
    return (isinstance(x, (list, tuple)) or np.ndim(x) > 0) and len(x) == length


def _as_array(x: Any) -> Array | None:
    try:
        return x if is_tensor(x) else np.asarray(x)
    except (ValueError, TypeError, RuntimeError):
        return None
