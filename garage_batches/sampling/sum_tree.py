"""Drawing in proportion to weights that keep changing.

Each node is the sum of 16 below it, made anew whenever one of them changes, so that no error builds
up. numba and numpy add in the same order, and so draw the same leaves.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of

Floats = NDArray[np.float64]

_BRANCHES = 16
# A level of at most so many nodes is searched whole, which is quicker than going through more.
_TOP = 4096
_BLOCK = 1 << 16


class SumTree:
    """`size` weights, which are 0 at first.

    Attributes:
        leaves: The weights, to be read only.
    """

    def __init__(self, size: int) -> None:
        sizes, count = [], size
        while count > _TOP:
            count = -(-count // _BRANCHES)
            sizes.append(count * _BRANCHES)
        self._starts = offsets_of([*sizes, count])  # of each level, from the leaves up
        self._nodes = np.zeros(self._starts[-1])
        self.leaves = self._nodes[:size]
        self._stale: list[Rows] = []

    def set(self, leaves: Rows, weights: Floats | float) -> None:
        """Change weights. The last stays, of several for one leaf."""
        self._stale.append(leaves)
        self.leaves[leaves] = weights
        self._add_up()

    def _add_up(self) -> None:
        while self._stale:  # more than one only after an interrupt
            kernels()[0](self._nodes, self._starts, self._stale[-1])
            self._stale.pop()

    def draw(self, rng: np.random.Generator, count: int) -> Rows | None:
        """`count` leaves, none of weight 0, or None if all are."""
        self._add_up()
        leaves = np.empty(count, np.int64)
        return (
            leaves if kernels()[1](self._nodes, self._starts, rng.random(count), leaves) else None
        )


def _add_up_arrays(nodes: Floats, starts: Rows, leaves: Rows) -> None:
    """Make the sums above these leaves anew."""
    levels = [nodes[start:stop] for start, stop in itertools.pairwise(starts.tolist())]
    for start in range(0, len(leaves), _BLOCK):
        changed = leaves[start : start + _BLOCK]
        for below, level in itertools.pairwise(levels):
            changed = changed // _BRANCHES
            sums = below.reshape(-1, _BRANCHES).take(changed, 0).T.copy()
            while len(sums) > 1:
                sums = sums[: len(sums) // 2] + sums[len(sums) // 2 :]
            level[changed] = sums[0]


def _draw_arrays(nodes: Floats, starts: Rows, uniforms: Floats, found: Rows) -> bool:
    """Find the leaf at which the running sum passes each share of the total, if that is not 0.

    Rounding may leave a target at its node's whole sum. It then takes the last child with weight.
    """
    *levels, top = [nodes[start:stop] for start, stop in itertools.pairwise(starts.tolist())]
    sums = top.cumsum()
    if not sums[-1]:
        return False
    targets = np.minimum(uniforms * sums[-1], np.nextafter(sums[-1], 0))
    found[:] = sums.searchsorted(targets, "right")
    targets -= sums.take(found - 1) * (found > 0)
    for level in reversed(levels):
        sums = level.reshape(-1, _BRANCHES).take(found, 0).cumsum(1)
        np.minimum(targets, np.nextafter(sums[:, -1], 0), out=targets)
        children = (sums > targets[:, None]).argmax(1)
        targets -= sums.take(np.arange(-1, sums.size - 1, _BRANCHES) + children) * (children > 0)
        found *= _BRANCHES
        found += children
    return True


def _add_up_loop(nodes: Floats, starts: Rows, leaves: Rows) -> None:
    changed = leaves.copy()
    for level in range(len(starts) - 2):
        for i in range(len(changed)):
            changed[i] //= _BRANCHES
            x = nodes[starts[level] + changed[i] * _BRANCHES :]
            a, b = (x[0] + x[8]) + (x[4] + x[12]), (x[2] + x[10]) + (x[6] + x[14])
            c, d = (x[1] + x[9]) + (x[5] + x[13]), (x[3] + x[11]) + (x[7] + x[15])
            nodes[starts[level + 1] + changed[i]] = (a + b) + (c + d)


def _draw_loop(nodes: Floats, starts: Rows, uniforms: Floats, found: Rows) -> bool:
    """Each inner loop is over the draws, which do not wait for each other, and has no branch."""
    count, size = len(found), starts[-1] - starts[-2]
    sums = np.zeros(size + 1)
    sums[1:] = nodes[starts[-2] :].cumsum()
    if not sums[-1]:
        return False
    targets = np.minimum(uniforms * sums[-1], np.nextafter(sums[-1], 0.0))
    found[:] = 0
    while size > 1:  # a binary search for the last sum that is not above the target
        half = size // 2
        for i in range(count):
            found[i] += half * (sums[found[i] + half] <= targets[i])
        size -= half
    targets -= sums[found]
    running = np.zeros((_BRANCHES + 1, count))
    for level in range(len(starts) - 3, -1, -1):
        found *= _BRANCHES
        for child in range(_BRANCHES):
            for i in range(count):
                running[child + 1, i] = running[child, i] + nodes[starts[level] + found[i] + child]
        for i in range(count):
            if targets[i] >= running[_BRANCHES, i]:
                targets[i] = np.nextafter(running[_BRANCHES, i], 0.0)
        for child in range(1, _BRANCHES):
            for i in range(count):
                found[i] += running[child, i] <= targets[i]
        for i in range(count):
            targets[i] -= running[found[i] % _BRANCHES, i]
    return True


IN_NUMPY = _add_up_arrays, _draw_arrays


@functools.cache
def kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What sums nodes, and what draws leaves: compiled, if numba is installed."""
    try:
        from garage_batches.targets.backends.numba import compiled
    except ImportError:
        return IN_NUMPY
    return compiled(_add_up_loop), compiled(_draw_loop)
