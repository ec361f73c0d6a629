"""Windows of consecutive steps, as sequence models take them."""

from typing import TYPE_CHECKING, Any, Self

from garage_batches.batches.fields import StepFields, batch_type
from garage_batches.batches.indexing import resolve
from garage_batches.core.arrays import Array, is_tensor, take_rows
from garage_batches.core.schema import contents, declare, trusted
from garage_batches.core.types import ActT, ArrayT, Device, FloatDtype, Index, Infos, ObsT, Tensor


@batch_type
class WindowBatch(StepFields[ObsT, ActT, ArrayT]):
    """B windows from a `WindowSampler`, each within one run. `len` and indexing count windows.

    K is the sampler's `length`, or the number of that field's offsets. A field that `offsets` did
    not name is None.

    Attributes:
        env_spec: The source's spec. Zero padding may lie outside its spaces.
        observations: [B, K, ...] observations.
        actions: [B, K, ...] actions.
        rewards: [B, K] rewards.
        next_observations: [B, K, ...]. At a run's last step, its final observation.
        step_types: [B, K] `StepType` values.
        env_infos: A dict of [B, K, ...] arrays.
        agent_infos: Likewise, with whatever `with_agent_infos` attached.
        episode_infos: Likewise: the run's own row, at each step.
        valids: For each gathered field by name, [B, K] bools that are false at padding.
    """

    next_observations: ObsT = declare("step", "observation")
    episode_infos: Infos = declare("step", "infos")
    valids: dict[str, ArrayT] = declare("step", "infos")

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("A WindowBatch comes from a WindowSampler and cannot be constructed.")

    @property
    def _mask(self) -> Array:
        """An array that every window batch has, whichever fields were gathered."""
        return next(iter(self.valids.values()))

    def __len__(self) -> int:
        return len(self._mask)

    def __getitem__(self, key: Index) -> Self:
        """Select by integer, slice, indices or mask. The result is always a batch."""
        fields = take_rows(contents(self), resolve(key, len(self)))
        return trusted(type(self), self.env_spec, fields)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, WindowBatch) and is_tensor(self._mask) != is_tensor(other._mask):
            return False
        return super().__eq__(other)

    def __repr__(self) -> str:
        masks: dict[str, Array] = self.valids
        widths = ", ".join(f"{name} {mask.shape[1]}" for name, mask in masks.items())
        return f"WindowBatch({len(self)} windows; steps: {widths})"

    if TYPE_CHECKING:

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "WindowBatch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...
