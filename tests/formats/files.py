"""Small files in other libraries' layouts, and ways to look at what was read from them."""

import json
import warnings

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.run_index import Ending
from garage_batches.datasets import reading, streaming
from garage_batches.datasets.streaming import Streamed
from garage_batches.datasets.writing import write_table
from garage_batches.formats.registry import FORMATS
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import Format, RawData
from tests.builders import MID

SCALAR_BOX = {"type": "Box", "dtype": "float32", "shape": [], "low": -np.inf, "high": np.inf}


def save_keys(path, **keys):
    """An `.npz` or HDF5 file, by its suffix. A key of None is left out."""
    keys = {key: value for key, value in keys.items() if value is not None}
    if path.suffix == ".npz":
        np.savez(path, **keys)
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(keys)
    return path


def flags(rows, *at):
    return np.isin(np.arange(rows), at)


def d4rl_keys(seen, following=None, terminals=(), timeouts=(), **changes):
    """Scalar observations, rewards of 1, and flags at the given rows."""
    rows = len(seen)
    keys = {
        "observations": np.float32(seen),
        "next_observations": following and np.float32(following),
        "actions": np.arange(rows) % 2,
        "rewards": np.ones(rows),
        "terminals": flags(rows, *terminals),
        "timeouts": None if timeouts is None else flags(rows, *timeouts),
    }
    return {key: x for key, x in (keys | changes).items() if x is not None}


def d4rl(path, *arguments, **changes):
    """A file of `d4rl_keys`."""
    return save_keys(path, **d4rl_keys(*arguments, **changes))


def minari_set(folder, *episodes, **metadata):
    """Each episode is a dict that changes the keys of 3 steps that see 0 to 3 and terminate."""
    usual = {
        "observations": np.float32([0, 1, 2, 3]),
        "actions": [0, 1, 0],
        "rewards": [1.0, 1, 1],
        "terminations": flags(3, 2),
        "truncations": flags(3),
    }
    keys = {f"episode_{i}/{k}": x for i, e in enumerate(episodes) for k, x in (usual | e).items()}
    (folder / "data").mkdir(parents=True)
    save_keys(folder / "data/main_data.hdf5", **keys)
    metadata = {
        "total_episodes": len(episodes),
        "data_format": "hdf5",
        "observation_space": json.dumps(SCALAR_BOX),
        "action_space": json.dumps({"type": "Discrete", "n": 2, "start": 0}),
    } | metadata
    (folder / "data/metadata.json").write_text(json.dumps(metadata))
    return folder


def read_warned(path, **options):
    """The batch, and the text of the DataWarnings, a line each."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gb.DataWarning)
        batch = gb.read(path, **options)
    return batch, "\n".join(str(w.message) for w in caught if w.category is gb.DataWarning)


def seen(batch):
    """Each run's T + 1 observations."""
    pairs = zip(batch.observations_list, batch.last_observations, strict=True)
    return [[*run.tolist(), last.tolist()] for run, last in pairs]


def endings(batch):
    """TERMINAL, TIMEOUT or MID (cut) for each run."""
    return np.maximum(batch.step_types[np.cumsum(batch.lengths) - 1], MID).tolist()


def reported(source):
    """The name of each run's `Ending`, which may be an unknown one."""
    return [Ending(ending).name for ending in source._table.index.endings]


def convert_parts(parts, path, format):
    """Convert a data set that is read in these batches, a piece for each."""

    def open_parts(location, options):
        found = [RawTable.of(batch._table) for batch in parts]
        return RawData(found.__iter__, sum(map(len, parts)), parts[0].env_spec)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FORMATS, "parts", Format("parts", lambda location: False, open_parts))
        patch.setattr(reading, "CHUNK_BYTES", 1)
        patch.setattr(streaming, "WHOLE_BYTES", 0)
        with reading.Reader(path.parent, "parts") as reader:
            write_table(Streamed(reader, "raise"), path, format, {})
