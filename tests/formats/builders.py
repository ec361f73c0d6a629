"""A small data set in each format with episodes of its own kind, built from its specification.

Unless a builder is told otherwise there are two episodes, of 3 and 2 steps. The first sees the
states 0, 1, 2 and then 3, and the second 10, 11 and then 12. An action is its state plus a half,
a reward is its state plus 1, and a frame shows its state.
"""

import io
import json
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from garage_batches.core.run_index import Ending
from tests.formats.files import flags, save_keys

WRITTEN = Path(__file__).parent / "written"
STATES = [np.float32([0, 1, 2, 3])[:, None], np.float32([10, 11, 12])[:, None]]


def stated_endings(batch):
    """The name of each run's `Ending`, which tells the two unknown kinds apart."""
    return [Ending(ending).name for ending in batch._table.index.endings]


def frames(states):
    """8 by 8 pixels, whose red is ten times the state, with a green of 100 and a blue of 200."""
    colours = [[10 * state, 100, 200] for state in np.ravel(states)]
    return np.tile(np.uint8(colours)[:, None, None], (1, 8, 8, 1))


def encode(frame, format="PNG"):
    file = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(frame).save(file, format, quality=100)
    return file.getvalue()


def _groups(path, prefix, usual, changes, numbers=(0, 1)):
    """`changes` replaces keys by functions of an episode's states, or removes them by None."""
    keys = {
        f"{prefix}{number}/{key}": make(states)
        for number, states in zip(numbers, STATES, strict=True)
        for key, make in (usual | (changes or {})).items()
        if make
    }
    return save_keys(path, **keys)


def set_attributes(path, group, **attributes):
    with pytest.importorskip("h5py").File(path, "a") as file:
        file[group].attrs.update(attributes)


def robomimic(folder, changes=None, masks=None):
    usual = {
        "obs/state": lambda s: s[:-1],
        "obs/image": lambda s: frames(s[:-1]),
        "next_obs/state": lambda s: s[1:],
        "next_obs/image": lambda s: frames(s[1:]),
        "states": lambda s: -s[:-1],
        "actions": lambda s: s[:-1] + 0.5,
        "rewards": lambda s: s[:-1, 0] + 1,
        "dones": lambda s: np.int64(s[:-1, 0] % 10 > 0),
    }
    path = _groups(folder / "demo.hdf5", "data/demo_", usual, changes, numbers=(2, 10))
    environment = {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}}
    set_attributes(path, "data", env_args=json.dumps(environment), total=5)
    with pytest.importorskip("h5py").File(path, "a") as file:
        for name, demos in (masks or {"train": ["demo_2"], "valid": ["demo_10"]}).items():
            file[f"mask/{name}"] = np.array(demos, "S")
    return path


def maniskill(folder, changes=None):
    usual = {
        "obs/agent/qpos": lambda s: s,
        "obs/rgb": frames,
        "env_states/cube": lambda s: -s,
        "actions": lambda s: s[:-1] + 0.5,
        "rewards": lambda s: s[:-1, 0] + 1,
        "terminated": lambda s: s[1:, 0] == 12,
        "truncated": lambda s: s[1:, 0] == 3,
        "success": lambda s: s[1:, 0] == 12,
    }
    episodes = [{"episode_id": i, "episode_seed": 7 + i, "control_mode": "pd"} for i in (1, 0)]
    stated = {"env_info": {"env_id": "PickCube-v1", "max_episode_steps": 3}, "episodes": episodes}
    (folder / "trajectory.json").write_text(json.dumps(stated))
    return _groups(folder / "trajectory.h5", "traj_", usual, changes)


def aloha(folder, compress=False):
    for number, states in zip((2, 10), STATES, strict=True):
        keys = {"observations/qpos": states[:-1], "action": states[:-1] + 0.5}
        top = frames(states[:-1])
        if compress:  # OpenCV takes the camera's red for blue
            jpegs = [encode(frame[..., ::-1], "JPEG") for frame in top]
            top = np.uint8([list(jpeg.ljust(1000, b"\0")) for jpeg in jpegs])
            keys["compress_len"] = np.float32([list(map(len, jpegs))])
        keys |= {"observations/images/top": top, "base_action": -states[:-1]}
        path = save_keys(folder / f"episode_{number}.hdf5", **keys)
        set_attributes(path, "/", sim=False, compress=compress)
    return folder


def episode_npz(folder, changes=None):
    """DreamerV2's keys. The first episode times out, and the second terminates."""

    def after_reset(x):
        return np.concatenate([0 * x[:1], x[:-1]])

    usual = {
        "state": lambda s: s,
        "image": frames,
        "action": lambda s: after_reset(s + 0.5),
        "reward": lambda s: after_reset(s[:, 0] + 1),
        "is_first": lambda s: flags(len(s), 0),
        "is_last": lambda s: flags(len(s), len(s) - 1),
        "is_terminal": lambda s: s[:, 0] == 12,
    }
    for number, states in zip((2, 10), STATES, strict=True):
        keys = {key: make(states) for key, make in (usual | (changes or {})).items() if make}
        np.savez_compressed(folder / f"20240101T000000_{number}_{len(states)}.npz", **keys)
    return folder


