"""Fuzz the stored format: `python -m tools.fuzz_store [--cases 20000] [--seed 0]`.

Each case changes a value in a manifest, or bytes of a file or a record, and then puts the checksums
right, so that the checks behind them are reached. Every reader must work or raise a StorageError,
in time.
"""

import argparse
import collections
import copy
import faulthandler
import pickle
import random
import shutil
import tempfile
import traceback
import warnings
import zlib
from pathlib import Path

import numpy as np

import garage_batches as gb
from tests.store.samples import manifest_of, rewrite_manifest
from tests.store.test_version_1 import KEPT
from tests.store.test_version_2 import KEPT as KEPT_2

ODD = [None, True, -1, 0, 1, 2, 3, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), [], {}, [[]]]
ODD += [[0], [1], [2**40], [0, 2**62], [1] * 70, [["a", "<f4"]], [["a", "|O"]], [["a", "<U0"]]]
ODD += ["", "..", "\0", "\ud800", "nan", "inf", "|O", "T", "<U0", "|V0", "|V4", "<M8", "<c8", "2f4"]
ODD += ["|a4", "<f2", ">i8", "<u8", "|S4", "<U1", "bool", "uint64", "object", "variable"]
ODD += ["|u1", "<U400000000", "zstd", "jpeg", "text"]
FOLDERS = [KEPT / name for name in ("runs", "runs", "runs", "episodes", "segment", "time_steps")]
FOLDERS += [KEPT_2 / name for name in ("zstd", "jpeg", "text")] * 2
READERS = [
    gb.load,
    lambda folder: gb.Dataset(folder).verify(),
    lambda folder: pickle.loads(pickle.dumps(gb.Dataset(folder)))[::-1],
    lambda folder: gb.DatasetWriter(folder, gb.Dataset(folder).env_spec).close(),
    lambda folder: gb.Dataset(folder).select(slice(None, None, -1)).verify(),
]


def slots(node):
    """Every (container, key) in a JSON value."""
    if isinstance(node, (dict, list)):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def mutate_record(file, rng):
    number = rng.randrange(len(spans := np.load(file.with_suffix(".npy")).reshape(-1, 2)))
    (start, stop), data = spans[number], bytearray(file.read_bytes())
    for _ in range(rng.randint(1, 4)):
        reach = min(rng.choice([12, 200, stop]), stop - 4 - start)  # headers matter most
        data[start + rng.randrange(reach)] = rng.randrange(256)
    data[stop - 4 : stop] = zlib.crc32(data[start : stop - 4], number).to_bytes(4, "little")
    file.write_bytes(data)


def mutate(folder, rng):
    document, record_files = manifest_of(folder), sorted(folder.glob("*/*.bin"))
    if record_files and rng.random() < 0.4:
        mutate_record(rng.choice(record_files), rng)
    elif rng.random() < 0.25:
        shard = rng.choice(document["shards"])
        file = folder / shard["name"] / rng.choice(list(shard["crc32"]))
        data = bytearray(file.read_bytes())
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(rng.choice([0, 128, 128, 128]), len(data))] = rng.randrange(256)
        file.write_bytes(data)
        shard["crc32"][file.name] = zlib.crc32(data)
    else:
        for _ in range(rng.choice([1, 1, 2])):
            (node, key), (other, other_key) = rng.choices(list(slots(document)), k=2)
            node[key] = copy.deepcopy(rng.choice([rng.choice(ODD)] * 3 + [other[other_key]]))
            if rng.random() < 0.1:
                del node[key]
    rewrite_manifest(folder, document)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    outcomes = collections.Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.cases):
        faulthandler.dump_traceback_later(30, exit=True)
        rng = random.Random(seed)
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(rng.choice(FOLDERS), Path(scratch, "data"))
            mutate(folder, rng)
            for read in READERS:
                try:
                    read(folder)
                    outcomes["read"] += 1
                except gb.StorageError:
                    outcomes["StorageError"] += 1
                except Exception:
                    print(f"--seed {seed} --cases 1", traceback.format_exc(-2), flush=True)
                    outcomes["other"] += 1
    print(dict(outcomes))
    raise SystemExit(bool(outcomes["other"]))


if __name__ == "__main__":
    main()
