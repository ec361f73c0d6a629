"""Drawing masked windows, for sequence models and action chunks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, Union, overload

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.windows import PADDINGS, WindowBatch
from garage_batches.core.arguments import choose, is_integer, positive
from garage_batches.core.arrays import Array, Rows, is_tensor, take_fields, to_device, to_host
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import DataWarning, KeyPath, place, warn
from garage_batches.core.nest import MAX_DEPTH, Nest, leaves, map_leaves, map_with_paths, member
from garage_batches.core.run_index import Window
from garage_batches.core.schema import schema
from garage_batches.core.table import Table, overwrite
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Device, ObsT, Seed, Tensor
from garage_batches.core.unknown import BOUNDARIES, FINALS, Flag, Unknown, require_known
from garage_batches.sampling.live import Runs
from garage_batches.sampling.sampler import Fields, Shapes, StepSampler
from garage_batches.sampling.sources import Margins

MAX_OFFSET = 1_000_000
"""The most steps in a window, and the furthest that one may lie from the anchor."""

_FIELDS = {
    field.name: field for field in schema(WindowBatch) if field.name not in ("valids", "_padding")
}

Offsets: TypeAlias = Union[Sequence[int], ArrayLike, Mapping[Any, "Offsets"]]  # noqa: UP007
"""Steps counted from a window's anchor, or a dict of them by key."""


