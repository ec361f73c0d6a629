"""Writing a Minari data set, in HDF5."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.layout import join_leaves
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.step_type import MID
from garage_batches.formats import hdf5
from garage_batches.formats.minari import MAIN_FILE, METADATA, ROLES, home
from garage_batches.formats.minari_spaces import space_to_json
from garage_batches.formats.names import escaped, numbered
from garage_batches.formats.table import OWN
from garage_batches.store.spec_json import spec_to_json


def write_minari(
    batches: Iterable[TrajectoryBatch[Any, Any, Any]], env_spec: EnvSpec, path: Path, *, to: Path
) -> None:
    """Write at `path` the set that will be moved `to` its place. Images are not compressed."""
    metadata: dict[str, Any] = {
        f"{role}_space": json.dumps(space_to_json(getattr(env_spec, f"{role}_space")))
        for role in ROLES
    }
    metadata[OWN] = json.dumps(spec_to_json(env_spec))
    folder = path / "data"
    folder.mkdir(parents=True)
    episodes = steps = 0
    with hdf5.create(folder / MAIN_FILE) as file:
        for run in (run for batch in batches for run in batch):
            group = file.create_group(f"episode_{episodes}", track_order=True)
            group.attrs.update(id=episodes, total_steps=run.num_steps)
            hdf5.append(group, _episode(run), chunk_rows=run.num_steps + 1)
            episodes, steps = episodes + 1, steps + run.num_steps
    root = home().resolve()
    name = to.relative_to(root).as_posix() if to.is_relative_to(root) else to.name
    metadata |= {
        "dataset_id": re.sub(r"[^-\w/]", "_", name) + "-v0" * (not re.search(r".-v\d+$", name)),
        "minari_version": "0.5.0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episodes,
        "total_steps": steps,
        "dataset_size": round((folder / MAIN_FILE).stat().st_size / 1e6, 1),
    }
    (folder / METADATA).write_text(json.dumps(metadata))


def _episode(run: TrajectoryBatch[Any, Any, Any]) -> dict[str, Nest]:
    specs = run.env_spec._observation_leaves
    own = {"agent_infos": run.agent_infos, "episode_infos": run.episode_infos_by_episode}
    if not run.from_reset[0] or run.step_types[0] == MID:
        own |= {"step_types": run.step_types, "from_reset": run.from_reset}
    return {
        "observations": numbered(
            map_leaves(join_leaves, specs, run.observations, run.last_observations)
        ),
        "actions": numbered(run.actions),
        "rewards": run.rewards,
        "terminations": run.terminals,
        "truncations": run.timeouts,
        "infos": escaped(_after_reset(run.env_infos, run.episode_infos_by_episode)),
        OWN: escaped({name: x for name, x in own.items() if len(x)}),
    }


def _after_reset(infos: Nest, reset: Nest) -> Nest:
    """Infos with the row for the reset that Minari expects, of zeros where none was recorded."""
    if isinstance(infos, dict):
        known = reset if isinstance(reset, dict) else {}
        return {key: _after_reset(sub, known.get(key)) for key, sub in infos.items()}
    alike = isinstance(reset, np.ndarray) and reset.shape[1:] == infos.shape[1:]
    alike = alike and (
        reset.dtype.kind == infos.dtype.kind == "U" or np.can_cast(reset.dtype, infos.dtype)
    )
    return np.concatenate([reset if alike else np.zeros_like(infos[:1]), infos])
