"""The files of a shard: those of each leaf of a layout, and how JSON describes them."""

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
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves, map_with_paths, member
from garage_batches.core.schema import REQUIRED, Field, contents, schema
from garage_batches.store.codecs import CODECS, JPEG, TEXT, Codec, image_size
from garage_batches.store.spec_json import expect, members, pairs

Fields: TypeAlias = Mapping[str, Nest]
"""A nest for each field, by attribute name: of arrays, of columns or of `RowType`s."""

_STRINGS = {"O": "object", "T": "variable"}
_OBJECT = np.dtype("O")
# Text of up to so many characters keeps a fixed width, as does text with so little padding in all.
_SHORT_TEXT, _LITTLE_PADDING = 256, 1 << 14
# No file's size vouches for the width that encoded text is read at.
_WIDEST_TEXT_BYTES = 1 << 26


@attrs.frozen(slots=False)
class ArrayFile:
    """One `.npy` file, and the record file beside it if it has a codec.

    Those that hold the same kind of rows are equal.

    Attributes:
        name: Its name in the shard.
        stored: Its rows, as it has them or as its records decode. Only text may be objects.
        strings: "object" or "variable" if they were strings of that kind before they were stored.
        codec: What encodes its frames or strings.
        outer_axes: How many axes of a row count records, rather than lie in one.
    """

    name: str = attrs.field(eq=False)
    stored: RowType
    strings: str | None = None
    codec: Codec | None = None
    outer_axes: int = 0

    def encoded(self, field: Field, codec: Codec) -> "ArrayFile":
        """The same rows as records: one for each string, or for each observation."""
        shape, dtype = self.stored.shape, self.stored.dtype
        dtype = _OBJECT if self.strings else np.dtype(np.uint8) if codec is JPEG else dtype
        outer_axes = len(shape) if codec is TEXT else int(field.axis == "slot")
        return ArrayFile(self.name, RowType(dtype, shape), self.strings, codec, outer_axes)

    @property
    def records_name(self) -> str:
        """The name of its record file."""
        return self.name.removesuffix("npy") + "bin"

    @functools.cached_property
    def record_type(self) -> RowType:
        """What one of its records decodes to."""
        return RowType(self.row_type.dtype, self.stored.shape[self.outer_axes :])

    @property
    def npy(self) -> "ArrayFile":
        """The `.npy` file alone. With a codec, it has the start and the stop of each record."""
        if not self.codec:
            return self
        spans = RowType(np.dtype("<i8"), (*self.stored.shape[: self.outer_axes], 2))
        return ArrayFile(self.name, spans)

    @functools.cached_property
    def row_type(self) -> RowType:
        """Its rows, as they were saved and are read. numpy 1 has no variable-width strings."""
        if self.strings == "variable" and hasattr(np.dtypes, "StringDType"):
            return RowType(np.dtype("T"), self.stored.shape)
        return RowType(_OBJECT, self.stored.shape) if self.strings == "object" else self.stored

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
            field.name: None if field.default is REQUIRED else layout_of(field.default_for((0,)))
            for field in self.fields
            if field.name not in self.nests
        }
        return defaults | {f.name: map_leaves(_row_type, nest) for f, nest in self.by_field()}

    @functools.cached_property
    def stored_layout(self) -> Fields:
        """The same, but with text as its file has it."""
        stored = {f.name: map_leaves(lambda x: x.stored, nest) for f, nest in self.by_field()}
        return {**self.layout, **stored}

    @functools.cached_property
    def row_bytes(self) -> dict[str, int]:
        """The size of one row on each axis, over all the files, before any compression."""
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
        elif any(nest is None for nest in nests) and not field.is_internal:
            raise BatchError(f"Only some of the batches have {field.name}.", field.name)
        else:
            specs, nests = field.specs(env_spec), [nest for nest in nests if nest is not None]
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
    if x.dtype.kind in _STRINGS:
        texts = x.ravel().tolist()
        # Joining infos fills objects with 0.
        if all(
            isinstance(text, (str, bytes)) or (type(text) is int and not text) for text in texts
        ):
            is_info = x.dtype.kind == "O" and field.holds == "infos"
            dtype = _OBJECT if is_info else _dtype_for(texts)
            return ArrayFile(next(names), RowType(dtype, x.shape[1:]), _STRINGS[x.dtype.kind])
    elif not x.dtype.hasobject and x.dtype.kind in "biufcmMSUV":
        return ArrayFile(next(names), RowType.of(x))
    why = (
        "strings that are missing, which cannot be stored. Replace those"
        if x.dtype.kind == "T"
        else f"dtype {x.dtype}, which cannot be stored without pickle unless every value is a str "
        "or bytes. Convert it to numbers, or to strings with astype(str)"
    )
    raise StorageError(f"{place(field.argument, path)} has {why}, or leave it out.")


