"""Spaces in Minari's JSON."""

from typing import Any

import numpy as np
from gymnasium import spaces

from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH
from garage_batches.core.spaces import leaf_specs, space_kind
from garage_batches.formats.fitting import check_row_size


def space_from_json(node: Any, depth: int = 0) -> Any:
    """The gymnasium space that Minari's description stands for."""
    kind = node["type"]
    if depth > MAX_DEPTH:
        raise StorageError(f"A space nests deeper than the limit of {MAX_DEPTH} levels.")
    if kind == "Dict":
        members = node["subspaces"].items()
        return spaces.Dict([(key, space_from_json(sub, depth + 1)) for key, sub in members])
    if kind == "Tuple":
        return spaces.Tuple([space_from_json(sub, depth + 1) for sub in node["subspaces"]])
    if kind == "Text":
        return spaces.Text(
            node["max_length"], min_length=node["min_length"], charset=node["charset"]
        )
    if kind == "Discrete":
        return spaces.Discrete(node["n"], start=node.get("start", 0))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(node["nvec"], node["dtype"], start=node.get("start"))
    if kind == "MultiBinary":
        check_row_size(tuple(np.ravel(node["n"]).tolist()), "A space")
        return spaces.MultiBinary(node["n"])
    if kind != "Box":
        raise StorageError(f"Spaces of the type {kind!r:.60} are not supported.")
    dtype, shape = np.dtype(node["dtype"]), tuple(node["shape"])
    low, high = (np.array(node[name], dtype).reshape(shape) for name in ("low", "high"))
    return spaces.Box(low, high, shape, dtype.type)


def space_to_json(space: Any) -> dict[str, Any]:
    """Minari's description of a space from gymnasium, akro or old gym."""
    kind = space_kind(space)
    node: dict[str, Any] = {"type": kind}
    if kind == "Tuple":
        return node | {"subspaces": [space_to_json(sub) for sub in space.spaces]}
    if kind == "Dict":
        for key in space.spaces:
            if not isinstance(key, str) or key in ("", ".") or {"/", "\0"} & set(key):
                raise StorageError(f"Minari cannot load a Dict space with the key {key!r}.")
        return node | {"subspaces": {key: space_to_json(s) for key, s in space.spaces.items()}}
    leaf = leaf_specs(space)
    if kind == "Text":
        lengths = {"min_length": leaf.low.item(), "max_length": leaf.high.item()}
        return node | lengths | {"charset": "".join(space.character_list)}
    if kind == "MultiBinary":
        return node | {"n": np.asarray(space.n).tolist()}
    node["dtype"] = leaf.dtype.name
    if kind == "Box":
        return node | {"shape": leaf.shape, "low": leaf.low.tolist(), "high": leaf.high.tolist()}
    counts = {"n": int(space.n)} if kind == "Discrete" else {"nvec": space.nvec.tolist()}
    return node | counts | {"start": leaf.low.tolist()}
