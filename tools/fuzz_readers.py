"""Damage small files of every format at random, then read, open and check each one.

    python tools/fuzz_readers.py --seconds 600 --seed 0

Any exception but StorageError, any crash and any hang is a failure, whose input is kept. Cases run
in a worker process with 4 GB of address space. It needs every format's extra, minari and
the tests, which build some of the files.
"""

import argparse
import collections
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import garage_batches as gb
from garage_batches.cli import main as command
from garage_batches.testing import assert_batches_equal

HANG_SECONDS = 20
ODD_VALUES = [None, -1, 0, 2**62, 1e400, 0.5, "", "x", [], [[]], {}, True, [2**40, 2**40]]
ENDS = np.array([0, 0, 1, 0, 0, 0], bool)
ROWS = {"observations": np.arange(12.0).reshape(6, 2), "actions": np.arange(6) % 2}
ROWS |= {"rewards": np.ones(6), "terminals": ENDS}
KEYS = {
    "d4rl": ROWS
    | {"timeouts": ENDS[::-1], "next_observations": ROWS["observations"] + 2, "infos/x": ENDS},
    "d3rlpy-old": ROWS | {"episode_terminals": ENDS, "discrete_action": True},
    "d3rlpy-1": ROWS | {"episode_terminals": ENDS, "version": b"1.0"},
    "d3rlpy-2": {f"{k}_0": x for k, x in ROWS.items()} | {"num_episodes": 1, "terminated_0": True},
    "imitation": {"obs": np.ones((8, 2)), "acts": ENDS * 1, "indices": [2], "terminal": ENDS[1:3]},
    "sb2": {"obs": np.ones((6, 2)), "actions": ENDS * 1, "rewards": ENDS, "episode_starts": ENDS},
    "table-1": {"obs": np.ones((6, 2)), "act": ENDS * 1, "reward": ENDS, "done": ENDS}
    | {"episode": np.arange(6) // 3, "step": np.arange(6) % 3},
    "table-2": {"state": np.arange(6), "next_state": np.arange(1, 7), "action": ENDS, "rew": ENDS},
}


def save(path, keys):
    if path.suffix == ".npz":
        (np.savez_compressed if len(keys) % 2 else np.savez)(path, **keys)
        return
    with h5py.File(path, "w") as file:
        file.update(
            {k: x.astype("S") if getattr(x, "dtype", "") == "U1" else x for k, x in keys.items()}
        )


def make_samples(folder):
    for name, keys in KEYS.items():
        for suffix in ("h5", "npz"):
            save(folder / f"{name}.{suffix}", keys)
    batch = gb.read(folder / "d4rl.h5")
    gb.save(batch, folder / "own-dataset")
    for format in ("minari", "d4rl", "parquet"):
        metadata = {"episode_seeds": [1, 2], "env_id": "A-v0"}
        gb.write(batch, folder / f"own-{format}", format=format, metadata=metadata)
    pq.write_table(
        pa.table({k: list(x) for k, x in KEYS["table-1"].items()}), folder / "any.parquet"
    )
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32), np.uint8), word=spaces.Text(3))
    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32), np.uint8)
    episode = EpisodeBuffer(
        observations={"image": images, "word": list("abcd")},
        actions=np.arange(3),
        rewards=np.ones(3),
        terminations=ENDS[:3],
        truncations=ENDS[3:],
        infos={"x": np.ones((4, 2))},
    )
    for kind in ("hdf5", "arrow", "parquet"):
        storage = MinariStorage.new(
            folder / f"minari-{kind}", space, spaces.Discrete(3), None, kind
        )
        storage.update_episodes([episode, episode])
    return dict.fromkeys(sorted(folder.iterdir()), ".") | built_by_tests(folder)


