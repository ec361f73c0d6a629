"""Writing LeRobot folders. tests/lerobot has the real lerobot load them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.datasets.reading import Reader
from garage_batches.formats.lerobot import series
from garage_batches.formats.lerobot import statistics as lerobot_statistics
from garage_batches.tables import export
from tests.builders import MID, TERMINAL, TIMEOUT, runs, two_episodes
from tests.formats.lerobot_files import (
    EPISODES,
    filmed_runs,
    lerobot_set,
    noisy_runs,
    numbers_in,
    rich_runs,
    row_numbers,
)

pq, _, _ = map(pytest.importorskip, ("pyarrow.parquet", "av", "PIL"))


def write(batch, path, **metadata):
    gb.write(batch, path, format="lerobot", metadata={"fps": 10} | metadata)
    return path


def meta(folder, name):
    return json.loads((folder / f"meta/{name}.json").read_text())


@pytest.fixture
def in_small_files(monkeypatch):
    monkeypatch.setattr(export, "CHUNK_BYTES", 1)
    monkeypatch.setattr(series, "DATA_MB", 1e-6)
    monkeypatch.setattr(series, "_VIDEO_SECONDS", 0.8)
    monkeypatch.setattr(series, "FILES_IN_CHUNK", 2)


def test_nests_infos_endings_and_final_observations_come_back(tmp_path):
    batch = rich_runs()
    assert gb.read(write(batch, tmp_path)) == batch
    features = meta(tmp_path, "info")["features"]
    assert [name for name in features if name.startswith(("observation", "action"))] == [
        "observation.a_b",
        "observation.a_b_",
        "observation.arm.0",
        "observation.arm.1",
        "action",
    ]


def test_runs_that_start_in_mid_episode_come_back(tmp_path):
    batch = gb.crop(two_episodes(), starts=[1, 0], stops=[4, 1])
    assert gb.read(write(batch, tmp_path)) == batch


@pytest.mark.parametrize("shape", [(32, 48, 3), (3, 32, 48), (17, 49, 3)])
@pytest.mark.parametrize("high", [11, 256])
def test_every_pixel_comes_back(tmp_path, in_small_files, shape, high):
    batch = noisy_runs([5, 3, 4, 9], shape, high)
    assert gb.read(write(batch, tmp_path)) == batch
    assert gb.Dataset(tmp_path)[[3, 0]] == batch[[3, 0]]
    assert [len([*tmp_path.glob(f"{kind}/**/file-*")]) for kind in ("data", "videos")] == [4, 4]


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(("compression", "codec"), [("h264",) * 2, ("av1",) * 2, ("jpeg", None)])
def test_compression_changes_only_the_pixels(
    tmp_path, in_small_files, compression, codec, channels_first
):
    batch = filmed_runs([5, 3, 4, 9], channels_first)
    gb.write(batch, tmp_path, format="lerobot", metadata={"fps": 10}, compression=compression)
    back, axes = gb.read(tmp_path), (0, 2, 3, 1) if channels_first else (0, 1, 2, 3)
    assert numbers_in(back.observations["top"].transpose(axes)) == row_numbers([5, 3, 4, 9])
    assert numbers_in(back.last_observations["top"].transpose(axes)) == [5, 103, 204, 309]
    exact = {"observations": batch.observations, "last_observations": batch.last_observations}
    assert back.evolve(**exact) == batch
    feature = meta(tmp_path, "info")["features"]["observation.top"]
    assert feature.get("info", {}).get("video.codec") == codec
    assert len([*tmp_path.rglob("*.mp4")]) == 3 * bool(codec)


def test_a_missing_final_frame_is_the_last_one_as_it_was_compressed(tmp_path):
    source = gb.Dataset(lerobot_set(tmp_path / "old"))
    gb.write(source, tmp_path / "new", format="lerobot", compression="h264")
    back = gb.read(tmp_path / "new")
    frames, finals = back.observations["images.top"], back.last_observations["images.top"]
    assert (frames[[4, 7, 11]] == finals).all()


def test_metadata_comes_back(tmp_path):
    given = {"fps": 29.97, "env_id": "Door-v0", "episode_seeds": [7, None], "splits": "mine"}
    with Reader(write(two_episodes(), tmp_path, **given)) as reader:
        assert {key: reader.metadata[key] for key in given} == given


def test_the_formats_own_columns_suffice(tmp_path):
    batch = runs([[1, 2, 3], [4, 5], [6, 7]], [TERMINAL, TIMEOUT, MID], [1.0, 2, 3, 4])
    shutil.rmtree(write(batch, tmp_path, task="walk") / "meta/garage_batches")
    back = gb.read(tmp_path)
    assert back.observations["state"].tolist() == [[1], [2], [4], [6]]
    assert (back.rewards == batch.rewards).all()
    assert (back.step_types == batch.step_types).all()
    assert back.episode_infos_by_episode["task"].tolist() == ["walk"] * 3


def test_statistics(tmp_path, in_small_files, monkeypatch):
    monkeypatch.setattr(lerobot_statistics, "_BLOCK_VALUES", 14)
    batch = filmed_runs([5, 3, 40])
    stats = meta(write(batch, tmp_path), "stats")
    x = batch.actions.astype(float)
    expected = {"min": x.min(0), "max": x.max(0), "mean": x.mean(0), "std": x.std(0), "count": [48]}
    for key, value in (expected | {"q10": np.quantile(x, 0.1, 0)}).items():
        np.testing.assert_allclose(stats["action"][key], value)
    pixels = batch.observations["top"] / 255
    for key, value in {"mean": pixels.mean(), "std": pixels.std(), "max": 1}.items():
        assert np.shape(stats["observation.top"][key]) == (3, 1, 1)
        np.testing.assert_allclose(stats["observation.top"][key], value, atol=0.01)
    assert pq.read_table(tmp_path / EPISODES)["stats/action/max"][1].as_py() == [102, 102]


def test_quantiles_of_many_rows_come_from_a_bounded_and_even_sample(monkeypatch):
    monkeypatch.setattr(lerobot_statistics, "_SAMPLE_VALUES", 2000)
    statistics = lerobot_statistics.Statistics()
    for rows in np.split(np.arange(50_000)[:, None], 25):
        statistics.add(rows)
    assert sum(map(len, statistics._sample)) <= 2000
    assert statistics.summary()["q50"] == pytest.approx([25_000], abs=2000)


@pytest.mark.parametrize("shape", [(7, 7, 3), (32, 32), (32, 32, 4)])
def test_bytes_that_are_no_colour_camera_stay_exact(tmp_path, shape):
    cells = np.random.default_rng(0).integers(256, size=(7, *shape), dtype=np.uint8)
    batch = two_episodes().to_trajectories()
    spec = gb.EnvSpec(spaces.Box(0, 255, shape, np.uint8), batch.env_spec.action_space)
    batch = batch.evolve(env_spec=spec, observations=cells, last_observations=cells[:2])
    assert gb.read(write(batch, tmp_path)) == batch


def test_infos_that_lerobot_cannot_load_come_back(tmp_path):
    words = np.array([["a", "bc"]] * 6 + [["", "é"]])
    infos = {"words": words, "one": words[:, :1], "none": np.zeros((7, 0, 2), np.int8)}
    batch = two_episodes(env_infos=infos).to_trajectories()
    batch = batch.with_episode_infos(words=words[:2], none=np.zeros((2, 0)))
    assert gb.read(write(batch, tmp_path)) == batch
    assert not infos.keys() & meta(tmp_path, "info")["features"].keys()


def test_text_that_lerobot_would_take_for_messages_is_refused(tmp_path):
    with pytest.raises(gb.StorageError, match="language_events"):
        write(two_episodes(env_infos={"language_events": np.full(7, "go")}), tmp_path)


_KILLED_AT_A_MOVE = """
import itertools, os, sys
import garage_batches as gb
from tests.formats.lerobot_files import filmed_runs

