"""Every value in a chunk that does not fit its space, where construction names only the first."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import in_order_of, leaves
from garage_batches.core.schema import Field, schema
from garage_batches.core.spaces import Leaf
from garage_batches.core.values import check_leaf, is_text
from garage_batches.io.findings import Chunk, Finding

OUT_OF_BOUNDS = "out-of-bounds"


def misfits(chunk: Chunk) -> Iterator[Finding]:
    """NaN, and values outside the spaces. The errors are what a constructor would refuse."""
    strict = chunk.batch.env_spec.strict_bounds
    for field, path, leaf, x in recorded_leaves(chunk):
        try:
            if check_leaf(leaf, x, field.name, path) is None:
                continue
        except BatchError:
            pass
        where = place(field.name, path)
        if leaf.kind == "Text":
            outside = np.array([not is_text(leaf, text) for text in x.tolist()])
        else:
            message = f"{where} holds NaN."
            yield from marked(chunk, field, x != x, Finding("error", "nan", message, path=path))
            outside = (x < leaf.low[None]) | (x > leaf.high[None])
        lenient = leaf.dtype.kind == "f" and not strict
        message = f"{where} has values outside its space, {leaf}."
        found = Finding("warning" if lenient else "error", OUT_OF_BOUNDS, message, path=path)
        yield from marked(chunk, field, outside, found)


def recorded_leaves(chunk: Chunk) -> Iterator[tuple[Field, KeyPath, Leaf, NDArray[Any]]]:
    """Each array of observations, actions and rewards, with its field, path and leaf spec."""
    batch = chunk.batch
    for field in schema(type(batch)):
        if field.holds in ("observation", "action") or field.name == "rewards":
            specs = field.specs(batch.env_spec)
            arrays = in_order_of(specs, getattr(batch, field.name))
            for (path, leaf), (_, x) in zip(leaves(specs), leaves(arrays), strict=True):
                yield field, path, leaf, x


def marked(chunk: Chunk, field: Field, mask: NDArray[np.bool_], like: Finding) -> Iterator[Finding]:
    """A finding at the rows of `field` in which `mask` is set anywhere, if there are any."""
    if mask.any():
        rows = np.flatnonzero(mask.reshape(len(mask), -1).any(1))
        places = chunk.at_steps(rows) if field.axis == "step" else chunk.at_ends(rows)
        yield Finding(like.severity, like.kind, like.message, places, field.name, like.path)


def missing_finals(chunk: Chunk) -> Iterator[Finding]:
    """The runs whose final observation is only their last one repeated."""
    missing = chunk.batch.episode_infos_by_episode.get("last_observation_missing")
    if isinstance(missing, np.ndarray) and missing.dtype == bool and missing.ndim == 1:
        message = (
            "The final observation of a terminated episode was not recorded. Its last one is "
            "repeated, and episode_infos['last_observation_missing'] is set."
        )
        if missing.any():
            yield Finding("warning", "missing-final-observation", message, chunk.at_ends(missing))
