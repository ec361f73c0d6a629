"""Folders that version 1 wrote must be read by every later release. Never write them again."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC, two_episodes
from tests.store.samples import assert_identical, everything, manifest_of, write_shards

KEPT = Path(__file__).with_name("version_1")


def shards():
    """What each shard of the folder "runs" was made from."""
    return [everything(), everything()[1].evolve(agent_infos={})]


def others():
    """What the other folders were made from."""
    return {
        "time_steps": two_episodes().to_time_steps()[3:5].evolve(discounts=np.float32([0, 0.5])),
        "segment": gb.SegmentBatch.from_arrays(
            env_spec=SCALAR_SPEC,
            observations=[[0.0, 1, 1, 10]],
            final_observations=[1.0],
            actions=[[0, 1, 1]],
            rewards=[[1, 0, 2]],
            step_types=[[3, 1, 0]],
            valids=[[True, False, True]],
        ),
        "episodes": two_episodes(),
    }


def test_runs_are_read():
    wanted = gb.TrajectoryBatch.concatenate(*shards(), fill_missing=True)
    assert_identical(gb.load(KEPT / "runs"), wanted)
    assert_identical(gb.Dataset(KEPT / "runs")[:], wanted)
    assert gb.load(KEPT / "runs").env_spec.observation_space["word"].character_list == tuple("béa")


@pytest.mark.parametrize("name", others())
def test_the_other_types_are_read(name):
    assert_identical(gb.load(KEPT / name), others()[name])


def test_runs_can_be_continued(tmp_path):
    folder = shutil.copytree(KEPT / "runs", tmp_path / "runs")
    write_shards(folder, [everything()], fill_missing=True)
    wanted = gb.TrajectoryBatch.concatenate(*shards(), everything(), fill_missing=True)
    assert gb.load(folder) == wanted


def test_files_of_one_block_are_written_as_version_1_wrote_them(tmp_path):
    def without_names(document):
        shards = [shard | {"name": 0, "marked": True} for shard in document["shards"]]
        return document | {"crc32": 0, "version": 3, "shards": shards}

    write_shards(tmp_path, shards(), fill_missing=True)
    assert without_names(manifest_of(tmp_path)) == without_names(manifest_of(KEPT / "runs"))


def test_json_zlib_and_numpy_are_enough_to_read_it():
    shard = manifest_of(KEPT / "runs")["shards"][0]
    folder = KEPT / "runs" / shard["name"]
    assert {file.name: zlib.crc32(file.read_bytes()) for file in folder.iterdir()} == shard["crc32"]
    assert np.load(folder / "observations.0.npy").tolist() == ["a", "", "bé", "aaa", "b"]
    assert np.load(folder / "actions.0.npy").tolist() == [-1, 0, 1, 0, -1]
