"""What everything that draws at random shares."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from garage_batches.batches.indexing import resolve
from garage_batches.core.arguments import positive
from garage_batches.core.arrays import Rows, to_host

B = TypeVar("B", covariant=True)


def uniform(rng: np.random.Generator, stop: Any, count: int) -> Rows:
    """`count` integers from 0 to `stop - 1`. `stop` may have one entry for each."""
    # Faster than rng.integers. The product never rounds up to `stop`, and no integer's chance is
    # off by more than 2**-52.
    draws = rng.random(count)
    draws *= stop
    return draws.astype(np.int64)


class Seeded:
    """Something with a random stream of its own."""

    _rng: np.random.Generator

    def state_dict(self) -> dict[str, Any]:
        """The state of the random stream, and none of the data. JSON and `torch.save` take it."""
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where the stream stood at `state_dict()`."""
        self._rng.bit_generator.state = state["rng"]


class Sampler(Seeded, Generic[B]):
    """Numbered items, which `sample` draws at random and indexing gives in any order."""

    _count: int
    _cumulative: Any = None
    """The running sum of the items' chances, which ends at exactly 1, or None if all are equal."""

    def _gather(self, items: Rows) -> B:
        raise NotImplementedError

    def _draw(self, rng: np.random.Generator, count: int) -> Rows:
        if self._cumulative is None:
            return uniform(rng, self._count, count)
        items: Rows = self._cumulative.searchsorted(rng.random(count), side="right")
        return items

    def sample(self, batch_size: int) -> B:
        """Draw exactly `batch_size` items, independently and so with replacement."""
        return self._gather(self._draw(self._rng, positive("batch_size", batch_size)))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Any) -> B:
        """Select by integer, slice, indices or mask, in the source's order. Nothing is drawn."""
        items = resolve(key, self._count)
        if isinstance(items, slice):
            return self._gather(np.arange(items.start, items.stop))
        return self._gather(to_host(items))
