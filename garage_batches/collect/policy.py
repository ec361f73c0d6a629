"""What a policy takes and returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from garage_batches.core.nest import EMPTY

Policy: TypeAlias = Callable[[Any], object]
"""Takes what an environment returns as its observation, and gives an action or a `PolicyStep`."""


class PolicyStep(NamedTuple):
    """An action, and what the policy wants kept with it.

    Attributes:
        action: Numbers, arrays or tensors, nested as the action space is.
        info: Becomes `agent_infos`. For a vector environment each value has a row per environment,
            or is a tuple of such arrays.
    """

    action: Any
    info: Mapping[str, Any] = EMPTY


def split_step(step: Any) -> tuple[Any, Mapping[str, Any]]:
    """The action and the info of a `PolicyStep` or of a bare action."""
    if not isinstance(step, PolicyStep):
        return step, EMPTY
    check_info(step.info)
    return step


def check_info(info: object) -> None:
    """Refuse an agent's info that is not a dict."""
    if not (info is None or isinstance(info, Mapping)):
        raise TypeError(f"The agent's info must be a dict, but is of type {type(info).__name__}.")


def reset_of(policy: Policy, num_envs: int) -> Callable[[Any], object] | None:
    """The policy's `reset` method, if it has one, as a function of a mask."""
    reset: Any = getattr(policy, "reset", None)
    if not callable(reset):
        return None
    try:
        inspect.signature(reset).bind("mask")
    except ValueError:  # a compiled method, which does not say what it takes
        pass
    except TypeError:
        if num_envs == 1:
            return lambda mask: reset()
        raise TypeError(
            f"The policy's reset() must take a mask, which says which of the {num_envs} "
            "environments begin an episode: they do not all begin together. If the policy keeps "
            "no state, pass lambda observations: policy(observations)."
        ) from None
    return reset  # type: ignore[no-any-return]
