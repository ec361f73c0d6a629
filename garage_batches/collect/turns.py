"""Collectors and recorders that take turns on one environment."""

from typing import Any

import attrs

from garage_batches.collect.autoreset import Autoreset

_ATTRIBUTE = "_garage_batches_resets"


@attrs.define
class _Resets:
    """Kept on the innermost environment: how often its users have reset it, and which did last."""

    count: int = 0
    latest: Autoreset | None = None


class Turns:
    """Tells one user of an environment whether another has reset it.

    Users may wrap one another, so a reset within a user's own call does not count.
    """

    def __init__(self, env: Any, autoreset: Autoreset) -> None:
        self._env, self._autoreset = env.unwrapped, autoreset
        self._resets: _Resets = vars(self._env).setdefault(_ATTRIBUTE, _Resets())
        self._seen: int = self._resets.count

    @property
    def was_taken(self) -> bool:
        """Whether another user has reset the environment since `keep`."""
        return bool(self._seen != self._resets.count)

    def take(self) -> None:
        """Call before a reset with no mask."""
        # Looked up again, as some environments are made anew when they are unpickled.
        resets = self._resets = vars(self._env).setdefault(_ATTRIBUTE, self._resets)
        if resets.latest is not None:
            self._autoreset.follow(resets.latest)
        resets.count, resets.latest = resets.count + 1, self._autoreset

    def keep(self) -> None:
        """Call after one's own calls of the environment."""
        self._seen = self._resets.count
