"""Everything that users may have stored with 0.3.0 opens, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from tests.released import examples_0_3_0 as examples
from tests.released.examples_0_2_0 import METADATA, filmed, four_runs
from tests.released.test_release_0_2_0 import assert_equal_but_for_loss, require, unpickled

FOLDER = Path(__file__).parent / "0.3.0"


def old(name):
    return unpickled(name, FOLDER, FOLDER)


@pytest.mark.parametrize("name", examples.stored())
def test_a_folder_or_an_export_reads_back(name):
    format, expected = examples.stored()[name]
    require(name if format == "dataset" else format)
    found = gb.load(FOLDER / name) if format == "dataset" else gb.read(FOLDER / name)
    assert found == expected
    assert found.unknown == expected.unknown
    if isinstance(expected, gb.RunBatch):
        with gb.Dataset(FOLDER / name) as dataset:
            assert {key: dataset.metadata[key] for key in METADATA} == METADATA


def test_jpeg_frames():
    require("jpeg")
    assert_equal_but_for_loss(gb.load(FOLDER / "jpeg"), four_runs(True, True))


@pytest.mark.parametrize("format", ["dataset", "lerobot"])
def test_a_recording_reads_back_and_can_be_continued(format, tmp_path):
    require(format)
    shutil.copytree(FOLDER / f"recorded_{format}", tmp_path / "more")
    examples.record(tmp_path / "more", format, 21)
    runs = gb.read(tmp_path / "more")
    np.testing.assert_equal(dict(runs.observations), filmed([1, 2, 11, 12, 21, 22]))
    np.testing.assert_equal(dict(runs.last_observations), filmed([3, 13, 23]))
    assert runs.rewards.tolist() == [2, 3, 12, 13, 22, 23]
    assert runs.terminals.tolist() == [False, True] * 3
    assert runs.env_infos["t"].tolist() == [1, 2] * 3
    assert runs.episode_infos_by_episode["task"].tolist() == ["wipe"] * 3


@pytest.mark.parametrize("kind", ["saved", "pickled"])
@pytest.mark.parametrize("name", ["single", "vector", "compressed", "extended", "costs"])
def test_a_buffer_holds_what_it_held(name, kind):
    require("compressed")
    path = f"buffer_{name}"
    found = old(path) if kind == "pickled" else gb.TrajectoryBuffer.load(FOLDER / path)
    expected = examples.buffers()[name]
    if name in ("vector", "compressed"):  # which have a reset pending
        for buffer in (found, expected):
            examples.earlier.vector_step(buffer, 5)
    assert found.to_trajectories() == expected.to_trajectories()


@pytest.mark.parametrize("name", examples.samplers())
def test_a_samplers_state_goes_on(name):
    saved = json.loads((FOLDER / "states.json").read_text(encoding="utf-8"))[name]
    sampler = examples.samplers()[name]
    sampler.load_state_dict(saved["state"])
    assert sampler.sample(4).rewards.tolist() == saved["next"]


def test_a_pooled_normalizer():
    normalizer = gb.Normalizer.from_json((FOLDER / "normalizer.json").read_text(encoding="utf-8"))
    x = four_runs(False).observations
    np.testing.assert_allclose(normalizer.normalize(x), (x - x.mean()) / x.std(), atol=1e-6)


def test_pickled_batches_and_a_replay_buffer():
    batches, replay = examples.values()
    for name, expected in batches.items():
        assert old(name) == expected, name
    assert old("replay").sample_timesteps(16) == replay.sample_timesteps(16)


def test_a_pickled_view():
    require("zstd")
    runs = old("edited")[:]
    assert runs.observations["joints"][:, 0].tolist() == [2, 12, 13, 22, 32]
    assert runs.rewards.tolist() == [1, 3, 4, 6, 8]
