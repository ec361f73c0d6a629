"""The picture that `info --plot` draws."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.audit.statistics import ENDINGS, Statistics
from garage_batches.cli.terminal import WrongCall
from garage_batches.core.errors import require
from garage_batches.core.run_index import Ending
from garage_batches.files.staging import staging
from garage_batches.files.writing import write_file

# One for each ending, told apart with any kind of colour vision.
_COLOURS = ("#D55E00", "#0072B2", "#999999", "#CC79A7")
_MAX_DOTS = 20_000
_MAX_ROWS = 6


def new_figure(path: Path) -> Any:
    """A figure that can be saved as `path`, so that a wrong name fails before any reading."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(12, 4), layout="constrained")
    if _kind(path) not in figure.canvas.get_supported_filetypes():
        raise WrongCall(
            f"--plot needs the name of a picture, such as .png or .svg, not {path.name}."
        )
    return figure


def plot(figure: Any, statistics: Statistics, title: str, path: Path) -> None:
    """Draw the returns and lengths by ending, and the returns in the order of the episodes.

    Each of the first few components of a vector reward has a row.
    """
    components = list(statistics.components.items())
    rows = figure.subplots(min(len(components), _MAX_ROWS), 3, squeeze=False)
    figure.set_figheight(1 + 3 * len(rows))
    groups = {name: statistics.endings == end for name, end in ENDINGS.items()}
    if (unknown := statistics.endings >= Ending.COMPLETE).any():
        groups["unknown"] = unknown
    colours = _COLOURS[: len(groups)]

    def histogram(axes: Any, x: Any, name: str) -> None:
        among = np.abs(x) < 1e300
        parts = [x[runs & among] for runs in groups.values()]
        axes.hist(parts, _bins(x[among]), stacked=True, color=colours)
        axes.set(xlabel=name, ylabel="Episodes")
        axes.yaxis.get_major_locator().set_params(integer=True)

    for (returns, _, order), (entry, x) in zip(rows, components, strict=False):
        histogram(returns, x, name := f"Return {entry}".strip())
        for mask, colour in zip(groups.values(), colours, strict=True):
            runs = np.flatnonzero(mask & (np.abs(x) < 1e300))[:: 1 + len(x) // _MAX_DOTS]
            order.plot(runs, x[runs], ".", color=colour, markersize=5)
        order.set(xlabel="Episode", ylabel=name)
        order.xaxis.get_major_locator().set_params(integer=True)
    histogram(rows[0, 1], statistics.lengths, "Length in steps")
    for axes in rows.flat:
        axes.spines[["top", "right"]].set_visible(False)
    for axes in rows[1:, 1]:
        axes.remove()
    labels = [f"{name.replace('_', ' ')}: {mask.sum():,}" for name, mask in groups.items()]
    style = {"loc": "outside lower center", "ncols": 4, "frameon": False, "markerscale": 2.5}
    figure.legend(rows[0, 2].lines, labels, **style)
    sizes = f"{len(statistics.lengths):,} episodes, {statistics.lengths.sum():,} steps"
    if len(components) > len(rows):
        sizes += f", the first {len(rows)} of {len(components):,} rewards"
    figure.suptitle(f"{title}: {sizes}", parse_math=False)
    figure.savefig(drawn := io.BytesIO(), format=_kind(path), dpi=120)
    with staging(path, folder=False) as staged:
        write_file(staged, [drawn.getbuffer()])


def _kind(path: Path) -> str:
    return path.suffix[1:].lower()


def _bins(x: Any) -> Any:
    """About 30 bins. Those for whole numbers each cover equally many."""
    low, high = (float(x.min()), float(x.max())) if len(x) else (0.0, 0.0)
    margin = 1e-6 * max(abs(low), abs(high), 1e-6)
    if (x % 1).any() or margin > 1:
        return np.linspace(low - margin, high + margin, 31)
    width = (high - low) // 30 + 1
    return np.arange(low - 0.5 - width, high + 2 * width, width)
