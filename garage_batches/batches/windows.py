"""Windows of consecutive steps, as sequence models take them."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from garage_batches.batches.concatenate import RefusesInstance, check_alike
from garage_batches.batches.fields import StepFields, batch_type, derived
from garage_batches.batches.indexing import resolve
from garage_batches.batches.summary import unknown_clause
from garage_batches.batches.window_edits import evolve_windows
from garage_batches.core.arrays import Array, device_of, take_rows, zeros
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.layout import join, join_arrays
from garage_batches.core.nest import Nest, leaves, map_leaves, map_with_paths, member
from garage_batches.core.schema import BITS, Field, contents, declare, schema, trusted
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.types import (
    ActT,
    ArrayT,
    Device,
    FloatDtype,
    Index,
    Infos,
    NestLike,
    ObsT,
    Tensor,
)
from garage_batches.core.unknown import ENDINGS, KNOWN, require_known

PADDINGS = {"zero": 1, "repeat": 2}
"""What a window's `_padding` is for each kind. It is 0 for none, or if that was not recorded."""


@batch_type
class WindowBatch(StepFields[ObsT, ActT, ArrayT]):
    """B windows from a `WindowSampler`, each within one run. `len` and indexing count windows.

    K is the sampler's `length`, or the number of that field's offsets. A field that `offsets` did
    not name is None.

    Attributes:
        env_spec: The source's spec. Zero padding may lie outside its spaces.
        observations: [B, K, ...] observations.
        actions: [B, K, ...] actions.
        rewards: [B, K, *reward_shape] rewards.
        next_observations: [B, K, ...]. At a run's last step, its final observation.
        step_types: [B, K] `StepType` values.
        env_infos: A dict of [B, K, ...] arrays.
        agent_infos: Likewise, with whatever `with_agent_infos` attached.
        episode_infos: Likewise: the run's own row, at each step.
        valids: For each gathered field by name, [B, K] bools that are false at padding, and at a
            final observation that is missing. A field with offsets by key has a dict of them.
    """

    next_observations: ObsT = declare("step", "observation")
    episode_infos: Infos = declare("step", "infos")
    valids: dict[str, ArrayT] = declare("step", "infos")
    # [B, 1], since a repeated step of zeros looks just like zero padding. None without padding.
    _padding: ArrayT | None = declare("step", BITS, default=None)

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("A WindowBatch comes from a WindowSampler and cannot be constructed.")

    @derived
    def terminals(self) -> ArrayT:
        """True where an episode terminated, and never at padding. None if `step_types` is.

        Runs also end by being cut, so for `gb.functional` take `truncated` from `valids`.
        """
        if self._omits("step_types"):
            return None  # type: ignore[return-value]
        require_known(self._unknown, "terminals", ENDINGS)
        real: Array = self.valids["step_types"]
        terminals: ArrayT = real & (self.step_types == TERMINAL)
        return terminals

    def _omits(self, name: str) -> bool:
        return name not in self.valids

    @property
    def _mask(self) -> Array:
        """An array that every window batch has, whichever fields were gathered."""
        return next(leaves(self.valids))[1]

    @property
    def _device(self) -> Any:
        return device_of(self._mask)

    @classmethod
    def concatenate(cls, *batches: Self, fill_missing: bool = False) -> Self:
        """Join windows of one spec and the same fields and widths, as other batches are joined."""
        check_alike(cls, batches, lambda batch: batch._mask)
        first = batches[0]
        for index, batch in enumerate(batches):
            if _widths(batch) != _widths(first):
                raise BatchError(
                    f"Batch 0 has windows of {_widths(first)}, but batch {index} of "
                    f"{_widths(batch)}."
                )
        parts = [contents(batch) for batch in batches if len(batch)] or [contents(first)]
        fields = join_windows(parts, first.env_spec, fill_missing)
        return trusted(cls, first.env_spec, fields, KNOWN.union(*(x.unknown for x in batches)))

    if not TYPE_CHECKING:
        concatenate = RefusesInstance(concatenate.__func__)

    def evolve(self, **changes: EnvSpec | NestLike | None) -> Self:
        """New windows with some fields replaced by [B, K, ...] arrays, or dropped by None.

        Keys, shapes and dtypes may change. Unless `env_spec` is given, a new array gets the widest
        Box of its dtype, and one that is kept or renamed keeps its space. Masks follow their
        arrays; for other steps, give them by field as `valids`. New `observations` need
        `next_observations` too, if those were gathered.
        """
        evolved: Self = evolve_windows(self, changes)
        return evolved

    def __len__(self) -> int:
        return len(self._mask)

    def __getitem__(self, key: Index) -> Self:
        """Select by integer, slice, indices or mask. The result is always a batch."""
        fields = take_rows(contents(self), resolve(key, len(self)))
        return trusted(type(self), self.env_spec, fields, self._unknown)

    def __repr__(self) -> str:
        widths = ", ".join(f"{name} {width}" for name, width in _widths(self).items())
        return f"WindowBatch({len(self)} windows; steps: {widths}{unknown_clause(self)})"

    if TYPE_CHECKING:

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "WindowBatch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...


def _widths(batch: WindowBatch[Any, Any, Any]) -> dict[str, int]:
    return {place(str(name), tuple(path)): x.shape[1] for (name, *path), x in leaves(batch.valids)}


def join_windows(
    parts: Sequence[Mapping[str, Nest]], env_spec: EnvSpec, fill_missing: bool
) -> dict[str, Nest]:
    """The fields of windows that were gathered at the same widths, one after another."""
    masks = [part["valids"] for part in parts]

    def join_member(field: Field, path: KeyPath, mask: Array) -> Nest:
        name, specs, where = field.name, field.specs(env_spec), (field.name, *path)
        members = [member(part, where) for part in parts]
        if specs is not None:
            return join(members, (), place(name, path), member(specs, path))
        if not isinstance(members[0], dict):  # one info, named by its key
            return join_arrays(members, None, place(name, path))
        sizes, device = [tuple(member(x, where).shape) for x in masks], device_of(mask)
        return join(members, sizes, place(name, path), fill_missing=fill_missing, device=device)

    fields = {
        field.name: map_with_paths(functools.partial(join_member, field), masks[0][field.name])
        if field.name in masks[0] and parts[0][field.name] is not None
        else None
        for field in schema(WindowBatch)
    }
    kinds = [part.get("_padding") for part in parts]
    if given := [x for x in kinds if x is not None]:
        sizes = (len(next(leaves(mask))[1]) for mask in masks)
        kinds = [
            zeros((n, 1), given[0]) if x is None else x for x, n in zip(kinds, sizes, strict=True)
        ]
        fields["_padding"] = join_arrays(kinds, None, "padding")
    return fields | {"valids": map_leaves(lambda *xs: join_arrays(xs, None, "valids"), *masks)}
