"""What everything that draws at random shares."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.indexing import resolve
from garage_batches.core.arguments import positive
from garage_batches.core.arrays import Rows, to_host, uniform
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest
from garage_batches.core.schema import trusted
from garage_batches.core.transfer import hand_over, resolve_device
from garage_batches.core.types import Device, Index, Parametrized, Seed

B = TypeVar("B", covariant=True)
T = TypeVar("T")


class Seeded(Parametrized):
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
    _cumulative: NDArray[np.float64] | None = None
    """The running sum of the items' chances, which ends at exactly 1, or None if all are equal."""

    def __init__(self, seed: Seed, device: Device | None) -> None:
        self._rng = np.random.default_rng(seed)
        self._device = None if device is None else resolve_device(device)

    def _gather(self, items: Rows, device: Any = None) -> B:
        """These items: as tensors on `device`, else on the sampler's, else on the source's."""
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

    def __getitem__(self, key: Index) -> B:
        """Select by integer, slice, indices or mask, in the source's order. Nothing is drawn."""
        items = resolve(key, self._count)
        if isinstance(items, slice):
            return self._gather(np.arange(items.start, items.stop))
        return self._gather(to_host(items))


def gathered(cls: type[T], env_spec: EnvSpec, fields: Mapping[str, Nest], device: Any) -> T:
    """A batch of newly gathered fields, as tensors on `device` unless that is None."""
    if device is None:
        return trusted(cls, env_spec, fields)
    return hand_over(cls, env_spec, fields, device)


def cumulative_chances(weights: NDArray[Any], count: int) -> NDArray[np.float64]:
    """The running sum of a weight for each of `count` steps, scaled to end at exactly 1."""
    if weights.shape != (count,):
        raise ValueError(f"weights has shape {weights.shape}, but the source has {count} steps.")
    if not (fit := np.isfinite(weights) & (weights >= 0)).all():
        row = int(fit.argmin())
        raise ValueError(
            f"weights has {weights[row]} at row {row}, but must be finite and not negative."
        )
    if not weights.any():
        raise ValueError("weights are all zero, so no step can be drawn.")
    sums: NDArray[np.float64] = np.cumsum(weights.astype(np.float64) / weights.max())
    sums /= sums[-1]
    return sums