class WindowSampler(StepSampler[WindowBatch[ObsT, ActT, ArrayT]]):
    """Draws windows of steps that never leave their run, as `WindowBatch`es.

    A window is placed by its anchor, the step at offset 0. Every window is equally likely,
    whatever the length of its run.

    Args:
        source: A run batch, a `Dataset`, a `TrajectoryBuffer` (as it is at each draw), or a segment
            (its valid steps, which are copied once).
        length: Gather every field at the anchor and the `length - 1` steps after it.
        offsets: In place of `length`, the steps to gather for each field by name, counted from
            the anchor: `{"observations": [-1, 0], "actions": range(16)}`. For a Dict or infos,
            a dict gives each key its own, and keys that it does not name are not read.
            Without padding, "observations" may reach a run's final one, unless it is missing.
        padding: None draws only windows that lie inside a run, with a `DataWarning` if a run is
            too short for any. "zero" and "repeat" anchor one at every step, and fill what lies
            outside the run with zeros or with the run's nearest step.
        max_padding: The most padded steps that a window may have before its run, and after it.
        weights: A finite, non-negative number for each step, in proportion to which the window
            anchored there is drawn. A segment also takes them as [N, T].
        seed: An integer, or a `np.random.Generator` to draw from.
        device: Where samples arrive, as tensors. By default they are on the source's device.
    """

    _batch_type = WindowBatch
    _reaches_final = False
    """Whether a window that ends with its run holds the final observation in `observations`."""

    @overload
    def __init__(
        self,
        source: Runs[ObsT, ActT, ArrayT],
        length: int | None = None,
        *,
        offsets: Mapping[str, Offsets] | None = None,
        padding: Literal["zero", "repeat"] | None = None,
        max_padding: tuple[int, int] | None = None,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "WindowSampler[Any, Any, Tensor]",
        source: Runs[Any, Any, Any],
        length: int | None = None,
        *,
        offsets: Mapping[str, Offsets] | None = None,
        padding: Literal["zero", "repeat"] | None = None,
        max_padding: tuple[int, int] | None = None,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: Device,
    ) -> None: ...
    def __init__(
        self,
        source: Runs[Any, Any, Any],
        length: int | None = None,
        *,
        offsets: Mapping[str, Offsets] | None = None,
        padding: Literal["zero", "repeat"] | None = None,
        max_padding: tuple[int, int] | None = None,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(seed, device)
        choose("padding", padding, None, "zero", "repeat")
        table = self._open(source, "WindowSampler")
        self._env_spec, self._padding = table.env_spec, padding
        self._offsets = _offsets(length, offsets, table, any_infos=self._is_live)
        groups: dict[bytes, tuple[Rows, list[KeyPath]]] = {}
        for path, steps in leaves(self._offsets):
            groups.setdefault(steps.tobytes(), (steps, []))[1].append(path)
        self._groups = list(groups.values())
        if not (self._is_live or table.index.num_steps):
            raise ValueError("The source is empty, so there are no windows to sample.")
        reach = np.concatenate([[0], *(steps for steps, _ in self._groups)])
        before, after = _most_padding(padding, max_padding)
        self._back, self._ahead = (
            max(-int(reach.min()) - before, 0),
            max(int(reach.max()) - after, 0),
        )
        others = [
            steps.max() for (name, *_), steps in leaves(self._offsets) if name != "observations"
        ]
        if padding is None and self._ahead > max([0, *others]):
            self._reaches_final, self._ahead = True, self._ahead - 1
        if not self._is_live:
            lengths = table.index.lengths - (table.index.missing_finals & self._reaches_final)
            _report_short_runs(lengths, self._back + self._ahead + 1, padding)
            self._items.count()  # which indexes the windows once, before any fork
        self._weigh(weights, source)

    def _admit(self, unknown: Unknown) -> Unknown:
        require_known(unknown, "A window", BOUNDARIES)
        return unknown

    def _follow(self, table: Table) -> None:
        _offsets(None, self._offsets, table)  # refuses the keys of infos that have not come

    @property
    def _margins(self) -> Margins:
        return Margins(self._back, self._ahead, needs_final=self._reaches_final)

    def _hold_finals(self, slots: Rows) -> NDArray[np.bool_]:
        """Whether the `observations` of the window in each slot reach a final one."""
        table, runs, rows = self._items.anchors(slots)
        at_end: NDArray[np.bool_] = rows + self._ahead == table.index.lasts.take(runs)
        return at_end & self._reaches_final

    def _shapes(self) -> Shapes:
        # Not from a gather, since a buffer may not have the infos yet.
        return window_shapes(self._env_spec, map_leaves(len, self._offsets))

    def _at(self, table: Table, runs: NDArray[Any], rows: Rows) -> Fields:
        runs, anchors = runs[:, None], rows[:, None]
        windows = []
        for offsets, paths in self._groups:
            positions = anchors + offsets
            if self._padding:
                windows.append((table.index.clip(runs, positions), paths))
            elif self._reaches_final and offsets.max() > self._ahead:  # so only of observations
                windows.append((table.following(runs, positions - 1), paths))
            else:
                windows.append((Window(runs, positions, np.zeros(positions.shape, bool)), paths))
        for window, paths in windows if table.is_remote else ():
            table.prefetch(window, paths)
        if table.has_frames and len(reads := _observation_reads(table, windows)) > 1:
            table = table.decoded(reads)
        values: dict[KeyPath, Nest] = {}
        masks: dict[KeyPath, Array] = {}
        for window, paths in windows:
            self._gather_window(table, window, paths, values, masks)
        fields = {**dict.fromkeys(_FIELDS), **self._nested(values), "valids": self._nested(masks)}
        kinds = None
        if self._padding:
            kinds = to_device(np.full(runs.shape, PADDINGS[self._padding], np.int8), table.device)
        return fields | {"_padding": kinds}

    def _nested(self, found: dict[KeyPath, Nest]) -> Fields:
        """What was gathered at each path, in a nest like that of the offsets."""

        def by_key(name: str, offsets: Nest) -> Nest:
            return map_with_paths(lambda path, _: found[name, *path], offsets)

        return {
            name: found[(name,)] if type(offsets) is np.ndarray else by_key(name, offsets)
            for name, offsets in self._offsets.items()
        }

    def _gather_window(
        self,
        table: Table,
        window: Window,
        paths: list[KeyPath],
        values: dict[KeyPath, Nest],
        masks: dict[KeyPath, Array],
    ) -> None:
        """Add what stands at these paths to `values`, and where it is valid to `masks`."""
        runs, rows, valid = window.runs, window.rows, np.logical_not(window.overhang)
        if self._reaches_final and not valid.all():
            for path in paths:
                values[path] = table.observations(window, path[1:])
                masks[path] = to_device(np.ones_like(valid), table.device)
            return
        columns: Any = {path: member(table.steps, path) for path in paths if path[0] in table.steps}
        gathered: dict[Any, Nest] = take_fields(columns, rows, table.device)
        for path in paths:
            mask = valid
            if path[0] == "next_observations":
                gathered[path] = table.next_observations(runs, rows, path[1:])
                if FINALS in self._unknown:
                    missing = table.index.unknown_bits.take(runs) & Flag.FINAL != 0
                    mask = valid & ~(missing & (rows == table.index.lasts.take(runs)))
            elif path[0] == "episode_infos":
                gathered[path] = table.episode_infos(runs, rows.shape, path[1:])
            # Tensors can be written to, so each field has a mask of its own.
            masks[path] = to_device(mask.copy(), table.device)
        if self._padding == "zero":
            overwrite(gathered, window, np.flatnonzero(~valid))
        values |= gathered


def window_shapes(env_spec: EnvSpec, widths: Nest) -> Shapes:
    """Those of windows that have so many steps, by field and perhaps by key."""
    shapes: Shapes = {}
    for (name, *keys), width in leaves(widths):
        where, specs = place(str(name), tuple(keys)), _FIELDS[str(name)].specs(env_spec)
        shapes[f"the window of {where}"] = (width,)
        for path, leaf in leaves(member(specs, tuple(keys))) if specs else ():
            shapes[place(where, path)] = (width, *leaf.shape)
    return shapes


def _observation_reads(
    table: Table, windows: list[tuple[Window, list[KeyPath]]]
) -> list[tuple[KeyPath, Rows]]:
    """The rows that these windows read of each member of the observations."""
    reads = []
    for window, paths in windows:
        for name, *keys in paths:
            if name == "observations":
                reads.append((tuple(keys), window.rows))
            elif name == "next_observations":
                reads.append((tuple(keys), table.following(window.runs, window.rows).rows))
    return reads


def _offsets(length: Any, offsets: Any, table: Table, any_infos: bool = False) -> dict[str, Nest]:
    """The steps to gather, by field and perhaps by key. With `any_infos`, those may yet come."""
    if (length is None) == (offsets is None):
        raise ValueError("WindowSampler takes either length or offsets, and not both.")
    if length is not None:
        if positive("length", length) > MAX_OFFSET:
            raise ValueError(f"length is {length}, but the limit is {MAX_OFFSET}.")
        return dict.fromkeys(_FIELDS, np.arange(length, dtype=np.int64))
    if not isinstance(offsets, Mapping) or not offsets:
        raise ValueError(f"offsets must be a dict from fields to steps, but is {offsets!r:.80}.")
    columns = {
        **table.steps,
        "next_observations": table.steps["observations"],
        "episode_infos": table.runs["episode_infos_by_episode"],
    }

    def by_key(given: Any, available: Nest, path: KeyPath) -> Nest:
        if not isinstance(given, Mapping):
            return _steps(place("offsets", path), given)
        if any_infos and str(path[0]).endswith("infos") and len(path) <= MAX_DEPTH:
            available = dict.fromkeys(given)
        keys = list(available) if isinstance(available, dict) else []
        if not given or not set(given) <= set(keys):
            odd = [key for key in given if key not in keys]
            raise ValueError(
                f"{place('offsets', path)} names {odd[0] if odd else 'no key'!r}, but "
                f"{place(str(path[0]), path[1:])} has "
                + (f"the keys {keys}." if keys else "no keys.")
            )
        return {
            key: by_key(given[key], available[key], (*path, key)) for key in keys if key in given
        }

    for name in offsets:
        if name not in _FIELDS:
            raise ValueError(f"offsets names {name!r}, but the fields are {', '.join(_FIELDS)}.")
    return {name: by_key(given, columns[name], (name,)) for name, given in offsets.items()}


def _most_padding(padding: str | None, max_padding: Any) -> tuple[int, int]:
    if max_padding is None:
        return (MAX_OFFSET, MAX_OFFSET) if padding else (0, 0)
    pair = list(max_padding) if isinstance(max_padding, (tuple, list)) else []
    if len(pair) != 2 or not all(is_integer(x) and x >= 0 for x in pair):
        raise ValueError(
            f"max_padding must be two integers of at least 0, the most padded steps before and "
            f"after, but is {max_padding!r:.80}."
        )
    if padding is None and any(pair):
        raise ValueError("max_padding needs padding='zero' or 'repeat'.")
    return int(pair[0]), int(pair[1])


def _steps(where: str, given: Any) -> Rows:
    given = to_host(given) if is_tensor(given) else given
    steps = list(itertools.islice(given, MAX_OFFSET + 1)) if np.iterable(given) else []
    fitting = (is_integer(k) and abs(int(k)) <= MAX_OFFSET for k in steps)
    if not (0 < len(steps) <= MAX_OFFSET and all(fitting)):
        raise ValueError(
            f"{where} must list from 1 to {MAX_OFFSET} integers, none further than that "
            f"from 0, but is {given!r:.80}."
        )
    return np.array(steps, np.int64)


def _report_short_runs(lengths: Rows, span: int, padding: str | None) -> None:
    short = lengths < span
    way = "Without max_padding" if padding else "With padding='zero' or 'repeat'"
    remedy = f"{way}, every step has a window."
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
