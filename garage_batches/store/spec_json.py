"""An `EnvSpec` as JSON, and back. What does not parse raises one of `MALFORMED`."""

import json
import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH
from garage_batches.core.spaces import MAX_ENTRIES, space_kind

# gymnasium 1.1 checks its arguments with assertions.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AssertionError, RecursionError)

_NUMBERS = {np.dtype(code).name for code in "?bBhHiIqQefdg"}


def expect(value: Any, *kinds: type) -> Any:
    """`value`, if it is of one of these types. Integers must be sizes, so not negative."""
    if type(value) not in kinds or (kinds == (int,) and value < 0):
        wanted = "a size" if kinds == (int,) else " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{value!r:.60} stands where {wanted} belongs")
    return value


def members(node: Any, depth: int) -> dict[str | int, Any]:
    """A JSON list of [key, value] pairs as a dict, in their order."""
    if depth >= MAX_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
    found = {expect(key, str, int): sub for key, sub in expect(node, list)}
    if len(found) != len(node):
        raise ValueError("a key is repeated")
    return found


def pairs(nest: Any) -> list[tuple[Any, Any]]:
    """The [key, value] pairs of a dict, or of a tuple by position."""
    found = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return [(key.item() if isinstance(key, np.generic) else key, sub) for key, sub in found]


def spec_to_json(env_spec: EnvSpec) -> dict[str, Any]:
    """The spec as strict JSON values. One that would not come back equal is refused."""
    try:
        node: dict[str, Any] = {
            "observation_space": _space_to_json(env_spec.observation_space),
            "action_space": _space_to_json(env_spec.action_space),
            "max_episode_length": env_spec.max_episode_length,
            "strict_bounds": env_spec.strict_bounds,
        }
        if env_spec.reward_shape:
            node["reward_shape"] = list(env_spec.reward_shape)
        if difference := spec_difference(env_spec, spec_from_json(json.loads(json.dumps(node)))):
            raise ValueError(f"a space was changed after the spec was made: {difference}")
    except MALFORMED as error:
        raise StorageError(
            f"This env_spec cannot be stored: {error}. Dict keys must be strings or integers."
        ) from error
    return node


def spec_from_json(node: Any) -> EnvSpec:
    """The spec that `spec_to_json` wrote, with gymnasium's spaces."""
    sizes: list[int] = []
    return EnvSpec(
        _space_from_json(node["observation_space"], sizes, 0),
        _space_from_json(node["action_space"], sizes, 0),
        expect(node["max_episode_length"], int, type(None)),
        strict_bounds=expect(node["strict_bounds"], bool),
        reward_shape=expect(node.get("reward_shape", []), list),
    )


def _space_to_json(space: Any) -> dict[str, Any]:
    kind = space_kind(space)
    node: dict[str, Any] = {"type": kind}
    if kind in ("Dict", "Tuple"):
        return node | {"members": [[key, _space_to_json(sub)] for key, sub in pairs(space.spaces)]}
    if kind == "Text":
        node |= {"min_length": space.min_length, "max_length": space.max_length}
        return node | {"charset": "".join(space.character_list)}
    if kind == "MultiBinary":
        return node | {"n": np.asarray(space.n).tolist()}
    node |= {"dtype": np.dtype(space.dtype).name, "shape": [int(n) for n in space.shape]}
    if kind == "Box":
        return node | {"low": _numbers_to_json(space.low), "high": _numbers_to_json(space.high)}
    n = space.n if kind == "Discrete" else space.nvec
    return node | {"n": _numbers_to_json(n), "start": _numbers_to_json(getattr(space, "start", 0))}


def _numbers_to_json(x: Any) -> Any:
    flat = np.ravel(x)
    uniform = flat.size and (flat == flat[0]).all()
    numbers = [
        number if isinstance(number, (int, float)) and math.isfinite(number) else str(number)
        for number in (flat[:1] if uniform else flat).tolist()
    ]
    return numbers[0] if uniform else numbers


def _space_from_json(node: Any, sizes: list[int], depth: int) -> Any:
    kind = node["type"]
    if kind in ("Dict", "Tuple"):
        found = members(node["members"], depth).items()
        subs = [(key, _space_from_json(sub, sizes, depth + 1)) for key, sub in found]
        return spaces.Dict(subs) if kind == "Dict" else spaces.Tuple([sub for _, sub in subs])  # type: ignore[arg-type]
    if kind == "Text":
        low, high = (expect(node[name], int) for name in ("min_length", "max_length"))
        return spaces.Text(high, min_length=low, charset=expect(node["charset"], str))
    shape = node["n" if kind == "MultiBinary" else "shape"]
    shape = tuple(expect(n, int) for n in (shape if type(shape) is list else [shape]))
    sizes[:] = [sum(sizes) + math.prod(shape)]
    if sizes[0] > MAX_ENTRIES:
        raise ValueError(f"the spaces have more than the limit of {MAX_ENTRIES:,} entries")
    if kind == "MultiBinary":
        return spaces.MultiBinary(node["n"])
    if node["dtype"] not in _NUMBERS:
        raise ValueError(f"{node['dtype']!r:.60} is not a number type")
    dtype = np.dtype(node["dtype"])
    if kind == "Box":
        low, high = (_numbers_from_json(node[name], shape, dtype) for name in ("low", "high"))
        return spaces.Box(low, high, shape, dtype.type)
    n, start = (_numbers_from_json(node[name], shape, dtype) for name in ("n", "start"))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(n, dtype.type, start=start)
    if kind != "Discrete" or shape:
        raise ValueError(f"{kind!r:.60} of shape {shape} is not a kind of space")
    space: Any = spaces.Discrete(n.item(), start=start.item())
    space.dtype, space.n, space.start = dtype, n[()], start[()]  # gymnasium 1.1 takes no dtype
    return space


def _numbers_from_json(node: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(all="raise", under="ignore"):
        numbers = [
            dtype.type(expect(number, int, float, bool, str))
            for number in (node if type(node) is list else [node])
        ]
    x = np.array(numbers, dtype)
    return x.reshape(shape) if type(node) is list else np.full(shape, x[0])
