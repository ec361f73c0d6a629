"""What an environment's observations and actions look like."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar, overload

import attrs
import numpy as np
from gymnasium import Env, RewardWrapper, Wrapper
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper
from numpy.typing import NDArray

from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.spaces import Leaf, leaf_specs, reward_leaf, space_kind, with_text_spaces
from garage_batches.core.types import ActT, ObsT, Parametrized, Tensor

_T = TypeVar("_T")
SpecObsT = TypeVar("SpecObsT")
SpecActT = TypeVar("SpecActT")

MAX_REWARD_AXES, MAX_REWARDS = 8, 1 << 16
"""The most axes and the most numbers in one step's reward."""

_CLIPPERS = {"ClipReward", "MOClipReward"}

Environment: TypeAlias = Env[ObsT, ActT] | VectorEnv[ObsT, ActT, Any]
"""A single or a vector environment, by the types of its observations and actions."""

# A batch holds arrays, dicts and tuples as the environment's own types, and the rest as arrays.
# The two groups do not overlap, so that a type checker finds only one overload for each.
NestedObsT = TypeVar("NestedObsT", bound=NDArray[Any] | Mapping[Any, Any] | tuple[Any, ...])
NestedActT = TypeVar("NestedActT", bound=NDArray[Any] | Mapping[Any, Any] | tuple[Any, ...])
BareObsT = TypeVar("BareObsT", bound="float | str | np.generic | list[Any] | Tensor")
BareActT = TypeVar("BareActT", bound="float | str | np.generic | list[Any] | Tensor")


def episode_limit(limit: float | None) -> int | None:
    """A time limit as a positive integer, or None if there is none."""
    if limit is None or limit == math.inf:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or limit < 1 or limit % 1:
        raise BatchError(
            f"max_episode_length must be a positive integer or None, but is {limit!r}.",
            "max_episode_length",
        )
    return int(limit)


