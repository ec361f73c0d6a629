"""A batch in words: shapes and counts, never contents."""

import itertools
from typing import Any

import numpy as np

from garage_batches.core.arrays import Array, dtype_name, to_host
from garage_batches.core.errors import place
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.schema import contents, stored
from garage_batches.core.unknown import BOUNDARIES, ENDINGS, NAMES, REWARDS

# A summary has a line for each component of the reward, up to so many.
_MOST_COMPONENTS = 16


def _array(x: Array) -> str:
    return f"{dtype_name(x)}{list(x.shape)}"


def _brief(nest: Nest) -> str:
    if isinstance(nest, (dict, tuple)):
        return f"{'dict' if isinstance(nest, dict) else 'tuple'} of {len(nest)}"
    return _array(nest)


def _size(batch: Any) -> str:
    counts = {batch._unit: len(batch), "step": batch.num_steps}
    size = ", ".join(f"{count:,} {unit}{'s' * (count != 1)}" for unit, count in counts.items())
    device = batch._device
    return size if device is None else f"{size}, on {device}"


def unknown_clause(batch: Any) -> str:
    """The end of a repr, if anything is unknown."""
    return f"; unknown: {_unknown(batch)}" if batch.unknown else ""


def _unknown(batch: Any) -> str:
    return ", ".join(name for name in NAMES if name in batch.unknown)


def one_line(batch: Any) -> str:
    """The batch's repr. A tree map may have left it leaves of any shape, or no arrays at all."""
    try:
        return (
            f"{type(batch).__name__}({_size(batch)}, observations={_brief(batch.observations)}, "
            f"actions={_brief(batch.actions)}{unknown_clause(batch)})"
        )
    except (TypeError, AttributeError, ValueError, RuntimeError):
        return f"{type(batch).__name__}(mapped, rewards={stored(batch)['rewards']!r:.200})"


def summarize(batch: Any) -> str:
    """Sizes, endings, statistics and the shape of every array, a line each."""
    rows = {"unknown": _unknown(batch)} if batch.unknown else {}
    if ENDINGS not in batch.unknown:
        terminated, timed_out = int(batch.terminals.sum()), int(batch.timeouts.sum())
        rows["endings"] = f"{terminated:,} terminated, {timed_out:,} timed out"
        if hasattr(batch, "lengths"):
            rows["endings"] += f", {len(batch) - terminated - timed_out:,} cut"
    statistics = {"length": batch.lengths} if hasattr(batch, "lengths") else {}
    if REWARDS not in batch.unknown:
        rewards = to_host(batch.rewards)
        if not statistics:
            statistics["reward"] = (
                rewards[to_host(batch.valids)] if hasattr(batch, "valids") else rewards
            )
        elif BOUNDARIES not in batch.unknown:
            totals = np.add.reduceat(rewards, batch._offsets[:-1], dtype=np.float64)
            statistics["total reward"] = totals
    for name, values in statistics.items() if batch.num_steps else ():
        x = to_host(values).astype(np.float64)
        for entry in itertools.islice(np.ndindex(x.shape[1:]), _MOST_COMPONENTS):
            one = x[:, *entry]
            label = f"{name}{list(entry) or ''}"
            rows[label] = f"mean {one.mean():.6g}, min {one.min():.6g}, max {one.max():.6g}"
    for (field, *path), x in leaves(contents(batch)):
        if x is not None and not str(field).startswith("_"):
            rows[place(str(field), tuple(path))] = _array(x)
    width = max(map(len, rows))
    lines = (f"  {name:<{width}}  {text}" for name, text in rows.items())
    return "\n".join([f"{type(batch).__name__}: {_size(batch)}", *lines])
