"""Constructor arguments with exactly one fault, made from a valid batch."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.runs import EpisodeBatch, RunBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arrays import is_tensor
from garage_batches.core.errors import KeyPath
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.schema import schema
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import FIRST, MID, TERMINAL, TIMEOUT
from garage_batches.core.transfer import to_arrays
from garage_batches.core.unknown import NAMES, require_known


@attrs.frozen(eq=False)
class Corruption:
    """Arguments that the batch's constructor must refuse, and what its `BatchError` must say.

    Attributes:
        arguments: The keyword arguments.
        field: The argument at fault.
        path: The keys and tuple positions that lead to the fault inside that argument.
        row: The row at fault (in a segment, the environment), or None if no single one is.
        fault: What is wrong, in a few words.
    """

    arguments: dict[str, Any]
    field: str
    path: KeyPath
    row: int | None
    fault: str


@attrs.frozen
class _Edit:
    """Put `value` in place of a node, or write one of `entries` (bools) of the array `value`."""

    fault: str
    field: str
    path: KeyPath
    value: Any
    entries: NDArray[np.bool_] | None = None
    written: Any = None


_REMOVED = object()


def corruptions(batch: BatchBase[Any, Any, Any]) -> st.SearchStrategy[Corruption]:
    """The arguments of `batch` with one fault: in a type, nest, size, dtype, value or ending."""
    if not isinstance(batch, BatchBase):
        raise InvalidArgument(f"corruptions() needs a batch, not a {type(batch).__name__}.")
    require_known(batch.unknown, "Corrupting a batch", *NAMES)
    host = to_arrays(batch) if is_tensor(batch.step_types) else batch
    edits = defaultdict(list)
    for edit in (*_field_edits(host), *_order_edits(host)):
        if edit.entries is None or edit.entries.any():
            edits[edit.fault].append(edit)

    @st.composite
    def corrupted(draw: st.DrawFn) -> Corruption:
        edit = draw(st.sampled_from(edits[draw(st.sampled_from(list(edits)))]))
        value, row = edit.value, None
        if edit.entries is not None:
            positions = np.flatnonzero(edit.entries)
            index = np.unravel_index(
                positions[draw(st.integers(0, len(positions) - 1))], value.shape
            )
            value, row = value.copy(), int(index[0])
            value[index] = np.broadcast_to(edit.written, value.shape)[index]
        arguments = _replace(host._arguments(), (edit.field, *edit.path), value)
        return Corruption(arguments, edit.field, edit.path, row, edit.fault)

    return corrupted()


def _replace(nest: Nest, path: KeyPath, value: Any) -> Nest:
    if not path:
        return value
    members = dict(nest if isinstance(nest, dict) else enumerate(nest))
    members[path[0]] = _replace(members.get(path[0]), path[1:], value)
    members = {key: x for key, x in members.items() if x is not _REMOVED}
    return members if isinstance(nest, dict) else tuple(members.values())


def _field_edits(batch: Any) -> Iterator[_Edit]:
    arguments = batch._arguments()
    fields = [field for field in schema(type(batch)) if arguments.get(field.argument) is not None]
    witnesses = sum(f.axis == "step" and any(leaves(arguments[f.argument])) for f in fields)
    for field in fields:
        name, nest, specs = field.argument, arguments[field.argument], field.specs(batch.env_spec)
        if specs is None:
            yield _Edit("info key that is not a string", name, (0,), batch.step_types)
        yield from _nest_edits(name, specs, ())
        leaf_at = dict(leaves(specs))
        for path, x in leaves(nest):
            yield _Edit("list for an array", name, path, x.tolist())
            # Of two fields that disagree, with no third, neither is the odd one out.
            if name != "lengths" and (name != batch._anchor or witnesses > 2):
                longer = x[:1] if len(x) else np.zeros((1, *x.shape[1:]), x.dtype)
                yield _Edit("batch size", name, path, np.concatenate([x, longer]))
                if len(x):
                    yield _Edit("batch size", name, path, x[:-1])
            if leaf := leaf_at.get(path):
                yield _Edit("row shape", name, path, x[..., None])
                for dtype in map(np.dtype, ("float32", "int64", "complex64")):
                    if dtype.kind not in leaf.dtype_kinds:
                        yield _Edit("dtype", name, path, np.ones(x.shape, dtype))
                strict = batch.env_spec.strict_bounds
                for fault, *change in _value_changes(leaf, x, strict):
                    yield _Edit(fault, name, path, *change)


def _nest_edits(name: str, specs: Nest, path: KeyPath) -> Iterator[_Edit]:
    if isinstance(specs, (dict, tuple)):
        members = dict(specs if isinstance(specs, dict) else enumerate(specs))
        yield _Edit("wrong container", name, path, () if isinstance(specs, dict) else {})
        yield _Edit("extra member", name, (*path, len(members)), np.zeros(1))
        for key, sub in members.items():
            if isinstance(specs, dict) or key == len(specs) - 1:
                yield _Edit("missing member", name, (*path, key), _REMOVED)
            yield from _nest_edits(name, sub, (*path, key))


def _value_changes(leaf: Leaf, x: NDArray[Any], strict: bool) -> Iterator[tuple[Any, ...]]:
    """Each fault, `x` in a dtype that can hold it, the entries that can, and what to write."""
    anywhere = np.ones(x.shape, bool)
    if leaf.kind == "Text":
        letter = min(leaf.charset, default="a")
        foreign = chr(ord(max(leaf.charset, default="a")) + 1)
        texts = [letter * (int(leaf.high) + 1), foreign * int(leaf.high)]
        for text in filter(None, texts):
            yield "text", x.astype(object), anywhere, text
        yield "text", x.astype(object), anywhere & (leaf.low > 0), letter * (int(leaf.low) - 1)
    elif leaf.dtype.kind == "f":
        wide = x.astype(np.promote_types(x.dtype, leaf.dtype))
        yield "NaN", wide, anywhere, np.nan
        for bound, way in ((leaf.low, -np.inf), (leaf.high, np.inf)):
            if strict or leaf.kind != "Box":
                with np.errstate(all="ignore"):
                    beyond = np.nextafter(bound, np.full_like(bound, way))
                yield "out of range", wide, anywhere & np.isfinite(bound), beyond
    elif leaf.kind != "flag" and np.can_cast(leaf.dtype, np.int64):
        limits = np.iinfo(np.int64)
        for bound, way, limit in ((leaf.low, -1, limits.min), (leaf.high, 1, limits.max)):
            room = bound.astype(np.int64) != limit
            yield (
                "out of range",
                x.astype(np.int64),
                anywhere & room,
                bound.astype(np.int64) + way * room,
            )


def _order_edits(batch: Any) -> Iterator[_Edit]:
    step_types = batch.step_types

    def mark(fault: str, entries: NDArray[np.bool_], step_type: int) -> _Edit:
        return _Edit(fault, "step_types", (), step_types, entries, step_type)

    if isinstance(batch, SegmentBatch):
        going = np.zeros(batch.shape, bool)
        going[:, 1:] = (batch.valids & ~batch.dones)[:, :-1]
        going &= step_types == MID
        yield mark("FIRST inside a run", going, FIRST)
        yield mark("reset slot that is not MID", ~batch.valids, FIRST)
        yield _Edit("reset slot inside a run", "valids", (), batch.valids, going, False)
        return
    terminals = batch.terminals
    yield _Edit("terminals disagree", "terminals", (), terminals, terminals | True, ~terminals)
    if isinstance(batch, RunBatch):
        steps = np.arange(batch.num_steps)
        firsts, lasts = np.isin(steps, batch._offsets), np.isin(steps + 1, batch._offsets)
        yield mark("FIRST inside a run", ~firsts & (step_types == MID), FIRST)
        yield from (mark("end inside a run", ~lasts, end) for end in (TERMINAL, TIMEOUT))
        if isinstance(batch, EpisodeBatch):
            yield mark("cut episode", lasts, MID)
        for run in range(min(len(batch), 4)):
            longer = np.diff(batch._offsets) + (np.arange(len(batch)) == run)
            yield _Edit("lengths with the wrong sum", "lengths", (), longer)
