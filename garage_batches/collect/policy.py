"""What a policy returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from garage_batches.core.nest import EMPTY


class PolicyStep(NamedTuple):
    """An action, and what the policy wants kept with it.

    Attributes:
        action: Numbers, arrays or tensors, nested as the action space is.
        info: Becomes `agent_infos`. For a vector environment each value has a row per environment.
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
