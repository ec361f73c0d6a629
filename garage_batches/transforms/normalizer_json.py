"""A `Normalizer` as JSON.

A reader of version 1 goes by the mean and the variance, and ignores all the rest. So a normalizer
of which those do not say everything is version 2, which also names its method.
"""

import functools
import json
from typing import Any

import numpy as np

from garage_batches.core.arguments import choose, positive
from garage_batches.core.arrays import Array
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import FrozenDict, Nest, match, member

METHODS = ("standard", "minmax", "quantile")

_FORMAT = "garage_batches.Normalizer"
# The optional statistics that are one number for each Box, and their ranges.
_SCALARS = {"epsilon": (0, 1), "counts": (1, np.inf)}


def dumps(
    field: str, count: int, method: str | None, pooled: bool, statistics: dict[str, Nest]
) -> str:
    """The text: version 1 if there is no `method`."""
    saved = {"format": _FORMAT, "version": 1, "field": field, "count": count}
    if method:
        saved |= {"version": 2, "method": method} | ({"pooled": True} if pooled else {})
    return json.dumps(saved | {name: _encode(nest) for name, nest in statistics.items()})


def loads(text: str | bytes) -> dict[str, Any]:
    """The checked arguments of the `Normalizer` that was saved."""
    saved = json.loads(text)
    choose("format", saved["format"], _FORMAT)
    choose("version", saved["version"], 1, 2)
    method = "standard" if saved["version"] == 1 else saved["method"]
    choose("method", method, *METHODS)
    mean = _decode(saved["mean"])
    names = ["variance", *(name for name in _SCALARS if saved.get(name) is not None)]
    names += [] if method == "standard" else ["low", "high"]
    nests = {name: _decode(saved[name]) for name in names}
    for name, nest in nests.items():
        match(mean, nest, name, functools.partial(_check_statistic, name, nests))
    count = positive("count", saved["count"])
    choose("pooled", pooled := saved.get("pooled", False), False, True)
    plain = {"field": str(saved["field"]), "count": count, "method": method, "pooled": pooled}
    return {**plain, "mean": mean, **nests}


def _check_statistic(name: str, nests: Nest, path: KeyPath, mean: Array, x: Array) -> None:
    if mean is None:
        return
    least = member(nests["low"], path) if name in ("low", "high") else 0
    shape, least, most = ((), *_SCALARS[name]) if name in _SCALARS else (mean.shape, least, np.inf)
    if np.shape(x) != shape or not np.all((x >= least) & (x < most)):
        raise ValueError(f"{place(name, path)} is out of range or misshapen")


def _encode(nest: Nest) -> Any:
    if isinstance(nest, dict):
        return {"dict": [[key, _encode(sub)] for key, sub in nest.items()]}
    if isinstance(nest, tuple):
        return {"tuple": [_encode(sub) for sub in nest]}
    return None if nest is None else {"shape": nest.shape, "values": nest.ravel().tolist()}


def _decode(saved: Any) -> Nest:
    if saved is None:
        return None
    if "dict" in saved:
        return FrozenDict({key: _decode(sub) for key, sub in saved["dict"]})
    if "tuple" in saved:
        return tuple(map(_decode, saved["tuple"]))
    return np.asarray_chkfinite(saved["values"], np.float64).reshape(saved["shape"])
