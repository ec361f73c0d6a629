"""Drawing masked windows, for sequence models and action chunks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.core.arguments import choose, is_integer, positive
from garage_batches.core.arrays import Rows, is_tensor, offsets_of, to_host
from garage_batches.core.errors import DataWarning, warn
from garage_batches.core.nest import Nest
from garage_batches.core.schema import schema, trusted
from garage_batches.core.table import RunSource
from garage_batches.core.types import Seed
from garage_batches.sampling.sampler import Sampler
from garage_batches.transforms.gather import Runs, Window, ordered, overwrite, owner_table

MAX_OFFSET = 1_000_000
"""The most steps in a window, and the furthest that one may lie from the anchor."""

_FIELDS = [field.name for field in schema(WindowBatch) if field.name != "valids"]


class WindowSampler(Sampler[WindowBatch]):
    """Draws windows of steps that never leave their run, as `WindowBatch`es.

    A window is placed by its anchor, the step at offset 0. Every window is equally likely,
    whatever the length of its run. Samples are where the source is.

    Args:
        source: A run batch, a `Dataset`, or a segment (its valid steps, which are copied once).
        length: Gather every field at the anchor and the `length - 1` steps after it.
        offsets: In place of `length`, the steps to gather for each field by name, counted from
            the anchor: `{"observations": [-1, 0], "actions": range(16)}`.
        padding: None draws only windows that lie inside a run, with a `DataWarning` if a run is
            too short for any. "zero" and "repeat" anchor one at every step, and fill what lies
            outside the run with zeros or with the run's nearest step.
        seed: An integer, or a `np.random.Generator` to draw from.
    """

    def __init__(
        self,
        source: RunSource | SegmentBatch[Any, Any, Any],
        length: int | None = None,
        *,
        offsets: Mapping[str, Sequence[int] | Rows] | None = None,
        padding: Literal["zero", "repeat"] | None = None,
        seed: Seed = None,
    ) -> None:
        choose("padding", padding, None, "zero", "repeat")
        self._groups = _groups(length, offsets)
        runs = self._runs = Runs(ordered(source, "WindowSampler"))
        if not runs.num_steps:
            raise ValueError("The source is empty, so there are no windows to sample.")
        self._padding, self._rng = padding, np.random.default_rng(seed)
        reach = np.concatenate([[0], *(steps for steps, _ in self._groups)])
        back, ahead = (0, 0) if padding else (-int(reach.min()), int(reach.max()))
        counts = np.maximum(runs.lengths - back - ahead, 0)
        _report_short_runs(runs.lengths, back + ahead + 1)
        starts = offsets_of(counts)
        self._count = starts.item(-1)
        self._run_of = runs.run_of if padding else owner_table(counts)
        self._to_anchor = runs.firsts + back - starts[:-1]

    def _gather(self, items: Rows) -> WindowBatch:
        runs = self._runs
        owners = self._run_of.take(items)[:, None]
        anchors = items[:, None] + self._to_anchor.take(owners)
        fields: dict[str, Nest] = dict.fromkeys(_FIELDS) | {"valids": {}}
        for steps, names in self._groups:
            positions = anchors + steps
            if self._padding:
                window = runs.clip(owners, positions)
            else:
                window = Window(owners, positions, np.zeros(positions.shape, bool))
            valid = np.logical_not(window.overhang)
            rows, mask = runs.placed(window.rows), runs.placed(valid)
            for name in names:
                if name == "next_observations":
                    fields[name] = runs.following(owners, window.rows)
                elif name == "episode_infos":
                    fields[name] = runs.episode_infos(owners, positions.shape)
                else:
                    fields[name] = runs.source._read_rows(name, rows)
                fields["valids"][name] = mask
            if self._padding == "zero":
                gathered = tuple(fields[name] for name in names)
                overwrite(gathered, window, np.flatnonzero(~valid))
        return trusted(WindowBatch, runs.env_spec, fields)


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
