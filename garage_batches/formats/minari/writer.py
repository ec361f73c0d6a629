"""Writing a Minari data set, in HDF5."""

import contextlib
import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.casts import holds
from garage_batches.core.layout import join
from garage_batches.core.nest import Nest
from garage_batches.core.schema import contents
from garage_batches.core.step_type import MID
from garage_batches.files import writing
from garage_batches.files.containers import hdf5
from garage_batches.files.file import File
from garage_batches.files.paths import resolve
from garage_batches.formats.minari.layout import MAIN_FILE, METADATA, OWN_FILE, fits_beside, home
from garage_batches.formats.minari.metadata import seeds_of, to_minari
from garage_batches.formats.minari.spec import spec_metadata
from garage_batches.tables.errors import check_interrupt
from garage_batches.tables.export import Export
from garage_batches.tables.own_fields import OWN, OWN_FIELDS, escaped, numbered


def write_minari(export: Export) -> None:
    """Images are not compressed."""
    metadata: dict[str, Any] = to_minari(export.metadata) | spec_metadata(export.env_spec)
    seeds = iter(seeds_of(export.metadata))
    folder, export_id = export.path / "data", writing.random_name()
    writing.make_folder(folder, parents=True)
    episodes = steps = 0
    with contextlib.ExitStack() as stack:
        file, own_file = stack.enter_context(hdf5.create(folder / MAIN_FILE)), None
        for run in itertools.chain.from_iterable(export.batches()):
            check_interrupt()
            own, own_name, rows = _own_fields(run), f"{export_id}-{episodes}", run.num_steps + 1
            group = file.create_group(f"episode_{episodes}", track_order=True)
            group.attrs.update(id=episodes, total_steps=run.num_steps)
            if (seed := next(seeds, None)) is not None:
                group.attrs["seed"] = seed
            group.attrs[OWN] = own_name if own else ""
            hdf5.append(group, _episode(run), chunk_rows=rows)
            if own:
                own_file = own_file or stack.enter_context(hdf5.create(folder / OWN_FILE))
                hdf5.append(own_file, {own_name: escaped(own)}, chunk_rows=rows)
            episodes, steps = episodes + 1, steps + run.num_steps
    metadata |= {
        "dataset_id": _dataset_id(export.destination),
        "minari_version": "0.5.0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episodes,
        "total_steps": steps,
        "dataset_size": round(File(folder / MAIN_FILE).size / 1e6, 1),
    }
    writing.write_file(folder / METADATA, [json.dumps(metadata).encode()])


def _dataset_id(path: Path) -> str:
    root = resolve(home())
    name = path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
    return re.sub(r"[^-\w/]", "_", name) + ("" if re.search(r".-v\d+$", name) else "-v0")


def _episode(run: TrajectoryBatch[Any, Any]) -> dict[str, Nest]:
    seen = [run.observations, run.last_observations]
    return {
        "observations": numbered(join(seen, (), "observations", run.env_spec._observation_leaves)),
        "actions": numbered(run.actions),
        "rewards": run.rewards,
        "terminations": run.terminals,
        "truncations": run.timeouts,
        "infos": escaped(_after_reset(run.env_infos, run.episode_infos_by_episode)),
    }


def _own_fields(run: TrajectoryBatch[Any, Any]) -> dict[str, Nest]:
    """Those of `OWN_FIELDS` that say something which Minari's own keys do not."""
    fields = contents(run)
    if run.from_reset[0] and run.step_types[0] != MID:
        del fields["from_reset"], fields["step_types"]
    own = {field.argument: fields.get(field.name) for field in OWN_FIELDS}
    return {name: nest for name, nest in own.items() if nest is not None and len(nest)}


def _after_reset(infos: Nest, reset: Nest) -> Nest:
    """Infos with Minari's row for the reset: the episode info if it fits exactly, or else zeros."""
    if isinstance(infos, dict):
        known = reset if isinstance(reset, dict) else {}
        return {key: _after_reset(sub, known.get(key)) for key, sub in infos.items()}
    if not fits_beside(reset, infos):
        reset = np.zeros_like(infos[:1])
    elif infos.dtype.kind != "U":
        reset = reset.astype(infos.dtype) if holds(infos.dtype, reset) else np.zeros_like(infos[:1])
    return np.concatenate([reset, infos])
