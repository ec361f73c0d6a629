"""One episode as `show` needs it: curves in memory, and cameras whose frames are still unread."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.cameras import frame_axes, is_picture
from garage_batches.audit.statistics import ENDINGS
from garage_batches.core.arrays import Rows, ranges, take
from garage_batches.core.columns import Column
from garage_batches.core.errors import place
from garage_batches.core.nest import Nest, leaves, member
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import Table
from garage_batches.core.unknown import REWARDS

_ENDING_NAMES = {ending: name.replace("_", " ") for name, ending in ENDINGS.items()}
_MOST_RETURNS = 6


class Camera:
    """An observation that can be drawn. Of a stack of frames it gives the last.

    Attributes:
        name: Its place in the observations.
        size: The height and width of a frame.
    """

    def __init__(self, name: str, leaf: Leaf, columns: tuple[Column, Column], rows: Rows) -> None:
        """`rows` has that of each step in the first column, then the final one in the second."""
        self.name, self._leaf, self._columns, self._rows = name, leaf, columns, rows
        self.size = tuple(leaf.shape[axis] for axis in frame_axes(leaf.shape))
        self._range: tuple[float, float] | None = None

    def frames(self, steps: Rows) -> NDArray[np.uint8]:
        """[N, H, W, 3] for ascending steps. The first call fixes black and white."""
        final = steps == len(self._rows) - 1
        parts = zip(self._columns, (steps[~final], steps[final]), strict=True)
        x = np.concatenate([take(column, self._rows[at]) for column, at in parts if len(at)])
        height, width = (1 + axis for axis in frame_axes(self._leaf.shape))
        x = np.moveaxis(x, (height, width), (1, 2))
        x = x[:, :, :, -1] if x.ndim == 5 else x.reshape(*x.shape[:3], -1)
        opaque = x.shape[3] == 4 and (x[..., 3] == x[..., 3].max()).all() and x[..., 3].any()
        x = x[..., :3] if opaque else x[..., -1 if x.shape[3] % 3 else -3 :]
        low, high = self._range = self._range or _range_of(x)
        if (low, high) != (0, 255) or x.dtype != np.uint8:
            with np.errstate(all="ignore"):
                x = np.nan_to_num((x - low) * (255 / (high - low))).clip(0, 255).round()
        return np.broadcast_to(x.astype(np.uint8), (*x.shape[:3], 3))


def _range_of(x: NDArray[Any]) -> tuple[float, float]:
    """Photographs keep their brightness. Depths, masks and symbols are stretched to be seen."""
    finite = x[np.isfinite(x)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if x.dtype == np.uint8:
        return 0.0, high if 0 < high <= 16 and x.shape[3] == 1 else 255.0
    if low >= 0 and high <= 255 and x.shape[3] == 3:
        return 0.0, 1.0 if high <= 1 else 255.0
    return low, high if high > low else low + 1


class Curves(NamedTuple):
    """The entries of one array, as [steps, entries]."""

    name: str
    values: NDArray[Any]


class Episode:
    """The runs of one stored episode, which are several only if it has gaps.

    Attributes:
        steps: Each step's number in the episode.
        has_final: Whether a real observation follows the last step. Cameras have it as one more.
        cameras: The observations that are pictures.
        curves: The other observations if there is no camera, the actions, and any rewards.
        facts: Its size, return and ending, in words.
        task: Its instructions, if it has any.
    """

    def __init__(self, table: Table, first_steps: Rows) -> None:
        index, spec = table.index, table.env_spec
        rows = ranges(index.firsts, index.lasts + 1)
        self.steps = ranges(first_steps, first_steps + index.lengths)
        self.has_final = not index.missing_finals[-1]
        seen, finals = table.steps["observations"], table.runs["last_observations"]
        self.cameras = [
            Camera(
                " / ".join(map(str, path)) or "observations",
                leaf,
                (member(seen, path), member(finals, path)),
                np.append(rows, index.run_rows[-1]),
            )
            for path, leaf in leaves(spec._observation_leaves)
            if is_picture(leaf)
        ]
        fields = ("actions",) if self.cameras else ("observations", "actions")
        self.curves = [found for name in fields for found in _curves(name, table.steps[name], rows)]
        rewards = take(table.steps["rewards"], rows)
        total = "unknown rewards" if REWARDS in index.unknown else "no reward"
        if rewards.any():
            self.curves.append(Curves("rewards", rewards.reshape(len(rows), -1).astype(float)))
            with np.errstate(all="ignore"):
                sums = [f"{x:,.6g}" for x in np.ravel(rewards.sum(0, dtype=float))]
            total = (
                f"return {' / '.join(sums[:_MOST_RETURNS])}{' / ...' * (len(sums) > _MOST_RETURNS)}"
            )
        size = f"{len(rows):,} step{'s' * (len(rows) != 1)}"
        ending = _ENDING_NAMES.get(index.endings[-1], "ending unknown")
        self.facts = f"{size}, {total}, {ending}"
        self.task = _task(table.runs.get("episode_infos_by_episode"), index.run_rows) or _task(
            table.steps.get("env_infos"), rows
        )


def _curves(field: str, columns: Nest, rows: Rows) -> Iterator[Curves]:
    for path, column in leaves(columns):
        if column.dtype.kind in "biuf" and all(column.shape):
            yield Curves(place(field, path), take(column, rows).reshape(len(rows), -1))


def _task(infos: Nest, rows: Rows) -> str:
    column: Nest = (infos or {}).get("task")
    if len(getattr(column, "shape", ())) != 1 or column.dtype.kind not in "UTO":
        return ""
    return "; ".join(dict.fromkeys(str(text) for text in take(column, rows).tolist() if text))
