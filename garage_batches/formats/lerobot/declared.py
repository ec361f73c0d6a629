"""The infos that a growing folder has as features, which lerobot needs in every row."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import is_tensor, to_host
from garage_batches.core.casts import holds
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place
from garage_batches.core.layout import is_mark
from garage_batches.core.nest import Nest
from garage_batches.formats.lerobot.texts import LANGUAGE
from garage_batches.tables.episodes import stated

_TEXT = ("string", "language")
_TYPED = (np.ndarray, np.generic, bytes, complex)
_NUMBERS = tuple(np.dtype(code).name for code in "?bhiqBHIQefd")


class Declared(NamedTuple):
    """One such info.

    Attributes:
        name: Its feature's.
        path: Its field, "env_infos" or "agent_infos", and then its keys.
        dtype: Its feature's.
        shape: That of a row.
        is_optional: Whether a step may lack it, as a mark or empty text then shows.
        marks: The path of the info that it is the mark of, if any.
    """

    name: str
    path: KeyPath
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_optional: bool
    marks: KeyPath | None = None

    def rows(self, infos: Mapping[str, Nest], count: int | None = None) -> NDArray[Any]:
        """Its values in the infos of `count` steps, or of a single one, in its feature's type."""
        leading, x = () if count is None else (count,), stated(infos, *self.path)
        marks = (stated(infos, *self.path[:i], f"_{k}") for i, k in enumerate(self.path))
        is_partial = count is not None and not all(np.all(m) for m in marks if m is not None)
        if x is None and self.is_optional:
            is_there = self.marks is not None and stated(infos, *self.marks) is not None
            return np.full((*leading, *self.shape), True) if is_there else self.zeros(*leading)
        if x is None or (is_partial and not self.is_optional):
            raise self._error("is missing")
        x = np.asarray(to_host(x) if is_tensor(x) else x)
        shape = x.shape[len(leading) :]
        if shape != self.shape and {shape, self.shape} != {(), (1,)}:
            raise self._error(f"has the shape {shape}")
        if self.dtype.kind == "U":
            fits = x.dtype.kind == "U"
        else:
            fits = x.dtype.kind in "biuf" and (self.dtype.kind == "f" or holds(self.dtype, x[None]))
        if not fits:
            raise self._error(f"has other values, of {x.dtype}")
        return x.astype(self.dtype).reshape((*leading, *self.shape))

    def zeros(self, *leading: int) -> NDArray[Any]:
        """Rows of zeros, or of empty text."""
        return np.zeros((*leading, *self.shape), self.dtype)

    def _error(self, problem: str) -> BatchError:
        field, kind = str(self.path[0]), "text" if self.dtype.kind == "U" else self.dtype
        return BatchError(
            f"The folder has the feature {self.name}, so every step needs "
            f"{place(field, self.path[1:])}, as {kind} of the shape {self.shape}. It {problem}.",
            field,
            self.path[1:],
        )


def declared_infos(features: Mapping[str, Any], fields: Mapping[str, Nest]) -> list[Declared]:
    """The info of each feature: where `fields` has it, as in a `Layout`, or else under its name."""

    def walk(nest: Nest, path: KeyPath, is_optional: bool) -> Iterator[Declared]:
        for key, sub in nest.items():
            marks = (*path, key[1:]) if is_mark(key, nest) else None
            may_lack = is_optional or marks is not None or f"_{key}" in nest
            if isinstance(sub, dict):
                yield from walk(sub, (*path, key), may_lack)
            elif (name := sub[0]) in features:
                dtype = np.dtype(str if (x := features[name]["dtype"]) in _TEXT else x)
                may_lack |= name in LANGUAGE
                yield Declared(name, (*path, key), dtype, tuple(sub[1]), may_lack, marks)

    def known(nests: Mapping[str, Nest]) -> list[Declared]:
        infos = ("env_infos", "agent_infos")
        return [x for field in infos for x in walk(nests.get(field, {}), (field,), False)]

    for name, feature in features.items():
        shape = feature.get("shape")
        is_shape = isinstance(shape, list | tuple) and all(type(n) is int and n > 0 for n in shape)
        if not (is_shape and feature.get("dtype") in (*_TEXT, *_NUMBERS)):
            raise StorageError(
                f'The feature {name} needs a dtype and a shape, such as "float32" and [1]. As '
                "the spec has no member of that name, it is taken for an info."
            )
    found = known(fields)
    shapes = {
        name: features[name]["shape"] for name in features if name not in (x.name for x in found)
    }
    others: Nest = {
        name: [name, [] if [*shape] == [1] else shape] for name, shape in shapes.items()
    }
    return found + known({"env_infos": others})


def require_writable(infos: Any, path: KeyPath) -> None:
    """Refuse a value in the infos of a step or a reset for which there is no kind of column."""
    if isinstance(infos, Mapping):
        for key, x in infos.items():
            require_writable(x, (*path, key))
    elif isinstance(infos, list | tuple) and infos:
        require_writable(infos[0], path)
    elif isinstance(infos, _TYPED) and np.asarray(infos).dtype.kind in "cmMSV":
        problem = "is neither real numbers nor text, which are all that LeRobot holds."
        raise BatchError(f"{place(str(path[0]), path[1:])} {problem}", str(path[0]), path[1:])


def with_info(infos: Mapping[str, Nest], path: KeyPath, x: NDArray[Any]) -> dict[Any, Nest]:
    """A copy of a nest of dicts, with this array at `path`."""
    key: Any = path[0]
    return {**infos, key: with_info(infos.get(key, {}), path[1:], x) if path[1:] else x}
