"""The seed that a collector gives to its environment's first reset."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.types import Seed

Seeds: TypeAlias = Seed | Sequence[int] | NDArray[np.integer[Any]]
"""One seed for all the environments, or a list with each one's own."""


def reset_seed(seed: Seeds, num_envs: int) -> Any:
    """The `seed` to pass to `env.reset`.

    A vector environment adds each member's index to an integer, so that nearby integers would
    share episodes. It therefore gets one that is drawn from the caller's.
    """
    if isinstance(seed, (Sequence, np.ndarray)):
        return _of_each(seed, num_envs)
    if isinstance(seed, (np.random.SeedSequence, np.random.Generator)):
        # Many environments take only 32 bits.
        return int(np.random.default_rng(seed).integers(2**32 - num_envs))
    if seed is None or num_envs == 1:
        return int(seed) if isinstance(seed, np.integer) else seed
    # Some that take a small integer keep it in a signed 32-bit one.
    return int(np.random.default_rng(seed).integers(2**31 - num_envs))


def _of_each(given: Any, num_envs: int) -> int | list[int]:
    seeds = list(given)
    if len(seeds) != num_envs or not all(isinstance(x, (int, np.integer)) for x in seeds):
        raise ValueError(
            f"A list of seeds must have an integer for each of the {num_envs} environments, but "
            f"seed is {given!r:.80}."
        )
    seeds = list(map(int, seeds))
    # To gymnasium the first of consecutive seeds means them all, and native ones take no list.
    return seeds[0] if seeds == list(range(seeds[0], seeds[0] + num_envs)) else seeds
