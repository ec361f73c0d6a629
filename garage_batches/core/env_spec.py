"""What an environment's observations and actions look like."""

import math
import numbers
import types
from typing import TYPE_CHECKING, Any, Generic, Self

import attrs

from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.spaces import leaf_specs
from garage_batches.core.types import ActT, ObsT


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


@attrs.frozen(unsafe_hash=False)
class EnvSpec(Generic[ObsT, ActT]):
    """The spaces that a batch must fit. Frozen, hashable, and compared by what it admits.

    The spaces are read once, here, so changing one afterwards does not change the spec. To a
    type checker, `EnvSpec[ObsT, ActT]` gives the types of a batch's observations and actions.

    Attributes:
        observation_space: A Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or Tuple space,
            from gymnasium, akro or old gym.
        action_space: Likewise.
        max_episode_length: The time limit, if there is one. It sets the width of padded arrays;
            longer episodes are accepted.
        strict_bounds: Refuse values outside a float Box, instead of warning about them.
    """

    observation_space: Any = attrs.field(eq=False)
    action_space: Any = attrs.field(eq=False)
    max_episode_length: int | None = attrs.field(default=None, converter=episode_limit)
    strict_bounds: bool = attrs.field(default=False, kw_only=True, converter=bool)
    _observation_leaves: Nest = attrs.field(init=False, repr=False)
    _action_leaves: Nest = attrs.field(init=False, repr=False)

    if not TYPE_CHECKING:  # lets `EnvSpec[Obs]` leave out the second parameter
        __class_getitem__ = classmethod(types.GenericAlias)

    def __attrs_post_init__(self) -> None:
        for role in ("observation", "action"):
            specs = leaf_specs(getattr(self, f"{role}_space"), f"{role}_space")
            object.__setattr__(self, f"_{role}_leaves", specs)

    def __hash__(self) -> int:
        specs = frozenset(leaves((self._observation_leaves, self._action_leaves)))
        return hash((specs, self.max_episode_length))

    @classmethod
    def from_env(cls, env: Any) -> Self:
        """Read the spec of a single environment, or of one member of a vector environment."""
        prefix = "single_" if hasattr(env, "single_observation_space") else ""
        if not hasattr(env, f"{prefix}observation_space"):
            raise TypeError(f"from_env() needs an environment, but got a {type(env).__name__}.")
        return cls(
            getattr(env, f"{prefix}observation_space"),
            getattr(env, f"{prefix}action_space"),
            _time_limit(env),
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


def _time_limit(env: Any) -> Any:
    declared = "_max_episode_steps"  # by a TimeLimit wrapper, whether or not the env is registered
    if hasattr(env, "single_observation_space") and hasattr(env.unwrapped, "call"):
        # Not the members' specs: those of wrappers may not pickle, which kills a worker process.
        members = env.unwrapped
        limited = all(members.call("has_wrapper_attr", declared))
        return max(members.get_attr(declared)) if limited else None
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(declared):
        return env.get_wrapper_attr(declared)
    spec = getattr(env, "spec", None)
    # make_vec leaves a native vector environment's own limit among the spec's arguments.
    usual = getattr(spec, "max_episode_steps", None)
    return getattr(spec, "kwargs", {}).get("max_episode_steps", usual)
