"""The spec in Minari's metadata: its JSON for spaces, and our own copy beside it."""

import json
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from gymnasium import spaces

from garage_batches.audit.findings import Finding
from garage_batches.core.casts import holds
from garage_batches.core.env_spec import EnvSpec, episode_limit
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.core.spaces import leaf_specs, space_kind
from garage_batches.formats.minari.metadata import limit_in
from garage_batches.store.spec_json import spec_from_json, spec_to_json
from garage_batches.tables.own_fields import OWN
from garage_batches.tables.spaces import check_row_size

ROLES = ("observation", "action")


def spec_metadata(env_spec: EnvSpec) -> dict[str, str]:
    """The metadata for a spec. Minari's spaces lose some details, which our copy keeps."""
    names = (f"{role}_space" for role in ROLES)
    metadata = {name: json.dumps(_space_to_json(getattr(env_spec, name))) for name in names}
    return metadata | {OWN: json.dumps(spec_to_json(env_spec))}


def read_spec(
    metadata: Mapping[str, Any],
) -> tuple[EnvSpec | None, int | None, dict[str, Any], list[Finding]]:
    """The whole spec if there is one, the time limit, the spaces by field, and any conflicts."""
    limit = episode_limit(limit_in(metadata))
    texts = {role: text for role in ROLES if (text := metadata.get(f"{role}_space"))}
    if OWN not in metadata:
        known = {f"{role}s": _space_from_json(json.loads(text)) for role, text in texts.items()}
        return EnvSpec(*known.values()) if len(known) == len(ROLES) else None, limit, known, []
    own = spec_from_json(json.loads(metadata[OWN]))
    written, changes = spec_metadata(own), {}
    for role, text in texts.items():
        ours = written[name := f"{role}_space"]
        if text != ours and _as_minari_sees(text) != _as_minari_sees(ours):
            changes[name] = _space_from_json(json.loads(text))
    if limit and own.max_episode_length not in (None, limit):
        changes["max_episode_length"] = limit
    message = "Minari's {} contradicts our copy of it, so one of them was edited. Minari's is used."
    findings = [Finding("warning", "conflict", message.format(n), field=n) for n in changes]
    return attrs.evolve(own, **changes), limit, {}, findings


def _as_minari_sees(text: str) -> Nest:
    """The leaves of a space. Minari makes a Discrete int64 when it stores one again."""

    def widened(node: dict[str, Any]) -> dict[str, Any]:
        return node | {"dtype": "int64"} if node.get("type") == "Discrete" else node

    return leaf_specs(_space_from_json(json.loads(text, object_hook=widened)))


def _discrete(n: int, start: int, dtype: np.dtype[Any]) -> Any:
    space: Any = spaces.Discrete(n, start=start)
    if dtype.kind not in "iu" or not holds(dtype, np.array([n, start, start + n - 1])):
        raise StorageError(f"{space} cannot have the dtype {dtype}.")
    # gymnasium 1.1 takes no dtype.
    space.dtype, space.n, space.start = dtype, dtype.type(n), dtype.type(start)
    return space


def _space_from_json(node: Any, depth: int = 0) -> Any:
    """The gymnasium space that Minari's description stands for."""
    kind = node["type"]
    if depth > MAX_DEPTH:
        raise StorageError(f"A space nests deeper than the limit of {MAX_DEPTH} levels.")
    if kind == "Dict":
        members = node["subspaces"].items()
        return spaces.Dict([(key, _space_from_json(sub, depth + 1)) for key, sub in members])
    if kind == "Tuple":
        return spaces.Tuple([_space_from_json(sub, depth + 1) for sub in node["subspaces"]])
    if kind == "Text":
        return spaces.Text(
            node["max_length"], min_length=node["min_length"], charset=node["charset"]
        )
    if kind == "Discrete":
        return _discrete(node["n"], node.get("start", 0), np.dtype(node.get("dtype", "int64")))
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


def _space_to_json(space: Any) -> dict[str, Any]:
    """Minari's description of a space from gymnasium, akro or old gym."""
    kind = space_kind(space)
    node: dict[str, Any] = {"type": kind}
    if kind == "Tuple":
        return node | {"subspaces": [_space_to_json(sub) for sub in space.spaces]}
    if kind == "Dict":
        for key in space.spaces:
            if not isinstance(key, str) or key in ("", ".") or {"/", "\0"} & set(key):
                raise StorageError(f"Minari cannot load a Dict space with the key {key!r}.")
        return node | {"subspaces": {key: _space_to_json(s) for key, s in space.spaces.items()}}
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
