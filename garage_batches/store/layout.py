"""Which arrays a shard holds: the nest of each field, with the type of each leaf's rows."""

import contextlib
import functools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.layout import join_infos, join_leaves
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.schema import Field, schema, trusted
from garage_batches.store.spec_json import expect, members, pairs


@attrs.frozen
class RowType:
    """The rows of one `.npy` file.

    Attributes:
        dtype: Their type in the file.
        shape: The shape of one.
        strings: "object" or "variable" if they were strings of that kind before they were stored.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strings: str | None = None

    @property
    def row_bytes(self) -> int:
        """The size of one row."""
        return self.dtype.itemsize * math.prod(self.shape)

    def header(self, rows: int) -> bytes:
        """The `.npy` header for this many rows. Its length does not depend on their number."""
        descr, shape = np.lib.format.dtype_to_descr(self.dtype), (rows, *self.shape)
        text = f"{{'descr': {descr!a}, 'fortran_order': False, 'shape': {shape}, }}"
        size = -(-(len(text) - len(str(rows)) + 31) // 64) * 64 - 10
        return b"\x93NUMPY\1\0" + size.to_bytes(2, "little") + f"{text:{size - 1}}\n".encode()

    def empty(self, rows: int = 0) -> NDArray[Any]:
        """Room for rows as the file has them."""
        return np.empty((rows, *self.shape), self.dtype)

    def restore(self, x: NDArray[Any], where: object = "An array") -> NDArray[Any]:
        """Rows from the file, in the dtype that they were saved from. numpy 1 has no "variable"."""
        if x.dtype.kind != "U":
            return x
        if x.reshape(-1).view(x.dtype.byteorder + "u4").max(initial=0) <= sys.maxunicode:
            with contextlib.suppress(TypeError, UnicodeError):  # surrogates, which UTF-8 lacks
                if self.strings == "variable" and hasattr(np.dtypes, "StringDType"):
                    return x.astype("T")
                return x.astype(object) if self.strings == "object" else x
        raise StorageError(f"{where} is damaged: it has strings that are not Unicode.")


@attrs.frozen
class Layout:
    """A nest of `RowType` for each field that a shard has. Equal layouts have equal `text`."""

    fields: dict[Field, Nest] = attrs.field(eq=False)
    text: str = attrs.field(init=False)

    @text.default
    def _as_json(self) -> str:
        nests = {field.argument: _nest_to_json(nest) for field, nest in self.fields.items()}
        return json.dumps(nests)

    def files(self) -> Iterator[tuple[str, Field, RowType]]:
        """The name of each file, its field and its rows' type, in the order of the leaves."""
        for field, nest in self.fields.items():
            for position, (_, row_type) in enumerate(leaves(nest)):
                yield f"{field.argument}.{position}.npy", field, row_type

    def no_rows(self, field: Field) -> Nest:
        """One field with no rows."""
        return map_leaves(lambda row_type: row_type.restore(row_type.empty()), self.fields[field])


def join_field(
    field: Field, env_spec: EnvSpec, parts: Sequence[Nest], sizes: Sequence[int]
) -> Nest:
    """Join one field of shards whose layouts differ, as `concatenate` would."""
    if field.holds == "infos":
        return join_infos(parts, [(size,) for size in sizes], field.argument, fill_missing=True)
    return map_leaves(join_leaves, field.specs(env_spec), *parts)


def conformed(batch: Any, layouts: Sequence[Layout]) -> Any:
    """One shard's runs, with the info keys and dtypes that joining all the layouts gives."""
    if len(layouts) == 1:
        return batch
    fields = {}
    for field in schema(type(batch)):
        parts = [*(layout.no_rows(field) for layout in layouts), batch.__dict__[field.name]]
        sizes = [0] * len(layouts) + [len(batch) if field.axis == "run" else batch.num_steps]
        fields[field.name] = join_field(field, batch.env_spec, parts, sizes)
    return trusted(type(batch), batch.env_spec, fields)


def take_apart(batch: Any) -> tuple[Layout, Iterator[NDArray[Any]]]:
    """The layout of a numpy batch, and the rows of each file. What cannot be stored is refused."""
    batch = batch.to_trajectories() if isinstance(batch, EpisodeBatch) else batch
    fields, arrays = {}, list[NDArray[Any]]()
    for field in schema(type(batch)):
        if (nest := batch.__dict__[field.name]) is not None:
            fields[field] = map_with_paths(functools.partial(_row_type, field), nest)
            arrays += [x for _, x in leaves(nest)]
    layout = Layout(fields)
    return layout, map(np.ascontiguousarray, arrays, (t.dtype for _, _, t in layout.files()))


def _row_type(field: Field, path: KeyPath, x: NDArray[Any]) -> RowType:
    dtype, strings = x.dtype, None
    # Objects that fit a Text space are known to be strings.
    if dtype.kind == "T" or (dtype.kind == "O" and field.holds != "infos"):
        strings = "object" if dtype.kind == "O" else "variable"
        fixed = np.array(texts := x.ravel().tolist(), str)
        dtype = fixed.dtype if fixed.tolist() == texts else dtype
    if dtype.hasobject or dtype.kind not in "biufcmMSUV":
        reason = (
            "strings that are missing or end in a NUL character, which cannot be stored"
            if strings
            else f"dtype {dtype}, which cannot be stored without pickle. Convert it to numbers, "
            "or to strings with astype(str), or leave it out"
        )
        raise StorageError(f"{place(field.argument, path)} has {reason}.")
    return RowType(dtype, x.shape[1:], strings)


def _nest_to_json(nest: Nest) -> dict[str, Any]:
    if isinstance(nest, (dict, tuple)):
        kind = "dict" if isinstance(nest, dict) else "tuple"
        return {kind: [[key, _nest_to_json(sub)] for key, sub in pairs(nest)]}
    node = {"dtype": np.lib.format.dtype_to_descr(nest.dtype), "shape": nest.shape}
    return node | ({"strings": nest.strings} if nest.strings else {})


def layout_from_json(cls: type, node: Any) -> Layout:
    """Parse the layout of a batch of the type `cls`."""
    fields = {f.argument: f for f in schema(TrajectoryBatch if cls is EpisodeBatch else cls)}
    if odd := (expect(node, dict).keys() ^ fields.keys()) - (fields.keys() & {"discounts"}):
        raise ValueError(f"the field {min(odd)!r:.60} is missing or unknown")
    return Layout({fields[name]: _nest_from_json(node[name], 0) for name in fields if name in node})


def _nest_from_json(node: Any, depth: int) -> Nest:
    for kind in ("dict", "tuple"):
        if kind in expect(node, dict):
            found = members(node[kind], depth).items()
            subs = FrozenDict({key: _nest_from_json(sub, depth + 1) for key, sub in found})
            return subs if kind == "dict" else tuple(subs.values())
    dtype = np.lib.format.descr_to_dtype(node["dtype"])
    spelled = json.loads(json.dumps(np.lib.format.dtype_to_descr(dtype)))
    strings = node.get("strings")
    if dtype.hasobject or spelled != node["dtype"] or np.empty(0, dtype).dtype != dtype:
        raise ValueError(f"{node['dtype']!r:.60} is not a dtype that can be stored")
    if strings not in ((None, "object", "variable") if dtype.kind == "U" else (None,)):
        raise ValueError(f"{strings!r:.60} is not a kind of strings")
    row_type = RowType(dtype, tuple(expect(n, int) for n in expect(node["shape"], list)), strings)
    row_type.header(0)
    return row_type
