"""Reading version 1 of a saved buffer, whose arrays went by position and not by field."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest, leaves


def upgraded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Its settings as version 2 has them."""
    return settings | {"reset_keys": None}


def upgraded_tables(
    tables: Iterable[tuple[str, Nest]], env_spec: EnvSpec
) -> Iterator[tuple[str, Nest]]:
    """Its tables as version 2 has them."""
    counts = {
        "observations": len(list(leaves(env_spec._observation_leaves))),
        "actions": len(list(leaves(env_spec._action_leaves))),
        "rewards": 1,
        "step_types": 1,
    }
    for name, table in tables:
        if name == "envs":
            table = {"flags": table["flags"], "observations": table["arrays"], "episode_infos": {}}
        elif name == "runs":  # which had no column of flags
            index = np.pad(table["index"], ((0, 0), (0, 1)))
            table = {"index": index, "episode_infos": table["infos"]}
        elif name == "slots":
            table, start = dict(table), 0
            arrays = table.pop("arrays")
            for field, count in counts.items():
                table[field] = {str(i): arrays[str(start + i)] for i in range(count)}
                start += count
        yield name, table