def _dtype_for(texts: list[str]) -> np.dtype[Any]:
    """A fixed width, unless that would drop a final NUL or be mostly padding."""
    lengths = list(map(len, texts))
    width = max(lengths, default=0) or 1
    if any(text.endswith("\0") for text in texts) or _is_padded(width, len(texts), sum(lengths)):
        return _OBJECT
    return np.dtype(f"U{width}")


def _is_padded(width: int, count: int, characters: int) -> bool:
    padding = width * count - characters
    return width > _SHORT_TEXT and padding > max(characters, _LITTLE_PADDING)


def with_codecs(files: FileSet, codecs: Nest, columns: Sequence[Sequence[NDArray[Any]]]) -> FileSet:
    """The files for these arrays of each leaf: observations by `codecs`, and text as it needs."""
    remaining = iter(columns)

    def choose(field: Field, path: KeyPath, file: ArrayFile) -> ArrayFile:
        codec = member(codecs, path) if codecs and field.holds == "observation" else None
        codec = TEXT if _needs_records(file.stored.dtype, next(remaining)) else codec
        return file.encoded(field, codec) if codec else file

    nests = {f.name: map_with_paths(functools.partial(choose, f), x) for f, x in files.by_field()}
    return FileSet(files.fields, nests)


def _needs_records(dtype: np.dtype[Any], arrays: Sequence[NDArray[Any]]) -> bool:
    width = dtype.itemsize // (4 if dtype.kind == "U" else 1)
    if dtype.kind not in "SU" or width <= _SHORT_TEXT or dtype.itemsize > _WIDEST_TEXT_BYTES:
        return dtype == _OBJECT
    characters = sum(sum(map(len, x.flat)) for x in arrays)
    return _is_padded(width, sum(x.size for x in arrays), characters)


def _nest_to_json(nest: Nest) -> dict[str, Any]:
    if isinstance(nest, (dict, tuple)):
        kind = "dict" if isinstance(nest, dict) else "tuple"
        return {kind: [[key, _nest_to_json(sub)] for key, sub in pairs(nest)]}
    node = {"dtype": np.lib.format.dtype_to_descr(nest.stored.dtype), "shape": nest.stored.shape}
    extras = {"strings": nest.strings, "codec": nest.codec and nest.codec.name}
    return node | {key: value for key, value in extras.items() if value}


def files_from_json(cls: type, node: Any) -> FileSet:
    """Parse the files of a batch of the type `cls`.

    A field with a default may have none, and so may next observations, if they are unknown.
    """
    fields = schema(TrajectoryBatch if cls is EpisodeBatch else cls)
    given, known = expect(node, dict).keys(), {field.argument for field in fields}
    required = {field.argument for field in fields if field.default is REQUIRED}
    if odd := (given - known) | (required - given - {"next_observations"}):
        raise ValueError(f"the field {min(odd)!r:.60} is missing or unknown")
    nests = {
        field.name: _nest_from_json(field, node[field.argument], _names(field), 0)
        for field in fields
        if field.argument in given
    }
    return FileSet(fields, nests)


def _nest_from_json(field: Field, node: Any, names: Iterator[str], depth: int) -> Nest:
    for kind in ("dict", "tuple"):
        if kind in expect(node, dict):
            found = members(node[kind], depth).items()
            subs = {key: _nest_from_json(field, sub, names, depth + 1) for key, sub in found}
            return FrozenDict(subs) if kind == "dict" else tuple(subs.values())
    dtype = np.lib.format.descr_to_dtype(node["dtype"])
    spelled = json.loads(json.dumps(np.lib.format.dtype_to_descr(dtype)))
    strings, codec = node.get("strings"), CODECS[node["codec"]] if "codec" in node else None
    pickled = dtype.hasobject and not (dtype == _OBJECT and strings)
    if pickled or spelled != node["dtype"] or np.empty(0, dtype).dtype != dtype:
        raise ValueError(f"{node['dtype']!r:.60} is not a dtype that can be stored")
    if strings not in ((None, *_STRINGS.values()) if dtype.kind in "UO" else (None,)):
        raise ValueError(f"{strings!r:.60} is not a kind of strings")
    shape = tuple(expect(n, int) for n in expect(node["shape"], list))
    file = ArrayFile(next(names), RowType(dtype, shape), strings)
    file = file.encoded(field, codec) if codec else file
    if file.stored.dtype != dtype or not _can_hold(field, file):
        raise ValueError(f"{field.argument} of {dtype} cannot have the codec {node.get('codec')}")
    file.npy.header(0)  # fails if it would be too long
    return file


def _can_hold(field: Field, file: ArrayFile) -> bool:
    dtype, shape = file.stored.dtype, file.record_type.shape
    if file.codec is None:
        return not dtype.hasobject
    if file.codec is TEXT:
        return dtype.kind in "OSU" and dtype.itemsize <= _WIDEST_TEXT_BYTES
    is_frame = field.holds == "observation" and dtype.kind in "biuf"
    return is_frame and (file.codec is not JPEG or bool(image_size(shape)))
