"""lerobot's tools on folders that we write, and our reading of what they leave."""

import shutil

import numpy as np
import pytest

import garage_batches as gb
from tests.formats.files import endings, read_warned
from tests.formats.lerobot_files import filmed_runs, noisy_runs, numbers_in, row_numbers
from tests.lerobot import reference
from tests.lerobot.test_writing import write


def labelled(lengths, tasks):
    return noisy_runs(lengths).with_episode_infos(
        task=np.array([*tasks]), goal=np.arange(len(tasks))
    )


def merge(folder, *sources, **options):
    from lerobot.datasets.dataset_tools import merge_datasets

    return merge_datasets(list(map(reference.load, sources)), "local/merged", folder, **options)


def delete(folder, source, episodes):
    from lerobot.datasets.dataset_tools import delete_episodes

    return delete_episodes(reference.load(source), episodes, folder)


def assert_same_steps(back, batch, pixel_error=0):
    """All that the format itself holds."""
    np.testing.assert_array_equal(back.actions, batch.actions)
    np.testing.assert_array_equal(back.rewards, batch.rewards)
    np.testing.assert_allclose(back.observations["top"], batch.observations["top"], 0, pixel_error)
    tasks = (x.episode_infos_by_episode["task"].tolist() for x in (back, batch))
    assert (endings(back), next(tasks)) == (endings(batch), next(tasks))
    assert back.unknown == {"final_observations"}


def test_the_merge_command(tmp_path):
    first, second = labelled([5, 3], "ab"), labelled([2, 4, 1], "cba")
    roots = [str(write(batch, tmp_path / name)) for batch, name in ((first, "a"), (second, "b"))]
    reference.run(
        "edit_dataset",
        *("--new_repo_id=local/merged", f"--new_root={tmp_path / 'merged'}"),
        *("--operation.type=merge", "--operation.repo_ids=[local/a,local/b]"),
        f"--operation.roots=[{','.join(roots)}]",
    )
    both = gb.TrajectoryBatch.concatenate(first, second)
    assert_same_steps(gb.read(tmp_path / "merged"), both)
    for decoder in reference.DECODERS:
        frames = reference.column(
            reference.load(tmp_path / "merged", decoder=decoder), "observation.top"
        )
        np.testing.assert_array_equal(frames, both.observations["top"])


def test_the_delete_command(tmp_path):
    batch = labelled([3] * 4, "abca")
    reference.run(
        "edit_dataset",
        *("--repo_id=local/set", f"--root={write(batch, tmp_path / 'set')}"),
        *("--new_repo_id=local/less", f"--new_root={tmp_path / 'less'}"),
        *("--operation.type=delete_episodes", "--operation.episode_indices=[0]"),
    )
    assert_same_steps(gb.read(tmp_path / "less"), batch[1:])
    shutil.copytree(tmp_path / "set/meta/garage_batches", tmp_path / "less/meta/garage_batches")
    assert gb.read(tmp_path / "less") == batch[1:]


def test_deleting_and_merging_in_turn(tmp_path):
    batch = labelled([3, 4], "ab")
    delete(tmp_path / "less", write(batch, tmp_path / "set"), [0])
    merge(tmp_path / "merged", tmp_path / "set", tmp_path / "less", tmp_path / "set")
    assert_same_steps(gb.read(tmp_path / "merged"), batch[[0, 1, 1, 0, 1]])
    # The episodes now share a video, which lerobot encodes again in YUV.
    delete(tmp_path / "cut", tmp_path / "merged", [1, 3])
    assert_same_steps(gb.read(tmp_path / "cut"), batch[[0, 1, 1]], pixel_error=2)
    merge(tmp_path / "again", tmp_path / "cut", tmp_path / "set", concatenate_videos=False)
    assert_same_steps(gb.read(tmp_path / "again"), batch[[0, 1, 1, 0, 1]], pixel_error=2)


