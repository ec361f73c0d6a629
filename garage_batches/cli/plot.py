"""The picture that `info --plot` draws."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.audit.statistics import ENDINGS, Statistics
from garage_batches.cli.terminal import WrongCall
from garage_batches.core.errors import require
from garage_batches.core.run_index import Ending
from garage_batches.files.paths import resolve
from garage_batches.files.staging import staging
from garage_batches.files.writing import write_file

# One for each ending, told apart with any kind of colour vision.
_COLOURS = ("#D55E00", "#0072B2", "#999999", "#CC79A7")
_MAX_DOTS = 20_000


def new_figure(path: str) -> Any:
    """A figure that can be saved as `path`, so that a wrong name fails before any reading."""
    resolve(path)
    figure = require("matplotlib.figure", "plot").Figure(figsize=(12, 4), layout="constrained")
    if _kind(path) not in figure.canvas.get_supported_filetypes():
        raise WrongCall(f"--plot needs the name of a picture, such as .png or .svg, not {path}.")
    return figure


def plot(figure: Any, statistics: Statistics, title: str, path: str) -> None:
    """Draw the returns and lengths by ending, and the returns in the order of the episodes."""
    returns, lengths, order = figure.subplots(1, 3)
    shown, every = np.abs(statistics.returns) < 1e300, np.ones(len(statistics.lengths), bool)
    groups = {name: statistics.endings == end for name, end in ENDINGS.items()}
    if (unknown := statistics.endings >= Ending.COMPLETE).any():
        groups["unknown"] = unknown
    colours = _COLOURS[: len(groups)]
    for axes, x, among, name in (
        (returns, statistics.returns, shown, "Return"),
        (lengths, statistics.lengths, every, "Length in steps"),
    ):
        parts = [x[runs & among] for runs in groups.values()]
        axes.hist(parts, _bins(x[among]), stacked=True, color=colours)
        axes.set(xlabel=name, ylabel="Episodes")
        axes.yaxis.get_major_locator().set_params(integer=True)
    for (name, mask), colour in zip(groups.items(), colours, strict=True):
        label = f"{name.replace('_', ' ')}: {mask.sum():,}"
        runs = np.flatnonzero(mask & shown)[:: 1 + len(shown) // _MAX_DOTS]
        order.plot(runs, statistics.returns[runs], ".", color=colour, label=label, markersize=5)
    order.set(xlabel="Episode", ylabel="Return")
    order.xaxis.get_major_locator().set_params(integer=True)
    for axes in (returns, lengths, order):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, markerscale=2.5)
    sizes = f"{len(shown):,} episodes, {statistics.lengths.sum():,} steps"
    figure.suptitle(f"{title}: {sizes}", parse_math=False)
    figure.savefig(drawn := io.BytesIO(), format=_kind(path), dpi=120)
    with staging(resolve(path), folder=False) as staged:
        write_file(staged, [drawn.getbuffer()])


def _kind(path: str) -> str:
    return Path(path).suffix[1:].lower()


def _bins(x: Any) -> Any:
    """About 30 bins. Those for whole numbers each cover equally many."""
    low, high = (float(x.min()), float(x.max())) if len(x) else (0.0, 0.0)
    margin = 1e-6 * max(abs(low), abs(high), 1e-6)
    if (x % 1).any() or margin > 1:
        return np.linspace(low - margin, high + margin, 31)
    width = (high - low) // 30 + 1
    return np.arange(low - 0.5 - width, high + 2 * width, width)