def built_by_tests(folder):
    """Folders with a data set in each, and the path to read within them."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.formats import builders, lerobot_files

    def own(batch):
        return lambda path: gb.write(batch, path, format="lerobot", metadata={"fps": 10}) or path

    makers = builders.BUILDERS | {
        "lerobot-own-1": own(lerobot_files.filmed_runs([5, 3])),
        "lerobot-own-2": own(lerobot_files.rich_runs()),
    }
    for version, camera in itertools.product(("v2.1", "v3.0"), ("video", "image", None)):
        make = functools.partial(lerobot_files.lerobot_set, version=version, camera=camera)
        makers[f"lerobot-{version}-{camera}"] = make
    samples = {}
    for name, make in makers.items():
        (root := folder / f"built-{name}").mkdir()
        samples[root] = make(root).relative_to(root)
    return samples


def damage_bytes(data, rng):
    data = bytearray(data)
    if rng.random() < 0.1:
        return data[: rng.randrange(len(data))]
    used = [i for i, byte in enumerate(data) if byte] or [0]  # HDF5 files are mostly padding
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = min(rng.choice(used) + rng.choice([0, 0, 1, 3, 7]), len(data) - 1)
        data[at] = rng.choice([0, 255, data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return data


def damage_json(node, rng):
    if isinstance(node, str) and node.startswith("{") and rng.random() < 0.9:
        return json.dumps(damage_json(json.loads(node), rng))
    if not (isinstance(node, (dict, list)) and node) or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = damage_json(node[key], rng)
    if rng.random() < 0.1:
        del node[key]
    return node


def damage_keys(keys, rng):
    keys = dict(keys)
    for name in rng.sample(list(keys), min(len(keys), rng.choice([1, 1, 2]))):
        shape = rng.choice(
            [np.shape(keys.pop(name))] * 4 + [(), (0,), (5,), (6, 0), (6, 1), (6, 2, 2)]
        )
        values = np.resize(rng.choices([0, 1, 1, 2, -1, 2**63, 1e308, np.nan, np.inf], k=4), shape)
        dtype = rng.choice(
            ["f8", ">f4", "f2", "g", "i8", "u8", "i1", "?", "c8", "S2", "U1", "i4,i4"]
        )
        for key in rng.choice([[name]] * 6 + [[], [f"{name}/a"], [f"{name}/a", f"{name}/_a"]]):
            keys[key] = values.astype(dtype)
    return keys


def damage_arrays(path, rng):
    with h5py.File(path, "a") as file:
        names = []
        file.visititems(lambda name, x: names.append(name) if hasattr(x, "dtype") else None)
        name = rng.choice(names)
        keys = damage_keys({name: file[name][()]}, rng)
        del file[name]
        file.update({k: x.astype("S") if x.dtype == "U1" else x for k, x in keys.items()})


def make_case(sample, path, rng):
    if sample.stem in KEYS and rng.random() < 0.5:
        return save(path, damage_keys(KEYS[sample.stem], rng))
    (shutil.copytree if sample.is_dir() else shutil.copy)(sample, path)
    file = rng.choice(
        sorted(f for f in (path, *path.rglob("*")) if f.is_file() and f.stat().st_size)
    )
    if (file.suffix == ".json" or file.name in (".zarray", ".zattrs")) and rng.random() < 0.7:
        file.write_text(json.dumps(damage_json(json.loads(file.read_text()), rng)))
    elif file.suffix in (".hdf5", ".h5") and file != path and rng.random() < 0.6:
        damage_arrays(file, rng)
    elif file != path and rng.random() < 0.05:
        file.unlink()
    else:
        file.write_bytes(damage_bytes(file.read_bytes(), rng))


def format_of(path):
    return "ogbench" if "ogbench" in str(path) else None  # which is never detected


def outcome(path):
    format = format_of(path)
    flags = ["--format", format] if format else []
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        command(["check", "--json", str(path), *flags])
        command(["info", str(path), *flags])
    try:
        batch = gb.read(path, format=format)
    except gb.StorageError as error:
        assert path.name in str(error), error
        with contextlib.suppress(gb.StorageError), gb.Dataset(path, format=format) as dataset:
            dataset[:]
        return "refused"
    batch.evolve()  # what was read must pass the constructor
    with gb.Dataset(path, format=format) as dataset:
        assert_batches_equal(dataset[:], batch)
    return "read"


def work(pipe):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    while True:
        try:
            pipe.send(outcome(pipe.recv()))
        except Exception:
            pipe.send(traceback.format_exc())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rng, counts, worker = random.Random(arguments.seed), collections.Counter(), None
    folder = Path(tempfile.mkdtemp(prefix="fuzz-readers-"))
    samples = make_samples(folder)
    for sample, inner in samples.items():
        gb.read(sample / inner, format=format_of(sample))  # undamaged, each must read
    stop = time.monotonic() + arguments.seconds
    while time.monotonic() < stop:
        if worker is None:
            pipe, other_end = multiprocessing.Pipe()
            worker = multiprocessing.Process(target=work, args=(other_end,), daemon=True)
            worker.start()
            other_end.close()
        sample = rng.choice(list(samples))
        path = folder / f"case-{counts.total()}-{sample.name}"
        make_case(sample, path, rng)
        pipe.send(path / samples[sample])
        try:
            result = pipe.recv() if pipe.poll(HANG_SECONDS) else "hang"
        except EOFError:
            result = "crash"
        if result in ("read", "refused"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        else:
            print(f"{path}: {result}", flush=True)
            worker.kill()
            worker, result = None, result if result in ("hang", "crash") else "other exception"
        counts[result] += 1
    print(dict(counts))
    if counts.keys() - {"read", "refused"}:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
