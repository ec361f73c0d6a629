"""The ids of a mixture's draw, which say whose steps they name.

Every source counts its ids from 0, so a mixture puts its source's tag in the high bits of each.
Beside a `Prioritized`, it inverts the other members' ids, which makes them negative.
"""

import itertools

import numpy as np

from garage_batches.core.arrays import Rows

_SHIFT = 48
_STEP = (1 << _SHIFT) - 1
NO_BUFFER = 1
"""The tag of every source that cannot be written to. A sampler's own ids have the tag 0."""
_TAGS = itertools.cycle(range(NO_BUFFER + 1, 1 << 63 - _SHIFT))


def new_tag() -> int:
    """A tag for a buffer."""
    return next(_TAGS)


def tagged(ids: Rows, tag: int) -> Rows:
    """A source's own ids, as a mixture gives them."""
    return ids | tag << _SHIFT


def untagged(ids: Rows) -> Rows:
    """A `Prioritized`'s ids as its source counts them. Those of other members stay negative."""
    return np.where(ids < 0, ids, ids & _STEP)


def own_ids(ids: Rows, tag: int) -> Rows:
    """Ids as the buffer with this tag counts them, with -1 for those of other sources."""
    upright = np.maximum(ids, ~ids)
    is_own = (upright >> _SHIFT == tag) | (ids >> _SHIFT == 0)
    return np.where(is_own, upright & _STEP, -1)