def zarr_store(folder, version=2, changes=None):
    zarr = pytest.importorskip("zarr")
    states = np.concatenate([s[:-1] for s in STATES])
    arrays = {
        "data/state": states,
        "data/img": frames(states),
        "data/action": states + 0.5,
        "meta/episode_ends": np.int64([3, 5]),
    }
    root = zarr.open_group(folder / "buffer.zarr", mode="w", zarr_format=version)
    root.attrs["robot"] = "ur5"
    for name, x in (arrays | (changes or {})).items():
        if x is not None:
            root.create_array(name, data=x, chunks=(2, *x.shape[1:]))
    return folder / "buffer.zarr"


def zipped(store, prefix=""):
    with zipfile.ZipFile(path := store.with_suffix(".zip"), "w") as archive:
        for file in sorted(store.rglob("*")):
            if file.is_file():
                archive.write(file, prefix + file.relative_to(store).as_posix())
    return path


def _varint(number):
    number %= 1 << 64
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def example(values):
    """A `tf.train.Example` of lists of bytes and arrays of numbers."""

    def feature(x):
        if isinstance(x, list):
            return _field(1, b"".join(_field(1, string) for string in x))
        if x.dtype.kind == "f":
            return _field(2, _field(1, x.astype("<f4").tobytes()))
        return _field(3, _field(1, b"".join(_varint(int(n)) for n in x.flat)))

    entries = (_field(1, key.encode()) + _field(2, feature(x)) for key, x in values.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def record(data):
    def checked(data):
        crc = pytest.importorskip("google_crc32c").value(data)
        return data + struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % (1 << 32))

    return checked(struct.pack("<Q", len(data))) + checked(data)


def tensor(dtype, *shape, encoding="none", kind="tensor"):
    dimensions = {"dimensions": list(map(str, shape))} if shape else {}
    return {kind: {"shape": dimensions, "dtype": dtype, "encoding": encoding}}


def rlds(folder, changes=None, splits=("train", "val")):
    """A shard for each episode, of which only the first split has both.

    `changes` has pairs of a feature's JSON and a function of the states, or None.
    """
    usual = {
        "steps/observation/state": (tensor("float32", 1), lambda s: s),
        "steps/observation/image": (
            tensor("uint8", 8, 8, 3, kind="image"),
            lambda s: list(map(encode, frames(s))),
        ),
        "steps/observation/depth": (
            tensor("float64", 2, encoding="zlib"),
            lambda s: [zlib.compress(np.float64([x, 0.1]).tobytes()) for x in s[:, 0]],
        ),
        "steps/action": (tensor("float32", 1), lambda s: np.append(s[:-1] + 0.5, 0)),
        "steps/reward": (tensor("float32"), lambda s: np.append(s[:-1] + 1, 0)),
        "steps/language_instruction": ({"text": {}}, lambda s: [b"lift" * len(s)] * len(s)),
        "steps/is_first": (tensor("bool"), lambda s: flags(len(s), 0)),
        "steps/is_last": (tensor("bool"), lambda s: flags(len(s), len(s) - 1)),
        "steps/is_terminal": (tensor("bool"), lambda s: s == 12),
        "episode_metadata/episode_id": (tensor("int32"), lambda s: np.int64(-30 * s[0])),
    }
    keys = {key: pair for key, pair in (usual | (changes or {})).items() if pair}
    tree = {}
    for key, (node, _) in keys.items():
        parent = tree
        for name in key.split("/"):
            parent = parent.setdefault("featuresDict", {"features": {}})["features"]
            parent = parent.setdefault(name, {})
        parent |= node
    top = tree["featuresDict"]["features"]
    top["steps"] = {"sequence": {"feature": top["steps"], "length": "-1"}}
    (folder / "features.json").write_text(json.dumps(tree))
    listed = []
    for split in splits:
        episodes = STATES[split != splits[0] :]
        listed.append({"name": split, "shardLengths": ["1"] * len(episodes)})
        for i, states in enumerate(episodes):
            data = record(example({key: make(states) for key, (_, make) in keys.items()}))
            (folder / f"toy-{split}.tfrecord-{i:05}-of-{len(episodes):05}").write_bytes(data)
    info = {"name": "toy", "version": "1.0.0", "fileFormat": "tfrecord", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def imitation(folder):
    """What imitation wrote of other episodes. See `written/write.py`."""
    pytest.importorskip("pyarrow")
    return Path(shutil.copytree(WRITTEN / "imitation", folder / "final.npz"))


def ogbench(folder):
    """Other episodes. See `written/write.py`."""
    return Path(shutil.copy(WRITTEN / "ogbench.npz", folder))


BUILDERS = {
    "robomimic": robomimic,
    "maniskill": maniskill,
    "aloha": aloha,
    "aloha-jpeg": lambda folder: aloha(folder, compress=True),
    "rlds": rlds,
    "zarr-2": zarr_store,
    "zarr-3": lambda folder: zarr_store(folder, 3),
    "zarr-zip": lambda folder: zipped(zarr_store(folder)),
    "episode_npz": episode_npz,
    "ogbench": ogbench,
    "imitation": imitation,
}
"""Each fills an empty folder and gives the path to read. The format is the name up to any dash."""
