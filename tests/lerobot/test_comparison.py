"""Our windows against lerobot's, on folders that it wrote and on folders that we wrote."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.formats import writer
from garage_batches.formats.lerobot import writer as lerobot_writer
from tests.formats.lerobot_files import filmed_runs, frames_of, numbers_in, rich_runs, row_numbers
from tests.lerobot import reference

SEEN, ACTED = [-1, 0], list(range(-1, 15))


def assert_same_windows(folder, every=1):
    """At every anchor, in order: each observation, the actions, their masks, and the task."""
    with gb.Dataset(folder) as dataset:
        offsets = {"observations": SEEN, "actions": ACTED, "episode_infos": [0]}
        sampler = gb.WindowSampler(dataset, offsets=offsets, padding="repeat")
        keys = list(dataset.env_spec.observation_space)
        wanted = {f"observation.{key}": SEEN for key in keys} | {"action": ACTED}
        theirs = reference.load(folder, wanted, dataset.metadata["fps"])
        assert len(sampler) == len(theirs)
        edges = np.cumsum(dataset.lengths)[:, None] + np.arange(-16, 2)
        for row in np.union1d(range(0, len(theirs), every), edges % len(theirs)).tolist():
            ours, item = sampler[row], theirs[row]
            np.testing.assert_array_equal(ours.actions[0], item["action"])
            np.testing.assert_array_equal(~ours.valids["actions"][0], item["action_is_pad"])
            assert ours.episode_infos["task"][0, 0] == item["task"]
            for key in keys:
                name, x = f"observation.{key}", ours.observations[key][0]
                expected = reference.as_bytes(item[name]) if x.dtype == np.uint8 else item[name]
                np.testing.assert_array_equal(x, expected)
                is_pad = item[f"{name}_is_pad"]
                np.testing.assert_array_equal(~ours.valids["observations"][0], is_pad)


def write(batch, folder, fps=10):
    gb.write(batch, folder, format="lerobot", metadata={"fps": fps})
    return folder


def test_windows_of_a_set_that_lerobot_records(tmp_path):
    names, size = ["height", "width", "channels"], (64, 96)
    features = {
        "observation.images.top": {"dtype": "video", "shape": (*size, 3), "names": names},
        "observation.images.wrist": {"dtype": "image", "shape": (*size, 3), "names": names},
        "observation.grid": {"dtype": "float32", "shape": (2, 3), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    recording = reference.create(tmp_path / "set", features, 30)
    for episode, length in enumerate([19, 2, 7]):
        for number in row_numbers({episode: length}):
            top, wrist = frames_of([number, number + 1000], size)
            values = top, wrist, np.float32(number + np.eye(2, 3)), np.float32([number, -number])
            recording.add_frame(dict(zip(features, values, strict=True), task=f"task {episode}"))
        recording.save_episode()
    recording.finalize()
    assert_same_windows(tmp_path / "set")


@pytest.mark.parametrize("name", ["derived-v30-video", "derived-v30-image"])
def test_windows_of_real_sets(real_data, name):
    assert_same_windows(real_data / "lerobot" / name, every=11)


@pytest.mark.filterwarnings("ignore:.*close but not exact")
@pytest.mark.parametrize("fps", [10, 29.97])
def test_lerobot_finds_the_right_frame_at_every_row_that_we_write(tmp_path, monkeypatch, fps):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 1)
    monkeypatch.setattr(lerobot_writer, "_DATA_MB", 0)
    monkeypatch.setattr(lerobot_writer, "_VIDEO_SECONDS", 8 / fps)
    monkeypatch.setattr(lerobot_writer, "_FILES_IN_CHUNK", 2)
    lengths = [5, 1, 2, 17, 4]
    batch = filmed_runs(lengths).with_episode_infos(task=np.array([*"abcba"]))
    items = list(reference.load(write(batch, tmp_path, fps)))
    frames = np.stack([reference.as_bytes(item["observation.top"]) for item in items])
    assert numbers_in(frames) == row_numbers(lengths)
    assert [item["action"][0] for item in items] == row_numbers(lengths)
    assert [2 * item["next.reward"] for item in items] == row_numbers(lengths)
    assert [item["task"] for item in items] == np.repeat([*"abcba"], lengths).tolist()
    assert_same_windows(tmp_path)


@pytest.mark.filterwarnings("ignore:.*close but not exact")
def test_lerobot_finds_frames_late_in_a_long_recording(tmp_path):
    lengths, fps = [97] * 30, 0.7
    theirs = reference.load(write(filmed_runs(lengths), tmp_path, fps))
    for row in range(2700, 2910, 3):
        frame = reference.as_bytes(theirs[row]["observation.top"])
        assert numbers_in(frame) == row_numbers(lengths)[row]


def test_lerobot_loads_nests_text_and_infos(tmp_path):
    batch = rich_runs()
    items = list(reference.load(write(batch, tmp_path)))
    grids = np.stack([item["observation.arm.0"] for item in items])
    np.testing.assert_array_equal(grids, batch.observations["arm"][0])
    assert [item["observation.a_b_"] for item in items] == batch.observations["a_b"].tolist()
    assert [item["task"] for item in items] == batch.env_infos["task"].tolist()
    assert [item["info.index"] for item in items] == [50, 51, 52, 53, 54]
    assert [item["next.done"] for item in items] == [False, True, True, False, False]


@pytest.mark.filterwarnings("ignore:.*close but not exact")
def test_lerobots_policies_find_their_features_and_statistics(tmp_path):
    meta = reference.load(write(filmed_runs([5, 3]), tmp_path)).meta
    from lerobot.datasets.compute_stats import aggregate_stats
    from lerobot.datasets.utils import dataset_to_policy_features

    features = dataset_to_policy_features(meta.features)
    kinds = {name: (feature.type.name, feature.shape) for name, feature in features.items()}
    assert kinds == {"observation.top": ("VISUAL", (3, 32, 48)), "action": ("ACTION", (2,))}
    for name, shape in (("observation.top", (3, 1, 1)), ("action", (2,))):
        keys = ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")
        assert {meta.stats[name][key].shape for key in keys} == {shape}
    assert aggregate_stats([meta.stats] * 2)["action"]["count"] == 16
