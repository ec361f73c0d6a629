"""A batch in words: shapes and counts, never contents."""

from typing import Any

import numpy as np

from garage_batches.core.arrays import Array, device_of, dtype_name, to_host
from garage_batches.core.errors import place
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.schema import contents


def _array(x: Array) -> str:
    return f"{dtype_name(x)}{list(x.shape)}"


def _brief(nest: Nest) -> str:
    if isinstance(nest, (dict, tuple)):
        return f"{'dict' if isinstance(nest, dict) else 'tuple'} of {len(nest)}"
    return _array(nest)


def _size(batch: Any) -> str:
    counts = {batch._unit: len(batch), "step": batch.num_steps}
    size = ", ".join(f"{count:,} {unit}{'s' * (count != 1)}" for unit, count in counts.items())
    device = device_of(batch.rewards)
    return size if device is None else f"{size}, on {device}"


def one_line(batch: Any) -> str:
    """The batch's repr. A tree map may have left it leaves of any shape, or no arrays at all."""
    try:
        return (
            f"{type(batch).__name__}({_size(batch)}, observations={_brief(batch.observations)}, "
            f"actions={_brief(batch.actions)})"
        )
    except (TypeError, AttributeError, ValueError, RuntimeError):
        return f"{type(batch).__name__}(mapped, rewards={batch.rewards!r:.200})"


def summarize(batch: Any) -> str:
    """Sizes, endings, statistics and the shape of every array, a line each."""
    terminated, timed_out = int(batch.terminals.sum()), int(batch.timeouts.sum())
    rows = {"endings": f"{terminated:,} terminated, {timed_out:,} timed out"}
    statistics = {"reward": batch.rewards}
    if hasattr(batch, "lengths"):
        rows["endings"] += f", {len(batch) - terminated - timed_out:,} cut"
        rewards = to_host(batch.rewards)
        totals = np.add.reduceat(rewards, batch._offsets[:-1], dtype=np.float64)
        statistics = {"length": batch.lengths, "total reward": totals}
    elif hasattr(batch, "valids"):
        statistics = {"reward": to_host(batch.rewards)[to_host(batch.valids)]}
    for name, values in statistics.items() if batch.num_steps else ():
        x = to_host(values).astype(np.float64)
        rows[name] = f"mean {x.mean():.6g}, min {x.min():.6g}, max {x.max():.6g}"
    for (field, *path), x in leaves(contents(batch)):
        if x is not None:
            rows[place(str(field), tuple(path))] = _array(x)
    width = max(map(len, rows))
    lines = (f"  {name:<{width}}  {text}" for name, text in rows.items())
    return "\n".join([f"{type(batch).__name__}: {_size(batch)}", *lines])
