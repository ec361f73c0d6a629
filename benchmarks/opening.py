"""Opening data sets of many episodes, against reading the same columns with the bare library.

python -m benchmarks.opening

The worker's row unpickles a view of one episode of a LeRobot v2.1 set, and reads it.
"""

import json
import pickle
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import garage_batches as gb
from benchmarks.harness import episode_arguments, race, report


def read_all(group):
    return {k: read_all(x) if isinstance(x, h5py.Group) else x[()] for k, x in group.items()}


def against_h5py(work, path, main_file):
    def bare():
        with h5py.File(main_file) as file:
            return read_all(file)

    return race(work, lambda: gb.Dataset(path).close(), "h5py", bare, 2, rounds=3)


def minari(folder, episodes=1000):
    gb.write(gb.EpisodeBatch(**episode_arguments([50] * episodes)), folder, format="minari")
    work = f"Open {episodes:,} Minari episodes"
    return against_h5py(work, folder, folder / "data/main_data.hdf5")


def d4rl(path, episodes=400_000):
    rng, rows = np.random.default_rng(0), 5 * episodes
    seen = rng.random((episodes, 6, 17), np.float32)
    with h5py.File(path, "w") as file:
        file["observations"] = seen[:, :-1].reshape(rows, 17)
        file["next_observations"] = seen[:, 1:].reshape(rows, 17)
        file["actions"] = rng.random((rows, 6), np.float32)
        file["rewards"] = rng.random(rows, np.float32)
        file["terminals"], file["timeouts"] = np.arange(rows) % 10 == 4, np.arange(rows) % 10 == 9
    return against_h5py(f"Open {episodes:,} D4RL episodes", path, path)


def worker(folder, episodes=3000):
    (folder / "meta").mkdir(parents=True)
    (folder / "data/chunk-000").mkdir(parents=True)
    files = [folder / f"data/chunk-000/episode_{i:06d}.parquet" for i in range(episodes)]
    vectors = pa.FixedSizeListArray.from_arrays(np.zeros(50 * 6, np.float32), 6)
    for file in files:
        pq.write_table(pa.table({"observation.state": vectors, "action": vectors}), file)
    features = {
        name: {"dtype": "float32", "shape": [6]} for name in ("observation.state", "action")
    }
    info = {"codebase_version": "v2.1", "fps": 10, "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info))
    listing = folder / "meta/episodes.jsonl"
    listing.write_text(
        "\n".join(json.dumps({"episode_index": i, "length": 50}) for i in range(episodes))
    )
    view = pickle.dumps(gb.Dataset(folder).select(7))

    def bare():
        return list(map(json.loads, listing.read_text().splitlines())), pq.read_table(files[7])

    work = f"Open {episodes:,} LeRobot episodes"
    every = lambda: [pq.ParquetFile(file).read() for file in files]  # noqa: E731
    yield race(work, lambda: gb.Dataset(folder).close(), "pyarrow", every, 2, rounds=2)
    yield race(
        "Unpickle one of them",
        lambda: pickle.loads(view)[0],
        "json and pyarrow",
        bare,
        None,
        rounds=3,
    )


def run():
    with tempfile.TemporaryDirectory() as folder:
        yield minari(Path(folder, "minari"))
        yield d4rl(Path(folder, "d4rl.hdf5"))
        yield from worker(Path(folder, "lerobot"))


if __name__ == "__main__":
    report(run())
