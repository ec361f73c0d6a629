"""The page that `show` draws: a heading, slots for frames, and curves. Sizes are in pixels."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.cli.episode import Curves, Episode
from garage_batches.cli.terminal import shortened
from garage_batches.core.errors import require

WIDTH, LEFT, RIGHT, GAP = 1280, 72, 1200, 4
LINE = 22

_DPI, _INK, _FAINT = 100, "#222222", "#777777"
# Users' text is never taken for TeX, whatever their own settings for matplotlib are.
_STYLE = {"text.parse_math": False, "font.size": 9, "text.color": _INK}
_MAX_ENTRIES, _MAX_LABELS, _MAX_POINTS = 64, 10, 4000


class Box(NamedTuple):
    """A rectangle, from the top left."""

    x: int
    y: int
    width: int
    height: int


class Sheet:
    """A page that grows downwards, and is then rendered once.

    Attributes:
        y: Where the next thing goes.
        panels: Where the curves are.
    """

    def __init__(self, title: str, episode: Episode) -> None:
        self._episode, self.y = episode, 14
        self._texts: list[tuple[int, int, str, dict[str, Any]]] = []
        self.panels: list[Box] = []
        self.write(LEFT, f"{title}: {episode.facts}", size=12, weight="bold")
        self.y += LINE + 6
        task = shortened(episode.task, 1000)
        for line in textwrap.wrap(task, 115, max_lines=3, placeholder=" ..."):
            self.write(LEFT, line, size=11, style="italic")
            self.y += LINE
        self.y += 4

    def write(self, x: int, text: str, **style: Any) -> None:
        """Put text on the current line."""
        self._texts.append((x, self.y, text, style))

    def render(
        self, span: tuple[float, float], marks: Sequence[int], height: int
    ) -> NDArray[np.uint8]:
        """Add a panel of this height for each array, over a span of steps, and give the pixels."""
        for _ in self._episode.curves:
            self.panels.append(Box(LEFT, self.y + LINE + 2, RIGHT - LEFT, height))
            self.y += height + LINE + 8
        total = (self.y + 44) // 2 * 2
        with (
            require("matplotlib.style", "plot").context(["default", _STYLE]),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            figure = require("matplotlib.figure", "plot").Figure((WIDTH / _DPI, total / _DPI), _DPI)
            for x, y, text, style in self._texts:
                figure.text(x / WIDTH, 1 - y / total, text, va="top", **style)
            for box, curves in zip(self.panels, self._episode.curves, strict=True):
                left, bottom = box.x / WIDTH, 1 - (box.y + box.height) / total
                axes = figure.add_axes((left, bottom, box.width / WIDTH, box.height / total))
                _draw(axes, self._episode.steps, curves)
                for step in marks:
                    axes.axvline(step, color="#DDDDDD", linewidth=0.8, zorder=0)
                _label_steps(axes, span, self._episode.steps, last=box == self.panels[-1])
            canvas = require("matplotlib.backends.backend_agg", "plot").FigureCanvasAgg(figure)
            canvas.draw()
        pixels = np.array(canvas.buffer_rgba())[..., :3]
        return pixels[: len(pixels) // 2 * 2].copy()  # inches may round to an odd height


def paste(page: NDArray[np.uint8], box: Box, frame: NDArray[np.uint8]) -> None:
    """Scale a frame into its slot, inside a thin border. A small one keeps its square pixels."""
    library = require("PIL.Image", "plot")
    method = library.NEAREST if box.width >= 2 * frame.shape[1] else library.BILINEAR
    inner = (max(box.width - 2, 1), max(box.height - 2, 1))
    scaled = library.fromarray(np.ascontiguousarray(frame)).resize(inner, method)
    page[box.y : box.y + box.height, box.x : box.x + box.width] = 200
    page[box.y + 1 : box.y + 1 + inner[1], box.x + 1 : box.x + 1 + inner[0]] = scaled


def _draw(axes: Any, steps: NDArray[np.int64], curves: Curves) -> None:
    count, whole = curves.values.shape[1], curves.values.dtype.kind != "f"
    values = curves.values[:, :_MAX_ENTRIES].astype(float)
    unseen = ~(np.abs(values) < 1e300)
    values[unseen] = np.nan
    name = shortened(curves.name, 100)
    if count > _MAX_LABELS:
        name += f" ({'first 64 of ' * (count > _MAX_ENTRIES)}{count:,} entries)"
    if unseen.any():
        name += " (red: not finite)"
        at = steps[unseen.any(1)]
        at = at[:: 1 + len(at) // _MAX_POINTS]
        axes.vlines(at, 0, 1, "#E00000", transform=axes.get_xaxis_transform(), linewidth=0.8)
    style = {"drawstyle": "steps-mid" if whole else "default", "marker": "." * (len(steps) < 40)}
    lines = axes.plot(*_thinned(steps, values), linewidth=1.2 if count < 5 else 0.9, **style)
    if 1 < count <= _MAX_LABELS:
        layout = {"ncols": 1 + (count > 5), "handlelength": 0.8, "columnspacing": 0.6}
        layout |= {"handletextpad": 0.3, "borderaxespad": 0, "labelspacing": 0.3}
        labels = map(str, range(count))
        axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, **layout)
    if curves.name == "rewards":
        axes.axhline(0, color="#DDDDDD", linewidth=0.8, zorder=0)
    axes.set_title(name, loc="left", size=10, pad=4)
    axes.yaxis.get_major_locator().set_params(nbins=5, integer=whole, min_n_ticks=1 + (not whole))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value + 0:.5g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_FAINT)
    axes.tick_params(color=_FAINT)


def _thinned(steps: NDArray[np.int64], values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of many steps, the least and greatest value of each few, so that no spike is lost."""
    if len(steps) <= _MAX_POINTS:
        return steps, values
    starts = np.arange(0, len(steps), math.ceil(2 * len(steps) / _MAX_POINTS))
    extremes = np.stack([f.reduceat(values, starts) for f in (np.fmin, np.fmax)], 1)
    return steps[starts].repeat(2), extremes.reshape(-1, values.shape[1])


def _label_steps(axes: Any, span: tuple[float, float], steps: Any, *, last: bool) -> None:
    axes.set_xlim(span)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.set_xticks(
        [x for x in axes.get_xticks() if max(span[0], 0) <= x <= min(span[1], steps[-1] + 1)]
    )
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
    axes.tick_params(labelbottom=last)
    axes.set_xlabel("Step" if last else "")
