"""The files of a shard: one `.npy` file for each leaf of a layout, and how JSON describes them."""

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place
from garage_batches.core.layout import RowType, layout_of, union
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.schema import REQUIRED, Field, contents, schema
from garage_batches.store.spec_json import expect, members, pairs

Fields: TypeAlias = Mapping[str, Nest]
"""A nest for each field, by attribute name: of arrays, of columns or of `RowType`s."""

_STRINGS = {"O": "object", "T": "variable"}


@attrs.frozen
class ArrayFile:
    """One `.npy` file. Those that hold the same kind of rows are equal.

    Attributes:
        name: Its name in the shard.
        stored: Its rows, as it has them.
        strings: "object" or "variable" if they were strings of that kind before they were stored.
    """

    name: str = attrs.field(eq=False)
    stored: RowType
    strings: str | None = None

    @property
    def row_type(self) -> RowType:
        """Its rows, as they were saved and are read. numpy 1 has no variable-width strings."""
        if self.strings == "variable" and hasattr(np.dtypes, "StringDType"):
            return RowType(np.dtype("T"), self.stored.shape)
        return (
            RowType(np.dtype("O"), self.stored.shape) if self.strings == "object" else self.stored
        )

    def header(self, rows: int) -> bytes:
        """The `.npy` header for this many rows. Its length does not depend on their number."""
        descr, shape = np.lib.format.dtype_to_descr(self.stored.dtype), (rows, *self.stored.shape)
        text = f"{{'descr': {descr!a}, 'fortran_order': False, 'shape': {shape}, }}"
        size = -(-(len(text) - len(str(rows)) + 31) // 64) * 64 - 10
        return b"\x93NUMPY\1\0" + size.to_bytes(2, "little") + f"{text:{size - 1}}\n".encode()

    def restore(self, x: NDArray[Any], where: object) -> NDArray[Any]:
        """Rows from the file, in the dtype that they were saved from."""
        if x.dtype.kind != "U":
            return x
        if x.reshape(-1).view(x.dtype.byteorder + "u4").max(initial=0) <= sys.maxunicode:
            with contextlib.suppress(TypeError, UnicodeError):  # surrogates, which UTF-8 lacks
                return x.astype(self.row_type.dtype, copy=False)
        raise StorageError(f"{where} is damaged: it has strings that are not Unicode.")


@attrs.frozen(slots=False)
class FileSet:
    """All the files of a shard. The manifest calls this a layout.

    Attributes:
        fields: The schema of the batch type.
        nests: A nest of `ArrayFile` for each field that is stored. The others take their defaults.
        text: The same as JSON, by which sets are compared.
    """

    fields: tuple[Field, ...] = attrs.field(eq=False)
    nests: Fields = attrs.field(eq=False)
    text: str = attrs.field(init=False)

    @text.default
    def _as_json(self) -> str:
        return json.dumps({f.argument: _nest_to_json(nest) for f, nest in self.by_field()})

    def by_field(self) -> Iterator[tuple[Field, Nest]]:
        """Each field that is stored, with its files."""
        return (
            (field, self.nests[field.name]) for field in self.fields if field.name in self.nests
        )

    def __iter__(self) -> Iterator[tuple[Field, ArrayFile]]:
        return ((field, file) for field, nest in self.by_field() for _, file in leaves(nest))

    @functools.cached_property
    def layout(self) -> Fields:
        """The layout of every field, as it is read."""
        defaults = {
            field.name: layout_of(field.default_for((0,)))
            for field in self.fields
            if field.name not in self.nests
        }
        return defaults | {f.name: map_leaves(_row_type, nest) for f, nest in self.by_field()}

    @functools.cached_property
    def stored_layout(self) -> Fields:
        """The same, but with text at the fixed width of its file."""
        stored = {f.name: map_leaves(lambda x: x.stored, nest) for f, nest in self.by_field()}
        return {**self.layout, **stored}

    @functools.cached_property
    def row_bytes(self) -> dict[str, int]:
        """The size of one row on each axis, over all the files."""
        sizes: dict[str, int] = {field.axis: 0 for field in self.fields}
        for field, file in self:
            sizes[field.axis] += file.stored.row_bytes
        return sizes


def _row_type(file: ArrayFile) -> RowType:
    return file.row_type


def union_of(parts: Sequence[Fields], env_spec: EnvSpec, *, fill_missing: bool = True) -> Fields:
    """The layout that holds these parts of one data set of runs, as `concatenate` joins them."""
    layout: dict[str, Nest] = {}
    for field in schema(TrajectoryBatch):
        nests = [part[field.name] for part in parts]
        if all(nest is None for nest in nests):
            layout[field.name] = None
        elif any(nest is None for nest in nests):
            raise BatchError(f"Only some of the batches have {field.name}.", field.name)
        else:
            specs = field.specs(env_spec)
            joined = union(nests, field.argument, specs, fill_missing=fill_missing)
            layout[field.name] = map_leaves(_native, joined) if len(parts) > 1 else joined
    return layout


def _native(row_type: RowType) -> RowType:
    """Joining arrays puts them in the machine's byte order."""
    return RowType(np.result_type(row_type.dtype), row_type.shape)


def files_for(batch: Any) -> FileSet:
    """The files that would hold a numpy batch. What would not come back the same is refused."""
    fields, values = schema(type(batch)), contents(batch)
    nests = {
        field.name: map_with_paths(functools.partial(_file_for, field, _names(field)), nest)
        for field in fields
        if (nest := values[field.name]) is not None
    }
    return FileSet(fields, nests)


def files_for_all(sets: Sequence[FileSet], env_spec: EnvSpec) -> FileSet:
    """The files that would hold the runs of all these sets."""
    if len(sets) == 1:
        return sets[0]
    layout = union_of([files.layout for files in sets], env_spec)
    stored = union_of([files.stored_layout for files in sets], env_spec)

    def file(names: Iterator[str], in_file: RowType, as_read: RowType) -> ArrayFile:
        return ArrayFile(next(names), in_file, _STRINGS.get(as_read.dtype.kind))

    nests = {
        field.name: map_leaves(functools.partial(file, _names(field)), nest, layout[field.name])
        for field in sets[0].fields
        if (nest := stored[field.name]) is not None
    }
    return FileSet(sets[0].fields, nests)


def _names(field: Field) -> Iterator[str]:
    return (f"{field.argument}.{position}.npy" for position in itertools.count())


def _file_for(field: Field, names: Iterator[str], path: KeyPath, x: NDArray[Any]) -> ArrayFile:
    # Objects that fit a Text space are known to be strings.
    if x.dtype.kind == "T" or (x.dtype.kind == "O" and field.holds != "infos"):
        texts = x.ravel().tolist()
        if all(isinstance(text, str) and not text.endswith("\0") for text in texts):
            dtype = np.dtype(f"U{max(map(len, texts), default=0) or 1}")
            return ArrayFile(next(names), RowType(dtype, x.shape[1:]), _STRINGS[x.dtype.kind])
    elif not x.dtype.hasobject and x.dtype.kind in "biufcmMSUV":
        return ArrayFile(next(names), RowType.of(x))
    raise StorageError(f"{place(field.argument, path)} has {_why_not_stored(x)}.")


def _why_not_stored(x: NDArray[Any]) -> str:
    values = x.ravel().tolist()
    if any(isinstance(value, bytes) for value in values):
        return (
            "Python bytes objects, which cannot be stored, as numpy drops their trailing NUL "
            "bytes. Give each as text with value.hex(), or as a uint8 array, or leave it out"
        )
    if x.dtype.kind == "T" or any(isinstance(text, str) and text[-1:] == "\0" for text in values):
        return (
            "strings that are missing or end in a NUL character, which cannot be stored. Replace "
            "those strings, or leave it out"
        )
    return (
        f"dtype {x.dtype}, which cannot be stored without pickle. Convert it to numbers, or to "
        "strings with astype(str), or leave it out"
    )


def _nest_to_json(nest: Nest) -> dict[str, Any]:
    if isinstance(nest, (dict, tuple)):
        kind = "dict" if isinstance(nest, dict) else "tuple"
        return {kind: [[key, _nest_to_json(sub)] for key, sub in pairs(nest)]}
    node = {"dtype": np.lib.format.dtype_to_descr(nest.stored.dtype), "shape": nest.stored.shape}
    return node | ({"strings": nest.strings} if nest.strings else {})


def files_from_json(cls: type, node: Any) -> FileSet:
    """Parse the files of a batch of the type `cls`. A field with a default may have none."""
    fields = schema(TrajectoryBatch if cls is EpisodeBatch else cls)
    given, known = expect(node, dict).keys(), {field.argument for field in fields}
    required = {field.argument for field in fields if field.default is REQUIRED}
    if odd := (given - known) | (required - given):
        raise ValueError(f"the field {min(odd)!r:.60} is missing or unknown")
    nests = {
        field.name: _nest_from_json(node[field.argument], _names(field), 0)
        for field in fields
        if field.argument in given
    }
    return FileSet(fields, nests)


def _nest_from_json(node: Any, names: Iterator[str], depth: int) -> Nest:
    for kind in ("dict", "tuple"):
        if kind in expect(node, dict):
            found = members(node[kind], depth).items()
            subs = FrozenDict({key: _nest_from_json(sub, names, depth + 1) for key, sub in found})
            return subs if kind == "dict" else tuple(subs.values())
    dtype = np.lib.format.descr_to_dtype(node["dtype"])
    spelled = json.loads(json.dumps(np.lib.format.dtype_to_descr(dtype)))
    strings = node.get("strings")
    if dtype.hasobject or spelled != node["dtype"] or np.empty(0, dtype).dtype != dtype:
        raise ValueError(f"{node['dtype']!r:.60} is not a dtype that can be stored")
    if strings not in ((None, *_STRINGS.values()) if dtype.kind == "U" else (None,)):
        raise ValueError(f"{strings!r:.60} is not a kind of strings")
    shape = tuple(expect(n, int) for n in expect(node["shape"], list))
    file = ArrayFile(next(names), RowType(dtype, shape), strings)
    file.header(0)  # fails if it would be too long
    return file
