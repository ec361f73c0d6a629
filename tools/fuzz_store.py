"""Fuzz the stored format: `python -m tools.fuzz_store [--cases 20000] [--seed 0]`.

Each case changes a value in a manifest, or bytes of a file, and then puts the checksums right, so
that the checks behind them are reached. Every reader must work or raise a StorageError, in time.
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

import garage_batches as gb
from tests.store.samples import manifest_of, rewrite_manifest
from tests.store.test_version_1 import KEPT

ODD = [None, True, -1, 0, 1, 2, 3, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), [], {}, [[]]]
ODD += [[0], [1], [2**40], [0, 2**62], [1] * 70, [["a", "<f4"]], [["a", "|O"]], [["a", "<U0"]]]
ODD += ["", "..", "\0", "\ud800", "nan", "inf", "|O", "T", "<U0", "|V0", "|V4", "<M8", "<c8", "2f4"]
ODD += ["|a4", "<f2", ">i8", "<u8", "|S4", "<U1", "bool", "uint64", "object", "variable"]
READERS = [
    gb.load,
    lambda folder: gb.Dataset(folder).verify(),
    lambda folder: pickle.loads(pickle.dumps(gb.Dataset(folder)))[::-1],
    lambda folder: gb.DatasetWriter(folder, gb.Dataset(folder).env_spec).close(),
]


def slots(node):
    """Every (container, key) in a JSON value."""
    if isinstance(node, (dict, list)):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def mutate(folder, rng):
    document = manifest_of(folder)
    if rng.random() < 0.25:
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
            kept = KEPT / rng.choice(["runs", "runs", "runs", "episodes", "segment", "time_steps"])
            folder = shutil.copytree(kept, Path(scratch, "data"))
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
