"""D4RL's flat layout, in HDF5 or `.npz`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.audit.findings import NOWHERE
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import offsets_of, ranges
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import DataWarning, StorageError, warn
from garage_batches.core.nest import Nest
from garage_batches.core.spaces import space_kind
from garage_batches.core.step_type import TERMINAL
from garage_batches.formats import flat, hdf5
from garage_batches.formats.columns import flagged, pick, scalar, size_of
from garage_batches.formats.names import escaped, unescaped
from garage_batches.formats.table import OWN, UNKNOWN, Options, Source, Table
from garage_batches.store.spec_json import spec_from_json, spec_to_json

_NO_ROWS = NOWHERE[:, 0]
_NOT_INFOS = {"terminals", "timeouts", "infos", "metadata", OWN}


def open_d4rl(keys: Mapping[str, Nest], options: Options) -> Source:
    """Episodes end at either flag. With no `timeouts` they also end at the limit, as in D4RL."""
    columns = pick(keys, "observations", "actions", "rewards", "terminals")
    rows = size_of(columns["rewards"], "rewards")
    terminals = flagged(columns.pop("terminals"), "terminals", rows)
    timeouts = flagged(keys["timeouts"], "timeouts", rows) if "timeouts" in keys else _NO_ROWS
    if "next_observations" in keys:
        columns["next_observations"] = keys["next_observations"]
    infos = {key: keys[key] for key in keys if key not in columns and key not in _NOT_INFOS}
    more = keys.get("infos", {})
    columns["env_infos"] = infos | (more if isinstance(more, dict) else {"infos": more})
    vouched, env_spec = _NO_ROWS, None
    if OWN in keys:
        own = pick(keys[OWN], *flat.OWN_FIELDS)
        env_spec = spec_from_json(json.loads(scalar(keys[OWN], "env_spec")))
        vouched = flagged(own["step_types"], "step_types", rows, TERMINAL)
        columns = unescaped(columns | own)
    lasts = {"terminals": terminals, "timeouts": timeouts, None: np.union1d(terminals, timeouts)}
    lengths, endings = flat.split(rows, lasts[options.ends], terminals, timeouts)
    if (limit := options.max_episode_length) and "timeouts" not in keys:
        counts = lengths // limit
        at_limit = ranges(np.ones_like(counts), counts + 1) * limit - 1
        at_limit += np.repeat(offsets_of(lengths)[:-1], counts)
        lengths, endings = flat.split(
            rows, np.union1d(lasts[options.ends], at_limit), terminals, timeouts
        )
        endings[lengths == limit] = UNKNOWN
    findings = flat.odd_flags(lengths, terminals, timeouts, vouched)
    return Source.of(Table(lengths, endings, columns, repeated=True, findings=findings), env_spec)


def write_d4rl(
    batches: Iterable[TrajectoryBatch[Any, Any, Any]], env_spec: EnvSpec, path: Path
) -> None:
    """Every run ends at exactly one flag, since other readers know no other way to end one."""
    for space in (env_spec.observation_space, env_spec.action_space):
        if (kind := space_kind(space)) in ("Dict", "Tuple", "Text"):
            raise StorageError(
                f"D4RL's layout holds one array of numbers for each space, not a {kind}. "
                "Write 'minari' or 'parquet', or flatten the space first."
            )
    cut = 0
    with hdf5.create(path) as file:
        file[f"{OWN}/env_spec"] = json.dumps(spec_to_json(env_spec))
        for batch in batches:
            timeouts, lasts = batch.timeouts.copy(), batch._offsets[1:] - 1
            timeouts[lasts] = ~batch.terminals[lasts]
            cut += int(timeouts.sum() - batch.timeouts.sum())
            columns = {
                "observations": batch.observations,
                "actions": batch.actions,
                "rewards": batch.rewards,
                "terminals": batch.terminals,
                "timeouts": timeouts,
                "next_observations": batch.next_observations,
                "infos": batch.env_infos,
                OWN: flat.by_step(batch),
            }
            hdf5.append(file, escaped(columns), chunk_rows=max(batch.num_steps, 256))
    if cut:
        message = (
            f"D4RL's layout has no cut runs, so other libraries will see {cut:,} as timed out."
        )
        warn(message, DataWarning)
