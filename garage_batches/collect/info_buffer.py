"""Infos whose keys come, go and nest, gathered a few rows at a time.

An odd info never stops an environment. A key whose shape changes is padded, values of another kind
get a key of their own, and only what can be no array is left out, with a warning.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.collect.info_keys import UNTYPED, InfoKeys
from garage_batches.core import arrays
from garage_batches.core.arrays import Array, Rows, is_tensor, library, put, take, to_host
from garage_batches.core.casts import always_holds, common_dtype, exact_array, holds
from garage_batches.core.columns import as_rows
from garage_batches.core.errors import BatchError, DataWarning, KeyPath, place, warn
from garage_batches.core.layout import RowType, is_mark, shape_key
from garage_batches.core.nest import MAX_DEPTH
from garage_batches.core.values import where_checked


class InfoBuffer:
    """`size` rows of infos. An array appears with its key, and widens its dtype as needed.

    The arrays of numbers are on `device`. Which rows have each key is known on the host.
    """

    def __init__(self, size: int, keys: InfoKeys, device: Any = None) -> None:
        self._size, self._keys, self._device = size, keys, device
        self._present: dict[KeyPath, NDArray[np.bool_]] = {}
        self._values: dict[KeyPath, Array] = {}
        self._shapes: dict[KeyPath, Array] = {}  # each row's own, for the keys that are padded
        self._first_types: dict[KeyPath, RowType] = {}
        self._joined: set[tuple[KeyPath, Any]] = set()

    def __bool__(self) -> bool:
        return bool(self._present)

    def reserve(self, size: int) -> None:
        """Make room for at least `size` rows."""
        if size > self._size:
            size = max(size, 2 * self._size)
            present = {path: arrays.grown(x, size) for path, x in self._present.items()}
            values = {path: self._zeros(path, size, x) for path, x in self._values.items()}
            for path, x in self._values.items():
                values[path][: len(x)] = x
            shapes = {path: arrays.grown(x, size) for path, x in self._shapes.items()}
            self._present, self._values, self._shapes, self._size = present, values, shapes, size

    def erase(self, rows: slice | Rows) -> None:
        """Make these rows lack every key."""
        for present in self._present.values():
            present[rows] = False
        for path, values in self._values.items():
            if self._device is None and values.dtype.kind in "biufc":
                values[rows] = 0
            else:
                put(values, as_rows(rows), self._zeros(path, 1, values))
        for shapes in self._shapes.values():
            put(shapes, as_rows(rows), arrays.zeros((), shapes))

    def write(self, rows: Rows, infos: Any, mask: NDArray[np.bool_] | None = None) -> None:
        """Copy entry i of `infos` to `rows[i]`, where `mask` is true.

        `infos` is a dict per entry, or one dict of arrays in which `_key` marks where `key` is.
        """
        if isinstance(infos, Mapping):
            self._write_dict((), infos, rows, mask, alone=False)
        elif len(infos) != len(rows):
            self._keys.omit((), f"is not a dict, nor {len(rows)} of them", whole=False)
        else:
            self._write_each((), infos, rows, mask)

    def _write_each(self, path: KeyPath, values: Any, rows: Rows, mask: Any) -> None:
        for i in range(len(rows)) if mask is None else mask.nonzero()[0].tolist():
            if path:
                self._write(path, values[i], rows[i : i + 1], None, alone=True)
            elif values[i]:
                self._write_dict((), values[i], rows[i : i + 1], None, alone=True)

    def _write_dict(
        self, path: KeyPath, infos: Mapping[Any, Any], rows: Rows, mask: Any, alone: bool
    ) -> None:
        shape = () if alone else (len(rows),)
        marks = {key: x for key, x in marks_in(infos).items() if getattr(x, "shape", ()) == shape}
        companions = {f"_{key}" for key in marks}
        only_pairs = len(infos) == 2 * len(marks)  # as gymnasium gives them
        if shapes := {} if alone or only_pairs else shapes_in(infos):
            companions.update(map(shape_key, shapes))
        for key, value in infos.items():
            if key in companions:
                continue
            here = mask
            if key in marks:
                mark = to_host(marks[key]).reshape(-1)
                here = mark if mask is None else mask & mark
            self._write((*path, str(key)), value, rows, here, alone, shapes.get(key))

    def _write(
        self, path: KeyPath, value: Any, rows: Rows, mask: Any, alone: bool, shapes: Array = None
    ) -> None:
        omit = self._keys.omit
        if path in self._keys.omitted or path[:1] in self._keys.omitted:
            return
        chosen = slice(None) if mask is None else mask.nonzero()[0]
        if not len(targets := rows[chosen]):
            return
        if isinstance(value, tuple) and any(map(_is_array_or_tuple, value)):
            value = _from_parts(value, None if alone else len(rows))
        if alone and type(value) in (list, tuple) and _are_records(value):
            value = {key: [record[key] for record in value] for key in value[0]}
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            path = self._keys.admit(path, None)
            if len(path) >= MAX_DEPTH:
                return omit(path[:1], f"nests deeper than {MAX_DEPTH} levels", whole=True)
            self._mark(path, targets)
            return self._write_dict(path, value, rows, mask, alone)
        x = value if type(value) is np.ndarray else self._as_array(path, value)
        boxed = x is None or x.dtype == object
        if boxed and not alone and shapes is None and _has_length(value, len(rows)):
            return self._write_each(path, value, rows, mask)
        if x is None or (boxed and not _is_text(x)):
            kind = type(value).__name__
            return omit(path, f"holds a {kind} that cannot become an array", whole=False)
        if not alone and x.shape[:1] != (len(rows),):
            reason = f"has shape {tuple(x.shape)}, not a row for each of {len(rows)} environments"
            return omit(path, reason, whole=False)
        shapes = None if shapes is None else take(shapes, chosen)
        self._store(path, targets, x[None] if alone else take(x, chosen), shapes)

    def _as_array(self, path: KeyPath, value: Any) -> Array | None:
        if is_tensor(value):
            return where_checked(value, self._device)
        try:
            if type(value) in (float, int, bool):
                return np.array(value)
            return exact_array(value, place(self._keys.name, path))
        except (ValueError, TypeError, RuntimeError):
            return None

    def _store(self, path: KeyPath, rows: Rows, x: Array, shapes: Array) -> None:
        device, values = self._device, self._values.get(path)
        if device is not None and x.dtype == np.float64:
            x = x.astype(arrays.widest_float(device), copy=False)
        if (
            values is None
            or values.dtype != x.dtype
            or values.shape[1:] != x.shape[1:]
            or x.dtype == object
            or shapes is not None
            or path in self._shapes
        ):
            path, x = self._make_room(self._keys.admit(path, _row_type(x)), rows, x, shapes)
            values = self._values[path]
        if device is None:
            values[rows] = x
        else:
            put(values, rows, arrays.to_device(x, device))
        self._mark(path, rows)

    def _make_room(
        self, path: KeyPath, rows: Rows, x: Array, shapes: Array
    ) -> tuple[KeyPath, Array]:
        """Widen or pad a key's array for these rows. Returns their key, and the rows to write."""
        values = self._values.get(path)
        if x.shape[1:] == UNTYPED:
            x, shapes = self._keys.empty_type(path).zeros((len(x),)), None
        if values is None or (values.shape[1:] == UNTYPED and x.shape[1:] != UNTYPED):
            self._first_types[path] = _row_type(x)
            empty = arrays.to_device(x[:0], self._device)
            if values is not None:  # its rows have had only empty lists, of no particular type
                empty = empty.reshape((0,) * x.ndim)
            self._values[path] = self._zeros(path, self._size, empty)
        elif 0 not in x.shape[1:]:
            try:
                self._values[path] = self._widened(path, values, x)
            except BatchError:  # no dtype holds both
                other = self._keys.rename(path, arrays.dtype_name(x))
                return self._make_room(self._keys.admit(other, _row_type(x)), rows, x, shapes)
        if shapes is not None:
            self._keys.shapes.setdefault(path, tuple(x.shape[1:]))
        if path in self._keys.shapes:
            x = self._padded(path, rows, x, shapes)
        return path, x if 0 not in x.shape[1:] else self._zeros(path, len(x), self._values[path])

    def _padded(self, path: KeyPath, rows: Rows, x: Array, shapes: Array) -> Array:
        """Pad a key's array and `x` to its greatest shape, and note the shapes of these rows."""
        values, shape, device = self._values[path], self._keys.shapes[path], self._device

        def shape_of(x: Array) -> Array:
            return arrays.to_device(np.array([x.shape[1:]], np.int64), device)

        def room_for(size: int) -> Array:
            return self._zeros(path, size, arrays.zeros((0, *shape), values))

        if path not in self._shapes or values.shape[1:] != shape:
            held = self._present[path].nonzero()[0] if path in self._present else rows[:0]
            own = self._shapes.get(path)
            if own is None:
                own = arrays.zeros_on((self._size, len(shape)), np.int64, device)
                put(own, held, shape_of(values))
            wider = room_for(self._size)
            put(_corner(wider, values), held, take(values, held))
            self._values[path], self._shapes[path] = wider, own
        shapes = shape_of(x) if shapes is None else arrays.to_device(shapes, device)
        put(self._shapes[path], rows, shapes)
        padded = room_for(len(x))
        if 0 not in x.shape[1:]:
            _corner(padded, x)[...] = arrays.to_device(x, device)
        return padded

    def _widened(self, path: KeyPath, values: Array, x: Array) -> Array:
        held, coming = arrays.numpy_dtype(values.dtype), arrays.numpy_dtype(x.dtype)
        # Once the two dtypes have met, only the new rows need reading, if any do.
        if always_holds(held, coming) or ((path, coming) in self._joined and holds(held, x)):
            return arrays.astype(values, held)
        self._joined.add((path, coming))
        where = place(self._keys.name, path)
        dtype = common_dtype([values, x], where)
        if dtype == np.float64 and dtype != arrays.widest_float(self._device):
            dtype = np.dtype(np.float32)
            if not (holds(dtype, values) and holds(dtype, x)):
                warn(f"{where} is rounded, as {self._device} has no float64.", DataWarning)
        return arrays.astype(values, dtype)

    def _zeros(self, path: KeyPath, size: int, like: Array) -> Array:
        if like.dtype == object:  # empty text, and not the number 0
            return np.zeros((size, *like.shape[1:]), self._first_types[path].dtype).astype(object)
        return RowType.of(like).zeros((size,), self._device)

    def _mark(self, path: KeyPath, rows: Rows) -> None:
        if path not in self._present:
            self._present[path] = np.zeros(self._size, bool)
        self._present[path][rows] = True

    def read(self, arrange: Callable[[Array], Array], valids: Any = None) -> dict[str, Any]:
        """The infos, with `arrange` applied to each array. `_key` marks a key that some rows lack.

        Rows where `valids` is false may lack any key. The presence masks are on the host.
        """
        dicts: dict[KeyPath, dict[str, Any]] = {(): {}}
        for path, marks in self._present.items():
            parent, key = dicts.get(path[:-1]), str(path[-1])
            if parent is not None and self._is_kept(path) and (present := arrange(marks)).any():
                values = self._values.get(path)
                parent[key] = dicts.setdefault(path, {}) if values is None else arrange(values)
                if path in self._shapes:
                    parent[shape_key(key)] = arrange(self._shapes[path])
                if not (present if valids is None else present | ~valids).all():
                    parent[f"_{key}"] = present
        return dicts[()]

    def _is_kept(self, path: KeyPath) -> bool:
        key = str(path[-1])
        if (
            key[:1] == "_"
            and path not in self._keys.omitted
            and is_mark(key, self._keys_beside(path))
        ):
            self._keys.omit(path, f"has the name of the marks of {key[1:]!r}", whole=True)
        return path not in self._keys.omitted

    def _keys_beside(self, path: KeyPath) -> list[str]:
        return [str(other[-1]) for other in self._present if other[:-1] == path[:-1]]


