"""What holds for every format of `builders`, and the real sets that there are of them."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from garage_batches.files.containers.images import Images
from tests.formats import builders
from tests.formats.builders import BUILDERS, frames


@pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")
@pytest.mark.parametrize("name", BUILDERS)
def test_in_place_it_is_what_read_gives(tmp_path, name):
    path, format = BUILDERS[name](tmp_path), name.partition("-")[0]
    batch = gb.read(path, format=format)
    with gb.Dataset(path, format=format if format == "ogbench" else None) as dataset:
        assert dataset[:] == pickle.loads(pickle.dumps(dataset))[:] == batch
        samples = (gb.TransitionSampler(x, seed=0).sample(16) for x in (dataset, batch))
        assert next(samples) == next(samples)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["aloha-jpeg", "rlds", "zarr-zip", "episode_npz"])
@pytest.mark.posix("fork")
def test_threads_and_forks_sample_at_once(tmp_path, name):
    path = BUILDERS[name](tmp_path)
    expected = gb.TransitionSampler(gb.read(path), seed=0).sample(8)
    with gb.Dataset(path) as dataset:

        def check(_=None):
            for _ in range(10):
                assert gb.TransitionSampler(dataset, seed=0).sample(8) == expected

        check()
        children = [multiprocessing.get_context("fork").Process(target=check) for _ in range(2)]
        for child in children:
            child.start()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(check, range(2)))
        for child in children:
            child.join(60)
        assert [child.exitcode for child in children] == [0, 0]


@pytest.mark.parametrize("name", ["aloha-jpeg", "rlds"])
def test_only_the_frames_that_are_sampled_are_decoded(tmp_path, name, monkeypatch):
    decoded, decode = [], Images._decode
    monkeypatch.setattr(Images, "_decode", lambda *args: decoded.append(1) or decode(*args))
    with gb.Dataset(BUILDERS[name](tmp_path), unknown_ending="terminated") as dataset:
        assert not decoded
        gb.TransitionSampler(dataset)[np.array([0])]
        assert len(decoded) == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("robomimic", {"env_id": "Lift", "fps": 20, "total": 5}),
        ("maniskill", {"env_id": "PickCube-v1", "episode_seeds": [7, 8], "control_mode": "pd"}),
        ("aloha", {"sim": False}),
        ("rlds", {"name": "toy", "version": "1.0.0", "split": "train"}),
        ("zarr-2", {"robot": "ur5"}),
        ("zarr-3", {"robot": "ur5"}),
    ],
)
def test_provenance_is_metadata(tmp_path, name, expected):
    with gb.Dataset(BUILDERS[name](tmp_path)) as dataset:
        assert {key: dataset.metadata[key] for key in expected} == expected


def test_attributes_that_json_lacks_become_text(tmp_path):
    path = builders.robomimic(tmp_path)
    builders.set_attributes(path, "data", gains=[1, np.inf], note=np.bytes_(b"\xff"), odd="{")
    with gb.Dataset(path) as dataset:
        found = [dataset.metadata[key] for key in ("gains", "note", "odd")]
    assert found == [[1, "inf"], "\\xff", "{"]


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("rlds", "google_crc32c", "rlds"),
        ("rlds", "PIL.Image", "rlds"),
        ("zarr-zip", "zarr", "zarr"),
        ("maniskill", "h5py", "hdf5"),
        ("imitation", "pyarrow", "parquet"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, name, module, extra, monkeypatch):
    path = BUILDERS[name](tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"'{extra}' extra"):
        gb.read(path)


def test_a_folder_of_data_sets_lists_them(tmp_path):
    for name in ("can", "lift"):
        (tmp_path / name).mkdir()
    with pytest.raises(gb.StorageError, match=r"pass one of them: \['can', 'lift'\]"):
        gb.read(tmp_path)


def test_episodes_may_differ_in_their_infos(tmp_path):
    builders.episode_npz(tmp_path)
    with np.load(first := tmp_path / "20240101T000000_2_4.npz") as keys:
        np.savez(tmp_path / "20240101T000000_11_4.npz", **keys, log_view=frames(range(4)))
    with gb.Dataset(first.parent) as dataset:
        assert dataset[:] == gb.read(tmp_path)
        assert dataset[:].env_infos["_log_view"].tolist() == [False] * 5 + [True] * 3


ENDS, REWARDS, FINALS = {"endings"}, {"rewards"}, {"final_observations"}


# The figures were taken from the files with h5py, numpy, zarr and protobuf.
@pytest.mark.parametrize(
    ("name", "needs", "lengths", "steps", "actions", "rewards", "unknown"),
    [
        ("robomimic/robosuite-lift", "h5py", [482, 510, 392], 1384, -955.1, None, ENDS | FINALS),
        ("maniskill/ms3-pickcube/trajectory.h5", "h5py", [50, 50], 100, -32.4716, 2.1808, set()),
        ("maniskill/ms2-pickcube/trajectory.h5", "h5py", [11, 11, 18, 8], 92, 87.5627, None, ENDS),
        ("rlds/bridge", "google_crc32c", [10] * 25, 250, 179.1919, 0, ENDS | FINALS),
        ("zarr/pusht-v2", "zarr", [137, 145, 231], 24644, 15542270, None, ENDS | FINALS),
        ("episode-npz/ivideogpt-door-lock", "numpy", [100] * 5, 500, -770.4175, 8320.7831, ENDS),
    ],
)
def test_real_sets_keep_every_row(
    real_data, name, needs, lengths, steps, actions, rewards, unknown
):
    pytest.importorskip(needs)
    with gb.Dataset(real_data / name) as dataset:
        assert (dataset.num_steps, dataset.lengths[: len(lengths)].tolist()) == (steps, lengths)
        assert dataset.actions.sum(dtype=float) == pytest.approx(actions, abs=2e-4)
        assert dataset.unknown == (unknown | REWARDS if rewards is None else unknown)
        if rewards is None:
            with pytest.raises(gb.UnknownError, match="with_rewards"):
                _ = dataset.total_rewards
            with pytest.raises(gb.UnknownError, match="with_rewards"):
                gb.returns_to_go(dataset[:2], gamma=0.99)
        else:
            assert dataset.rewards.sum(dtype=float) == pytest.approx(rewards, abs=2e-4)
    if needs != "zarr":  # which takes seconds
        assert main(["check", str(real_data / name)]) == 0


def test_a_real_rlds_frame_is_the_jpeg_in_its_record(real_data):
    pytest.importorskip("google_crc32c")
    decode = pytest.importorskip("simplejpeg").decode_jpeg
    data = (real_data / "rlds/bridge/bridge_dataset-val.tfrecord-00000-of-00001").read_bytes()
    jpeg = data[data.index(b"\xff\xd8\xff", data.index(b"steps/observation/image_1")) :]
    with gb.Dataset(real_data / "rlds/bridge", split="val") as dataset:
        frame = dataset[:1].observations["image_1"][0]
    assert abs(frame.astype(int) - decode(jpeg)).mean() < 1 < frame.std()