def dying(move, moves=itertools.count()):
    return lambda *paths: os._exit(9) if next(moves) == int(sys.argv[2]) else move(*paths)

os.replace, os.rename = dying(os.replace), dying(os.rename)
gb.write(filmed_runs([2, 3]), sys.argv[1], format="lerobot", metadata={"fps": 10})
"""


def test_a_kill_while_the_files_move_into_an_empty_folder_leaves_no_data_set(tmp_path):
    for moves in range(9):
        (folder := tmp_path / str(moves)).mkdir()
        run = subprocess.run(
            [sys.executable, "-c", _KILLED_AT_A_MOVE, folder, str(moves)], check=False
        )
        if not run.returncode:
            break
        assert run.returncode == 9
        with pytest.raises(gb.StorageError):
            gb.read(folder)
    assert moves > 0
    assert gb.read(folder) == filmed_runs([2, 3])


@pytest.mark.parametrize("metadata", [None, {"fps": 0}, {"fps": "30"}, {"fps": True}])
def test_fps_is_required(tmp_path, metadata):
    with pytest.raises(ValueError, match='"fps": 30'):
        gb.write(two_episodes(), tmp_path / "set", format="lerobot", metadata=metadata)
    assert not [*tmp_path.iterdir()]


def test_no_runs_are_refused(tmp_path):
    with pytest.raises(gb.StorageError, match="no runs"):
        write(two_episodes()[:0], tmp_path / "set")
