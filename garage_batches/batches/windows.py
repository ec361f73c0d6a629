"""Windows of consecutive steps, as sequence models take them."""

from typing import Any, ClassVar, Self

import attrs

from garage_batches.batches.base import BatchBase
from garage_batches.batches.indexing import resolve
from garage_batches.core.arrays import is_tensor, take
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import first_difference
from garage_batches.core.nest import Nest
from garage_batches.core.schema import REWARD, STEP_TYPE, along, rebuild
from garage_batches.core.transfer import to_tensors


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class WindowBatch:
    """B windows from a `WindowSampler`, each within one run. `len` and indexing count windows.

    Each array is [B, K, ...], where K is the sampler's `length` or the number of that field's
    offsets. A field that `offsets` did not name is None.

    Attributes:
        env_spec: The source's spec. Zero padding may lie outside its spaces.
        observations: What each step was taken from.
        actions: What was done there.
        rewards: What that paid.
        next_observations: What it led to, which at a run's last step is its last observation.
        step_types: `StepType` values.
        env_infos: A dict of arrays.
        agent_infos: Likewise, with whatever `with_agent_infos` attached.
        episode_infos: Likewise: the run's own row, at each step.
        valids: For each gathered field by name, [B, K] bools that are false at padding.
    """

    env_spec: EnvSpec
    observations: Nest = attrs.field(metadata=along("step", "observation"))
    actions: Nest = attrs.field(metadata=along("step", "action"))
    rewards: Any = attrs.field(metadata=along("step", REWARD))
    next_observations: Nest = attrs.field(metadata=along("step", "observation"))
    step_types: Any = attrs.field(metadata=along("step", STEP_TYPE))
    env_infos: Nest = attrs.field(metadata=along("step", "infos"))
    agent_infos: Nest = attrs.field(metadata=along("step", "infos"))
    episode_infos: Nest = attrs.field(metadata=along("step", "infos"))
    valids: dict[str, Any] = attrs.field(metadata=along("step", "infos"))

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("A WindowBatch comes from a WindowSampler and cannot be constructed.")

    @property
    def _mask(self) -> Any:
        """An array that every window batch has, whichever fields were gathered."""
        return next(iter(self.valids.values()))

    def __len__(self) -> int:
        return len(self._mask)

    def __getitem__(self, key: Any) -> Self:
        """Select by integer, slice, indices or mask. The result is always a batch."""
        rows = resolve(key, len(self))
        return rebuild(self, lambda _, x: take(x, rows))

    def to(self, device: Any, *, dtype: Any = None, non_blocking: bool = False) -> Self:
        """The windows with tensor leaves on `device`. See `garage_batches.torch.to_torch`."""
        return to_tensors(self, device, dtype, non_blocking)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WindowBatch):
            return NotImplemented
        return is_tensor(self._mask) == is_tensor(other._mask) and not first_difference(self, other)

    def __repr__(self) -> str:
        widths = ", ".join(f"{name} {mask.shape[1]}" for name, mask in self.valids.items())
        return f"WindowBatch({len(self)} windows; steps: {widths})"

    __hash__ = None  # type: ignore[assignment]
    pin_memory: ClassVar[Any] = BatchBase.pin_memory
    __getstate__: ClassVar[Any] = BatchBase.__getstate__
    __setstate__: ClassVar[Any] = BatchBase.__setstate__
