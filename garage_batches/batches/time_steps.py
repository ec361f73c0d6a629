"""Independent transitions."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import Batch
from garage_batches.batches.fields import batch_type
from garage_batches.batches.lists import read_dicts, step_arguments, without_unknown
from garage_batches.core.arguments import type_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest
from garage_batches.core.schema import DISCOUNT, contents, declare, stored
from garage_batches.core.step_type import StepType
from garage_batches.core.types import ActT, ArrayT, Device, FloatDtype, Infos, ObsT, Tensor
from garage_batches.core.unknown import FINALS
from garage_batches.core.validate import Sizes


@batch_type
class TimeStepBatch(Batch[ObsT, ActT, ArrayT]):
    """N transitions, in any order. `len`, indexing and `split()` count steps.

    The constructor checks every row and takes ownership of the arrays, which become read-only.

    Attributes:
        env_spec: The spaces that the data fits.
        observations: [N, ...], or a dict or tuple of such arrays, as the space says.
        actions: [N, ...], likewise.
        rewards: [N, *reward_shape] real numbers.
        next_observations: [N, ...], the observation after each action.
        step_types: [N] `StepType` values. Bool `terminals=` may be given instead: true is
            TERMINAL and false is MID.
        env_infos: A dict, which may nest, of [N, ...] arrays.
        agent_infos: Likewise.
        episode_infos: Likewise, one row per step.
        discounts: [N], or None. If present, a step's target is
            `rewards + discounts * V(next_observations)`.
    """

    next_observations: ObsT = declare("step", "observation")
    episode_infos: Infos = declare("step", "infos")
    discounts: ArrayT | None = declare("step", DISCOUNT, default=None)

    _unit = "step"
    _anchor = "rewards"
    _gates: ClassVar[Mapping[str, str]] = {**Batch._gates, "next_observations": FINALS}

    if TYPE_CHECKING:  # at run time, the constructor takes whatever the schema declares

        def __init__(
            self,
            *,
            env_spec: EnvSpec,
            observations: ObsT,
            actions: ActT,
            rewards: NDArray[Any],
            next_observations: ObsT,
            step_types: NDArray[Any] | None = None,
            terminals: NDArray[np.bool_] | None = None,
            env_infos: Infos | None = None,
            agent_infos: Infos | None = None,
            episode_infos: Infos | None = None,
            discounts: NDArray[Any] | None = None,
        ) -> None: ...

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "TimeStepBatch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...

    @classmethod
    def _sizes(cls, fields: dict[str, Nest]) -> Sizes:
        return {"step": fields["rewards"].shape[:1] or (1,)}

    @classmethod
    def _complete(cls, fields: dict[str, Nest]) -> None:
        if fields["step_types"] is None:
            fields["step_types"] = StepType.from_flags(fields["terminals"], False, False)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | ({"unknown": self._unknown} if self._unknown else {})

    @staticmethod
    def from_episode_batch(batch: Batch[ObsT, ActT, ArrayT]) -> "TimeStepBatch[ObsT, ActT, ArrayT]":
        """garage's name for `batch.to_time_steps()`."""
        if not hasattr(batch, "to_time_steps"):
            raise TypeError(f"from_episode_batch() needs a batch, but got a {type_of(batch)}.")
        return batch.to_time_steps()

    from_trajectory_batch = from_episode_batch

    def to_time_steps(self) -> Self:
        """The same steps."""
        return self[:]

    @classmethod
    def from_time_step_list(cls, env_spec: EnvSpec, dicts: Iterable[Mapping[str, Any]]) -> Self:
        """Join dicts keyed by field name, each of any batch size. The arrays are copied.

        Rewards, next observations or step types that are left out are unknown.
        """
        return read_dicts(cls, env_spec, dicts, "step", step_arguments)

    def to_time_step_list(self) -> list[dict[str, Any]]:
        """One dict per step, keyed by field name. Each array keeps a leading axis of 1.

        What is unknown is left out.
        """
        present = [name for name, nest in contents(self).items() if nest is not None]
        return [
            without_unknown({name: stored(step)[name] for name in present}, self._unknown)
            for step in self.split()
        ]