def _reward_shape(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (None,)
    if not all(isinstance(n, numbers.Integral) and type(n) is not bool and n > 0 for n in sizes):
        fault = "be a tuple of positive integers, such as (2,)"
    elif len(sizes) > MAX_REWARD_AXES or math.prod(map(int, sizes)) > MAX_REWARDS:
        fault = f"have at most {MAX_REWARD_AXES} axes and {MAX_REWARDS:,} entries"
    else:
        return tuple(map(int, sizes))
    raise BatchError(f"reward_shape must {fault}, but is {shape!r:.80}.", "reward_shape")


@attrs.frozen(unsafe_hash=False)
class EnvSpec(Parametrized, Generic[ObsT, ActT]):
    """The spaces that a batch must fit. Frozen, hashable, and compared by what it admits.

    The spaces are read once, here, so changing one afterwards does not change the spec. To a
    type checker, `EnvSpec[ObsT, ActT]` gives the types of a batch's observations and actions.

    Attributes:
        observation_space: A Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or Tuple space,
            from gymnasium, akro or old gym. Any other space of strings becomes Text.
        action_space: Likewise.
        max_episode_length: The time limit, if there is one. It sets the width of padded arrays;
            longer episodes are accepted.
        strict_bounds: Refuse values outside a float Box, instead of warning about them.
        reward_shape: The shape of one step's reward: `()` for a number, `(K,)` for K objectives,
            costs or agents.
    """

    observation_space: Any = attrs.field(eq=False, converter=with_text_spaces)
    action_space: Any = attrs.field(eq=False, converter=with_text_spaces)
    max_episode_length: int | None = attrs.field(default=None, converter=episode_limit)
    strict_bounds: bool = attrs.field(default=False, kw_only=True, converter=bool)
    reward_shape: tuple[int, ...] = attrs.field(default=(), kw_only=True, converter=_reward_shape)
    _observation_leaves: Nest = attrs.field(init=False, repr=False)
    _action_leaves: Nest = attrs.field(init=False, repr=False)
    _reward_leaf: Leaf = attrs.field(init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        for role in ("observation", "action"):
            specs = leaf_specs(getattr(self, f"{role}_space"), f"{role}_space")
            object.__setattr__(self, f"_{role}_leaves", specs)
        object.__setattr__(self, "_reward_leaf", reward_leaf(self.reward_shape))

    def __getstate__(self) -> dict[str, Any]:
        names = attrs.fields_dict(EnvSpec).keys() - {"_reward_leaf"}
        return {name: getattr(self, name) for name in sorted(names)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        shape = state.get("reward_shape", ())  # which releases before 0.3 do not store
        values = {**state, "reward_shape": shape, "_reward_leaf": reward_leaf(shape)}
        for name in attrs.fields_dict(EnvSpec):
            object.__setattr__(self, name, values[name])

    def __hash__(self) -> int:
        specs = frozenset(leaves((self._observation_leaves, self._action_leaves)))
        return hash((specs, self.max_episode_length, self.reward_shape))

    @overload
    @classmethod
    def from_env(cls, env: Env[NestedObsT, NestedActT]) -> "EnvSpec[NestedObsT, NestedActT]": ...
    @overload
    @classmethod
    def from_env(cls, env: Env[NestedObsT, BareActT]) -> "EnvSpec[NestedObsT, NDArray[Any]]": ...
    @overload
    @classmethod
    def from_env(cls, env: Env[BareObsT, NestedActT]) -> "EnvSpec[NDArray[Any], NestedActT]": ...
    @overload
    @classmethod
    def from_env(cls, env: Env[BareObsT, BareActT]) -> "EnvSpec[NDArray[Any], NDArray[Any]]": ...
    @overload
    @classmethod
    def from_env(
        cls, env: VectorEnv[NestedObsT, NestedActT, _T]
    ) -> "EnvSpec[NestedObsT, NestedActT]": ...
    @overload  # With `object`, mypy would find the overloads above ambiguous.
    @classmethod
    def from_env(cls, env: _T) -> "EnvSpec[Any, Any]": ...
    @classmethod
    def from_env(cls, env: Any) -> "EnvSpec[Any, Any]":
        """Read the spec of a single environment, or of one member of a vector environment.

        It also takes garage's environments and specs. Of nested time limits, the least counts.
        `reward_shape` is that of the outermost `single_reward_space` or `reward_space`, if that
        is a Box. It is `()` under a reward wrapper that has neither, unless that only clips.
        """
        prefix = "single_" if hasattr(env, "single_observation_space") else ""
        if not hasattr(env, f"{prefix}observation_space"):
            raise TypeError(f"from_env() needs an environment, but got a {type(env).__name__}.")
        return cls(
            getattr(env, f"{prefix}observation_space"),
            getattr(env, f"{prefix}action_space"),
            _time_limit(env),
            reward_shape=_shape_of_rewards(env),
        )


def not_a_spec(value: object) -> str:
    """Why `value` cannot be an `env_spec` argument, and what to pass instead."""
    cls = type(value)
    name = f"{cls.__module__}.{cls.__name__}" if cls.__name__ == "EnvSpec" else cls.__name__
    message = f"env_spec must be an EnvSpec, but is of type {name}."
    if hasattr(value, "observation_space"):
        message += (
            " garage_batches.EnvSpec.from_env() makes one from a gymnasium or garage environment,"
            " or from garage's own EnvSpec."
        )
    return message


def require_spec(env_spec: object) -> None:
    """Refuse an argument that is not an `EnvSpec`."""
    if not isinstance(env_spec, EnvSpec):
        raise TypeError(not_a_spec(env_spec))


def _shape_of_rewards(env: Any) -> tuple[int, ...]:
    classes = {cls.__name__ for cls in type(env).__mro__}
    if "LinearReward" in classes:  # MO-Gymnasium's, which has no space of its own
        return ()
    for name in ("single_reward_space", "reward_space"):
        if (space := getattr(env, name, None)) is not None:
            return tuple(space.shape) if space_kind(space) == "Box" else ()
    if isinstance(env, (RewardWrapper, VectorRewardWrapper)) and not classes & _CLIPPERS:
        return ()  # by gymnasium's contract, it gives a number
    if isinstance(env, (Wrapper, VectorWrapper)):
        return _shape_of_rewards(env.env)
    return env.reward_shape if isinstance(env, EnvSpec) else ()


def _time_limit(env: Any) -> Any:
    if hasattr(env, "single_observation_space") and hasattr(env.unwrapped, "call"):
        limits = _limits_of_members(env.unwrapped)
        return None if None in limits else max(limits)
    if limit := _limit_of_wrappers(env):
        return limit
    spec = getattr(env, "spec", env)
    if hasattr(spec, "max_episode_length"):  # garage's
        return spec.max_episode_length
    # make_vec leaves a native vector environment's own limit among the spec's arguments.
    usual = getattr(spec, "max_episode_steps", None)
    return getattr(spec, "kwargs", {}).get("max_episode_steps", usual)


def layers_of(env: Any) -> list[Any]:
    """A single environment's wrappers, from the outermost, and then the environment itself."""
    return [env, *layers_of(env.env)] if isinstance(env, Wrapper) else [env]


def _limit_of_wrappers(env: Any) -> Any:
    limits = (getattr(layer, "_max_episode_steps", None) for layer in layers_of(env))
    return min(filter(None, limits), default=None)


def _limits_of_members(vector: Any) -> list[Any]:
    if hasattr(vector, "envs"):
        return list(map(_limit_of_wrappers, vector.envs))
    # Not the members' specs: those of wrappers may not pickle, which kills a worker process.
    if not all(vector.call("has_wrapper_attr", "_max_episode_steps")):
        return [None]
    limits = list(vector.get_attr("_max_episode_steps"))
    for i, description in enumerate(vector.call("__str__")):
        if description.count("TimeLimit<") > 1:  # a worker tells only the outermost limit
            with contextlib.closing(vector.env_fns[i]()) as twin:
                limits[i] = _limit_of_wrappers(twin)
    return limits