def marks_in(infos: Mapping[Any, Any]) -> dict[Any, Array]:
    """The bools under `_key`, for each key of a dict that has them."""
    return {key: x for key in infos if (x := infos.get(f"_{key}")) is not None and _is_bool(x)}


def shapes_in(infos: Mapping[Any, Any]) -> dict[Any, Array]:
    """The shapes under `_key_shape`, for each key of a dict that is padded already."""
    return {
        key: x
        for key in infos
        if (x := infos.get(shape_key(key))) is not None
        and getattr(x, "shape", ())[1:] == (getattr(infos[key], "ndim", 0) - 1,)
        and len(x) == len(infos[key])
        and arrays.numpy_dtype(x.dtype) == np.int64
    }


def _corner(larger: Array, x: Array) -> Array:
    """A view of the part of each row of `larger` that a row of `x` fills."""
    return larger[(slice(None), *map(slice, x.shape[1:]))]


def _is_bool(x: Any) -> bool:
    if type(x) is np.ndarray:
        return bool(x.dtype.kind == "b")
    dtype = getattr(x, "dtype", type(x))
    return bool(dtype == library(x).bool if is_tensor(x) else dtype == np.bool_ or dtype is bool)


def _are_records(values: Any) -> bool:
    """Whether these are one or more dicts with the same keys."""
    return bool(values) and all(
        isinstance(x, Mapping) and x.keys() == values[0].keys() for x in values
    )


