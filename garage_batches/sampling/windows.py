"""Drawing masked windows, for sequence models and action chunks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import attrs
import numpy as np

from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.core.arguments import choose, is_integer, positive
from garage_batches.core.arrays import Rows, is_tensor, to_device, to_host
from garage_batches.core.errors import DataWarning, warn
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Window
from garage_batches.core.schema import schema
from garage_batches.core.table import RunSource, overwrite, runs_of
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Device, ObsT, Seed, Tensor
from garage_batches.sampling.sampler import Sampler, gathered

MAX_OFFSET = 1_000_000
"""The most steps in a window, and the furthest that one may lie from the anchor."""

_FIELDS = [field.name for field in schema(WindowBatch) if field.name != "valids"]


class WindowSampler(Sampler[WindowBatch[ObsT, ActT, ArrayT]]):
    """Draws windows of steps that never leave their run, as `WindowBatch`es.

    A window is placed by its anchor, the step at offset 0. Every window is equally likely,
    whatever the length of its run.

    Args:
        source: A run batch, a `Dataset`, or a segment (its valid steps, which are copied once).
        length: Gather every field at the anchor and the `length - 1` steps after it.
        offsets: In place of `length`, the steps to gather for each field by name, counted from
            the anchor: `{"observations": [-1, 0], "actions": range(16)}`.
        padding: None draws only windows that lie inside a run, with a `DataWarning` if a run is
            too short for any. "zero" and "repeat" anchor one at every step, and fill what lies
            outside the run with zeros or with the run's nearest step.
        seed: An integer, or a `np.random.Generator` to draw from.
        device: Where samples arrive, as tensors. By default they are on the source's device.
    """

    @overload
    def __init__(
        self,
        source: RunSource[ObsT, ActT, ArrayT] | SegmentBatch[ObsT, ActT, ArrayT],
        length: int | None = None,
        *,
        offsets: Mapping[str, Sequence[int] | ArrayLike] | None = None,
        padding: Literal["zero", "repeat"] | None = None,
        seed: Seed = None,
        device: None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "WindowSampler[Any, Any, Tensor]",
        source: RunSource[Any, Any, Any] | SegmentBatch[Any, Any, Any],
        length: int | None = None,
        *,
        offsets: Mapping[str, Sequence[int] | ArrayLike] | None = None,
        padding: Literal["zero", "repeat"] | None = None,
        seed: Seed = None,
        device: Device,
    ) -> None: ...
    def __init__(
        self,
        source: RunSource[Any, Any, Any] | SegmentBatch[Any, Any, Any],
        length: int | None = None,
        *,
        offsets: Mapping[str, Sequence[int] | ArrayLike] | None = None,
        padding: Literal["zero", "repeat"] | None = None,
        seed: Seed = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(seed, device)
        choose("padding", padding, None, "zero", "repeat")
        self._groups, self._padding = _groups(length, offsets), padding
        self._source = runs_of(source, "WindowSampler")
        index = self._source._table.index
        if not index.num_steps:
            raise ValueError("The source is empty, so there are no windows to sample.")
        reach = np.concatenate([[0], *(steps for steps, _ in self._groups)])
        back, ahead = (0, 0) if padding else (-int(reach.min()), int(reach.max()))
        _report_short_runs(index.lengths, back + ahead + 1)
        # The steps that can anchor a window are runs too, each inside its own.
        counts = np.maximum(index.lengths - back - ahead, 0)
        inner = attrs.evolve(index, firsts=index.firsts + back, lengths=counts)
        self._anchors = index if padding else inner
        self._count = len(self._anchors.run_of_step)

    def _gather(self, items: Rows, device: Any = None) -> WindowBatch[ObsT, ActT, ArrayT]:
        table, device = self._source._table, device or self._device
        runs, anchors = (x[:, None] for x in self._anchors.locate(items))
        fields: dict[str, Nest] = dict.fromkeys(_FIELDS) | {"valids": {}}
        for offsets, names in self._groups:
            positions = anchors + offsets
            if self._padding:
                window = table.index.clip(runs, positions)
            else:
                window = Window(runs, positions, np.zeros(positions.shape, bool))
            group = table.take([name for name in names if name in table.steps], window.rows)
            if "next_observations" in names:
                group["next_observations"] = table.next_observations(runs, window.rows)
            if "episode_infos" in names:
                group["episode_infos"] = table.episode_infos(runs, positions.shape)
            valid = np.logical_not(window.overhang)
            if self._padding == "zero":
                overwrite(group, window, np.flatnonzero(~valid))
            fields |= group
            # Tensors can be written to, so each field then has a mask of its own.
            shared = device is None and table.device is None
            for name in names:
                fields["valids"][name] = valid if shared else to_device(valid.copy(), table.device)
        return gathered(WindowBatch, table.env_spec, fields, device)


def _groups(length: Any, offsets: Any) -> list[tuple[Rows, list[str]]]:
    """Each distinct list of offsets, with the fields that are gathered at it."""
    if (length is None) == (offsets is None):
        raise ValueError("WindowSampler takes either length or offsets, and not both.")
    if length is not None:
        if positive("length", length) > MAX_OFFSET:
            raise ValueError(f"length is {length}, but the limit is {MAX_OFFSET}.")
        return [(np.arange(length, dtype=np.int64), _FIELDS)]
    if not isinstance(offsets, Mapping) or not offsets:
        raise ValueError(f"offsets must be a dict from fields to steps, but is {offsets!r:.80}.")
    groups: dict[bytes, tuple[Rows, list[str]]] = {}
    for name, given in offsets.items():
        if name not in _FIELDS:
            raise ValueError(f"offsets names {name!r}, but the fields are {', '.join(_FIELDS)}.")
        steps = _steps(name, given)
        groups.setdefault(steps.tobytes(), (steps, []))[1].append(name)
    return list(groups.values())


def _steps(name: str, given: Any) -> Rows:
    given = to_host(given) if is_tensor(given) else given
    steps = list(itertools.islice(given, MAX_OFFSET + 1)) if np.iterable(given) else []
    fitting = (is_integer(k) and abs(int(k)) <= MAX_OFFSET for k in steps)
    if not (0 < len(steps) <= MAX_OFFSET and all(fitting)):
        raise ValueError(
            f"offsets[{name!r}] must list from 1 to {MAX_OFFSET} integers, none further than that "
            f"from 0, but is {given!r:.80}."
        )
    return np.array(steps, np.int64)


def _report_short_runs(lengths: Rows, span: int) -> None:
    short = lengths < span
    remedy = "With padding='zero' or 'repeat', every step has a window."
    if short.all():
        raise ValueError(
            f"The window spans {span} steps, but the longest run has {lengths.max()}. {remedy}"
        )
    if short.any():
        warn(
            f"{short.sum()} of {len(short)} runs (the first is run {short.argmax()}) are shorter "
            f"than the window of {span} steps, so their {lengths[short].sum()} steps are left out. "
            f"{remedy}",
            DataWarning,
        )
