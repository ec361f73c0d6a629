"""Drawing in proportion to weights that keep changing.

Each node is the sum of 16 below it, made anew whenever one of them changes, so that no error builds
up. numba and numpy add in the same order, and so draw the same leaves.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows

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
        self._levels: list[Floats] = []
        count = size
        while count > _TOP:
            count = -(-count // _BRANCHES)
            self._levels.append(np.zeros(count * _BRANCHES))
        self._levels.append(np.zeros(count))
        self.leaves = self._levels[0][:size]
        self._stale: list[Rows] = []

    def set(self, leaves: Rows, weights: Floats | float) -> None:
        """Change weights. The last stays, of several for one leaf."""
        self._stale.append(leaves)
        self.leaves[leaves] = weights
        self._add_up()

    def _add_up(self) -> None:
        while self._stale:  # more than one only after an interrupt
            changed = self._stale[-1]
            for start in range(0, len(changed), _BLOCK):
                nodes = changed[start : start + _BLOCK]
                for below, level in zip(self._levels, self._levels[1:], strict=False):
                    nodes = nodes // _BRANCHES
                    kernels()[0](below.reshape(-1, _BRANCHES), level, nodes)
            self._stale.pop()

    def draw(self, rng: np.random.Generator, count: int) -> Rows | None:
        """`count` leaves, none of weight 0, or None if all are."""
        self._add_up()
        sums = self._levels[-1].cumsum()
        if not sums[-1]:
            return None
        targets = np.minimum(rng.random(count) * sums[-1], np.nextafter(sums[-1], 0))
        nodes: Rows = sums.searchsorted(targets, "right")
        targets -= sums.take(nodes - 1) * (nodes > 0)
        for level in self._levels[-2::-1]:
            kernels()[1](level.reshape(-1, _BRANCHES), nodes, targets)
        return nodes


def _sum_arrays(below: Floats, level: Floats, nodes: Rows) -> None:
    sums = below.take(nodes, 0).T.copy()
    while len(sums) > 1:
        sums = sums[: len(sums) // 2] + sums[len(sums) // 2 :]
    level[nodes] = sums[0]


def _descend_arrays(level: Floats, nodes: Rows, targets: Floats) -> None:
    """Move each node to its first child whose running sum passes the target, and rebase that.

    Rounding may leave a target at its node's whole sum. It then takes the last child with weight.
    """
    sums = level.take(nodes, 0).cumsum(1)
    np.minimum(targets, np.nextafter(sums[:, -1], 0), out=targets)
    children = (sums > targets[:, None]).argmax(1)
    targets -= sums.take(np.arange(-1, sums.size - 1, _BRANCHES) + children) * (children > 0)
    nodes *= _BRANCHES
    nodes += children


def _sum_loop(below: Floats, level: Floats, nodes: Rows) -> None:
    for node in nodes:
        x = below[node]
        a, b = (x[0] + x[8]) + (x[4] + x[12]), (x[2] + x[10]) + (x[6] + x[14])
        c, d = (x[1] + x[9]) + (x[5] + x[13]), (x[3] + x[11]) + (x[7] + x[15])
        level[node] = (a + b) + (c + d)


def _descend_loop(level: Floats, nodes: Rows, targets: Floats) -> None:
    for i in range(len(nodes)):  # apart, so that these reads of far memory overlap
        total = 0.0
        for child in range(_BRANCHES):
            total += level[nodes[i], child]
        if targets[i] >= total:
            targets[i] = np.nextafter(total, 0.0)
    for i in range(len(nodes)):
        total, before, passed = 0.0, 0.0, 0
        for child in range(_BRANCHES):
            total += level[nodes[i], child]
            before = max(before, total * (total <= targets[i]))
            passed += total <= targets[i]
        nodes[i], targets[i] = nodes[i] * _BRANCHES + passed, targets[i] - before


IN_NUMPY = _sum_arrays, _descend_arrays


@functools.cache
def kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What sums nodes, and what descends a level: compiled, if numba is installed."""
    try:
        from garage_batches.targets.backends.numba import compiled
    except ImportError:
        return IN_NUMPY
    return compiled(_sum_loop), compiled(_descend_loop)
