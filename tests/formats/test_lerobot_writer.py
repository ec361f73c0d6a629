"""Writing LeRobot folders. tests/lerobot has the real lerobot load them."""

import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.formats import writer
from garage_batches.formats.lerobot import statistics as lerobot_statistics
from garage_batches.formats.lerobot import writer as lerobot_writer
from garage_batches.formats.reader import Reader
from tests.builders import MID, TERMINAL, TIMEOUT, runs, two_episodes
from tests.formats.files import read_warned
from tests.formats.lerobot_files import (
    EPISODES,
    edit_info,
    edit_table,
    filmed_runs,
    lerobot_set,
    numbers_in,
    rich_runs,
    row_numbers,
)

pq, _, _ = map(pytest.importorskip, ("pyarrow.parquet", "av", "PIL"))


def write(batch, path, **metadata):
    gb.write(batch, path, format="lerobot", metadata={"fps": 10} | metadata)
    return path


def write_lossy(batch, path):
    with pytest.warns(gb.DataWarning, match="close but not exact") as caught:
        write(batch, path)
    assert len(caught) == 1
    return path


def meta(folder, name):
    return json.loads((folder / f"meta/{name}.json").read_text())


@pytest.fixture
def in_small_files(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 1)
    monkeypatch.setattr(lerobot_writer, "_DATA_MB", 0)
    monkeypatch.setattr(lerobot_writer, "_VIDEO_SECONDS", 0.8)
    monkeypatch.setattr(lerobot_writer, "_FILES_IN_CHUNK", 2)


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


@pytest.mark.parametrize("channels_first", [False, True])
def test_every_row_and_final_observation_has_its_frame(tmp_path, in_small_files, channels_first):
    batch = filmed_runs([5, 3, 4, 9], channels_first)
    back = gb.read(write_lossy(batch, tmp_path))
    axes = (0, 2, 3, 1) if channels_first else (0, 1, 2, 3)
    assert numbers_in(back.observations["top"].transpose(axes)) == row_numbers([5, 3, 4, 9])
    assert numbers_in(back.last_observations["top"].transpose(axes)) == [5, 103, 204, 309]
    exact = {"observations": batch.observations, "last_observations": batch.last_observations}
    assert back.evolve(**exact) == batch
    assert [len([*tmp_path.glob(f"{kind}/**/file-*")]) for kind in ("data", "videos")] == [4, 3]


def test_another_set_keeps_its_names_tasks_and_missing_finals(tmp_path):
    source = lerobot_set(tmp_path / "old", "v2.0")
    edit_info(source, lambda info: info["features"]["action"].update(names=["x", "y", "z"]))
    with Reader(source) as reader, pytest.warns(gb.DataWarning, match="not exact"):
        write(batch := gb.read(source), tmp_path / "new", **reader.metadata)
    info, back = meta(tmp_path / "new", "info"), gb.read(tmp_path / "new")
    assert (info["robot_type"], info["features"]["action"]["names"]) == ("arm", ["x", "y", "z"])
    assert info["features"]["observation.images.top"]["dtype"] == "video"
    for key, x in batch.episode_infos_by_episode.items():
        assert (back.episode_infos_by_episode[key] == x).all()
    frames, finals = back.observations["images.top"], back.last_observations["images.top"]
    assert (frames[[4, 7, 11]] == finals).all()


def test_metadata_comes_back(tmp_path):
    given = {"fps": 29.97, "env_id": "Door-v0", "episode_seeds": [7, None], "splits": "mine"}
    with Reader(write(two_episodes(), tmp_path, **given)) as reader:
        assert {key: reader.metadata[key] for key in given} == given


def test_the_formats_own_columns_suffice(tmp_path):
    batch = runs([[1, 2, 3], [4, 5], [6, 7]], [TERMINAL, TIMEOUT, MID], [1.0, 2, 3, 4])
    edit_info(write(batch, tmp_path, task="walk"), lambda info: info.pop("garage_batches"))
    back = gb.read(tmp_path)
    assert back.observations["state"].tolist() == [[1], [2], [4], [6]]
    assert (back.rewards == batch.rewards).all()
    assert (back.step_types == batch.step_types).all()
    assert back.episode_infos_by_episode["task"].tolist() == ["walk"] * 3


def test_a_part_of_what_was_written_keeps_its_own_fields(tmp_path, in_small_files):
    batch = rich_runs()
    write(batch, tmp_path, episode_seeds=[7, 8, 9])
    (tmp_path / "data/chunk-000/file-000.parquet").unlink()
    assert read_warned(tmp_path)[0] == batch[1:]
    with Reader(tmp_path) as reader:
        assert reader.metadata["episode_seeds"] == [8, 9]


@pytest.mark.parametrize("change", ["rows", "own files"])
def test_own_fields_that_no_longer_fit_are_left_out(tmp_path, change):
    write(two_episodes(), tmp_path)
    if change == "rows":
        edit_table(tmp_path / "data/chunk-000/file-000.parquet", lambda rows: rows[1:])
    else:
        shutil.rmtree(tmp_path / "meta/garage_batches")
    batch, warned = read_warned(tmp_path)
    assert "read as any other LeRobot folder" in warned
    assert batch.last_observations["state"].tolist() == [[4], [103]]


def test_statistics(tmp_path, in_small_files, monkeypatch):
    monkeypatch.setattr(lerobot_statistics, "_BLOCK_VALUES", 14)
    batch = filmed_runs([5, 3, 40])
    stats = meta(write_lossy(batch, tmp_path), "stats")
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
        statistics.add(rows, is_camera=False)
    assert sum(map(len, statistics._sample)) <= 2000
    assert statistics.summary()["q50"] == pytest.approx([25_000], abs=2000)


@pytest.mark.parametrize("shape", [(7, 7, 3), (32, 32), (32, 32, 4)])
def test_bytes_that_are_no_colour_camera_stay_exact(tmp_path, shape):
    cells = np.random.default_rng(0).integers(256, size=(7, *shape), dtype=np.uint8)
    batch = two_episodes().to_trajectories()
    spec = gb.EnvSpec(spaces.Box(0, 255, shape, np.uint8), batch.env_spec.action_space)
    batch = batch.evolve(env_spec=spec, observations=cells, last_observations=cells[:2])
    assert gb.read(write(batch, tmp_path)) == batch


def test_an_info_that_lerobot_cannot_load_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(gb.DataWarning, match=r"env_infos\['words'\].*left out"):
        write(two_episodes(env_infos={"words": np.full((7, 2), "a")}), tmp_path)
    assert gb.read(tmp_path) == two_episodes().to_trajectories()


@pytest.mark.parametrize("metadata", [None, {"fps": 0}, {"fps": "30"}, {"fps": True}])
def test_fps_is_required(tmp_path, metadata):
    with pytest.raises(ValueError, match='"fps": 30'):
        gb.write(two_episodes(), tmp_path / "set", format="lerobot", metadata=metadata)
    assert not [*tmp_path.iterdir()]


def test_no_runs_are_refused(tmp_path):
    with pytest.raises(gb.StorageError, match="no runs"):
        write(two_episodes()[:0], tmp_path / "set")
