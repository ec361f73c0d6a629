"""Telling from the lengths of episodes that a time limit was recorded as a termination."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def piled_up(lengths: NDArray[Any], terminated: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The terminated runs of the greatest length, if they are more than chance would give.

    They are if they are all the terminations, a tenth of them, or twenty times as many as at the
    lengths just below. Episodes of one step are a bandit's, which has no time limit.
    """
    length = int(lengths.max(initial=0))
    runs: NDArray[np.bool_] = terminated & (lengths == length)
    count, total, width = int(runs.sum()), int(terminated.sum()), length // 10 + 1
    below = int((terminated & (lengths >= length - width)).sum()) - count
    enough = min(total, max(3, total / 10), 20 * (below + 1) / width)
    return runs & (length > 1 and count >= max(enough, 2))