def _is_array_or_tuple(x: Any) -> bool:
    return isinstance(x, tuple) or getattr(x, "ndim", 0) > 0


def _from_parts(parts: tuple[Any, ...], num_envs: int | None, depth: int = 0) -> Any:
    """A tuple of batched arrays, such as an LSTM's `(h, c)`, with each environment's parts.

    Parts of one shape and dtype are stacked, and others go in a dict by position. Any other tuple
    is taken to have a row per environment. `num_envs` is None for a value with no batch axis.
    """
    members = [
        _from_parts(x, num_envs, depth + 1) if isinstance(x, tuple) and depth < MAX_DEPTH else x
        for x in parts
    ]
    if not members or not all(isinstance(x, dict) or getattr(x, "ndim", 0) for x in members):
        return parts
    by_position = {str(i): x for i, x in enumerate(members)}
    if any(isinstance(x, dict) for x in members):
        return by_position
    if num_envs is not None and any(len(x) != num_envs for x in members):
        # torch's recurrent layers keep the environments on the second of three axes.
        layers_first = all(x.ndim == 3 and x.shape[1] == num_envs > 1 for x in members)
        return by_position if layers_first else parts
    if len({(x.dtype, tuple(x.shape)) for x in members}) == 1:
        return library(members[0]).stack(members, 0 if num_envs is None else 1)
    return parts if num_envs is None and len({x.shape for x in members}) == 1 else by_position


def _has_length(x: Any, length: int) -> bool:
    return (isinstance(x, (list, tuple)) or np.ndim(x) > 0) and len(x) == length


def _is_text(x: NDArray[np.object_]) -> bool:
    """Whether objects are all strings or all bytes, as those that end in NUL must be kept."""
    return any(x.size and all(isinstance(item, kind) for item in x.flat) for kind in (str, bytes))


def _row_type(x: Array) -> RowType:
    """In numpy's terms, wherever `x` is, and with text that is held as objects as text."""
    if x.dtype == object:
        return RowType(np.array(x.flat[0] if x.size else "").dtype, x.shape[1:])
    return RowType(arrays.numpy_dtype(x.dtype), tuple(x.shape[1:]))