@pytest.mark.parametrize("compression", ["h264", "av1", "jpeg"])
def test_compressed_cameras_are_merged_and_cut(tmp_path, compression):
    source = write(filmed_runs([3, 4]), tmp_path / "set", compression=compression)
    merge(tmp_path / "merged", source, source)
    delete(tmp_path / "less", tmp_path / "merged", [0, 3])
    back = gb.read(tmp_path / "less")
    assert numbers_in(back.observations["top"]) == row_numbers({1: 4, 0: 3})


def test_infos_are_merged_and_cut(tmp_path):
    infos = {"said": np.array([*"abcde"]), "words": np.full((5, 2), "a"), "index": np.arange(5)}
    batch = filmed_runs([2, 1, 2]).evolve(env_infos=infos)
    batch = batch.with_agent_infos(code=np.eye(5, 4, dtype=np.float32))
    merge(tmp_path / "merged", write(batch, tmp_path / "set"), tmp_path / "set")
    delete(tmp_path / "less", tmp_path / "merged", [0, 1, 5])
    shutil.copytree(tmp_path / "set/meta/garage_batches", tmp_path / "less/meta/garage_batches")
    back, expected = gb.read(tmp_path / "less"), batch[[2, 0, 1]]
    exact = {"observations": expected.observations, "last_observations": back.last_observations}
    assert back.evolve(**exact) == expected


def test_a_picture_that_is_no_camera_is_merged(tmp_path):
    grey = noisy_runs([2, 3], (8, 8)).observations["top"]
    source = write(filmed_runs([2, 3]).with_agent_infos(image=grey), tmp_path / "set")
    merge(tmp_path / "merged", source, source)
    back = gb.read(tmp_path / "merged").env_infos["agent_infos.image"]
    np.testing.assert_array_equal(back, [*grey, *grey])


@pytest.mark.parametrize(("name", "compression"), [("image", None), ("video", "av1")])
def test_a_copy_merges_with_its_source(real_data, tmp_path, name, compression):
    source = real_data / f"lerobot/derived-v30-{name}"
    gb.write(
        gb.Dataset(source).select([1]), tmp_path / "copy", format="lerobot", compression=compression
    )
    merge(tmp_path / "merged", source, tmp_path / "copy")
    back, expected = gb.read(tmp_path / "merged"), gb.read(source)[[0, 1, 2, 1]]
    np.testing.assert_array_equal(back.actions, expected.actions)
    error = abs(back.observations["image"].astype(int) - expected.observations["image"])
    assert error.mean((1, 2, 3)).max() <= 3 * bool(compression)


def test_an_edit_in_place_keeps_our_fields(tmp_path):
    from lerobot.datasets.dataset_tools import modify_tasks

    batch = labelled([3, 4], "ab")
    modify_tasks(reference.load(write(batch, tmp_path)), episode_tasks={1: "z"})
    assert gb.read(tmp_path) == batch.with_episode_infos(task=np.array([*"az"]))


def test_lerobot_records_more_episodes_into_our_folder(tmp_path):
    from lerobot.datasets import LeRobotDataset

    batch = labelled([3, 4], "ab")
    recording = LeRobotDataset.resume("local/set", write(batch, tmp_path, compression="jpeg"))
    for last in (False, True):
        step = {"observation.top": batch.observations["top"][0], "action": np.float32([7, 7])}
        step |= {"next.reward": np.ones(1, batch.rewards.dtype), "task": "c"}
        recording.add_frame(
            step | {"next.done": np.array([last]), "next.truncated": np.array([False])}
        )
    recording.save_episode()
    recording.finalize()
    back, warned = read_warned(tmp_path)
    assert "At episode 2 step 0" in warned
    assert back.episode_infos_by_episode["task"].tolist() == [*"abc"]
    assert back.episode_infos_by_episode["last_observation_missing"].tolist() == [
        False,
        False,
        True,
    ]
    assert back.terminals.nonzero()[0].tolist() == [8]
