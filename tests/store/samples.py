"""Batches and helpers that the tests of the stored format share."""

import json
import zlib

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents
from tests.builders import assert_frozen


def everything():
    """Two runs with every kind of space and many kinds of info. Version 1's folder holds them."""
    arm = spaces.Box(np.float32([-1, -np.inf]), np.float32([0.1, np.inf]))
    observation_space = spaces.Dict(
        [
            ("word", spaces.Text(3, min_length=0, charset="béa")),
            ("body", spaces.Tuple([arm, spaces.MultiBinary([2])])),
        ]
    )
    action_space = spaces.Tuple(
        [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5], np.int16, start=[0, 10])]
    )
    return gb.TrajectoryBatch(
        env_spec=gb.EnvSpec(observation_space, action_space, 3, strict_bounds=True),
        observations={
            "word": np.array(["a", "", "bé", "aaa", "b"], object),
            "body": (
                np.float32([[0, 1], [-1, 2], [0.1, 3], [0, np.inf], [0, 5]]),
                np.int8([[0, 1], [1, 1], [0, 0], [1, 0], [0, 1]]),
            ),
        },
        last_observations={
            "word": np.array(["é", "ab"]),
            "body": (np.float64([[0, 6], [0, 7]]), np.array([[True, True], [False, True]])),
        },
        actions=(
            np.int64([-1, 0, 1, 0, -1]),
            np.int16([[0, 10], [1, 14], [0, 11], [1, 12], [0, 13]]),
        ),
        rewards=np.float64([16777217, 0.5, -1, 0, 2]),
        step_types=np.int8([0, 3, 1, 1, 1]),
        lengths=np.int32([2, 3]),
        from_reset=np.array([True, False]),
        env_infos={"z/../x": {"cost": np.float16([0, np.nan, 2, 3, 4]), "none": {}}},
        agent_infos={"value": np.arange(5, dtype=">u2")},
        episode_infos={"day": np.array(["2020-02-29", "NaT"], "M8[D]")},
    )


def pictures(lengths=(2, 3, 4), shape=(8, 12, 3)):
    """Episodes whose smooth images brighten by 10 at each step, beside a state and a depth."""
    observation_space = spaces.Dict(
        [
            ("image", spaces.Box(0, 255, shape, np.uint8)),
            ("state", spaces.Box(-np.inf, np.inf, (2,), np.float32)),
            ("depth", spaces.Box(0, 2**16 - 1, (16, 16), np.uint16)),
        ]
    )

    def seen(numbers):
        slope = np.indices(shape).sum(0)
        return {
            "image": np.uint8([(10 * n + slope) % 256 for n in numbers]),
            "state": np.float32([[n, -n] for n in numbers]),
            "depth": np.uint16([np.arange(256).reshape(16, 16) * n for n in numbers]),
        }

    lasts = np.cumsum(np.add(lengths, 1)) - 1
    steps, ends = np.setdiff1d(np.arange(lasts[-1]), lasts), np.cumsum(lengths) - 1
    return gb.EpisodeBatch(
        env_spec=gb.EnvSpec(observation_space, spaces.Discrete(3)),
        observations=seen(steps),
        last_observations=seen(lasts),
        actions=steps % 3,
        rewards=np.float32(steps),
        terminals=np.isin(np.arange(len(steps)), ends),
        lengths=np.array(lengths),
        env_infos={"note": np.array([f"step {n}" for n in steps])},
        episode_infos={"number": np.arange(len(lengths))},
    )


def assert_identical(found, wanted):
    """Equal, frozen, and with the same key order and dtypes."""

    def described(batch):
        arrays = sorted(contents(batch).items())
        return [[(path, getattr(x, "dtype", None)) for path, x in leaves(n)] for _, n in arrays]

    assert found == wanted
    assert described(found) == described(wanted)
    assert_frozen(found)


def write_shards(path, batches, **options):
    """A folder with one shard for each batch."""
    with gb.DatasetWriter(path, batches[0].env_spec, **options) as writer:
        for batch in batches:
            writer.append(batch)
            writer.flush()
    return path


def shard_names(path):
    """The shards on disk, whether the manifest lists them or not."""
    return sorted(shard.name for shard in path.glob("shard-*"))


def manifest_of(path):
    return json.loads((path / "manifest.json").read_bytes())


def rewrite_manifest(path, document):
    """Write a manifest with a right checksum, as the specification describes it."""
    body = json.dumps({key: x for key, x in document.items() if key != "crc32"}).encode()[:-1]
    (path / "manifest.json").write_bytes(body + b', "crc32": "%08x"}' % zlib.crc32(body))


def forge(folder, name, values):
    """Put other values in a file of one block, under a right checksum."""
    (file,) = folder.glob(f"*/{name}")
    file.write_bytes(file.read_bytes()[:128] + values.tobytes())
    document = manifest_of(folder)
    document["shards"][0]["crc32"][name] = zlib.crc32(file.read_bytes())
    rewrite_manifest(folder, document)


def noisy_pictures():
    """`pictures` with images that JPEG changes again each time that it encodes them."""
    batch, rng = pictures(), np.random.default_rng(0)
    seen = {
        name: {**nest, "image": rng.integers(256, size=nest["image"].shape, dtype=np.uint8)}
        for name in ("observations", "last_observations")
        for nest in [getattr(batch, name)]
    }
    return batch.evolve(**seen)


def codecs_of(path):
    """For each shard, the codec of each member of its observations."""
    manifest = manifest_of(path)
    layouts = (manifest["layouts"][shard["layout"]] for shard in manifest["shards"])
    return [[node.get("codec") for _, node in x["observations"]["dict"]] for x in layouts]
