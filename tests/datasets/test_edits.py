"""What each edit of a Dataset gives, by hand, and what it refuses."""

import pickle
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.batches import open_table
from garage_batches.datasets import mapping
from garage_batches.files.containers import video
from garage_batches.store import codecs
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT, assert_frozen, two_episodes
from tests.formats.lerobot_files import CAMERA, lerobot_set, numbers_in
from tests.store.samples import pictures, write_shards


def saved(batch, folder, **metadata):
    gb.save(batch, folder, metadata=metadata)
    return gb.Dataset(folder)


@pytest.fixture
def dataset(tmp_path):
    batch = two_episodes(rewards=np.int8([100, 100, 3, 4, 5, 6, 7]))
    return saved(batch, tmp_path / "a", fps=30, episode_seeds=[7, 8], total=7)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """Episodes of 5, 3 and 4 steps, at 10 a second. Their endings and rewards are unknown."""
    pytest.importorskip("av")
    folder = lerobot_set(tmp_path_factory.mktemp("robot"))
    features = gb.Dataset(folder).metadata["features"]
    info = {"video.fps": 10, "video.codec": "h264", "video.height": 32, "has_audio": False}
    features = features | {
        "observation.state": features["observation.state"] | {"names": ["x", "y"], "fps": 10},
        "action": features["action"] | {"names": ["a", "b", "c"]},
        CAMERA: features[CAMERA] | {"info": info},
    }
    modality = {"state": {"arm": {"start": 0, "end": 2}}, "video": {"top": {}}}
    return gb.Dataset(folder).with_metadata(features=features, modality=modality)


def halved(frames):
    return frames[:, ::2, ::2]


def test_a_crop_is_the_functions(dataset):
    view = dataset.crop([0, 1], [2, 3])
    assert view[:] == gb.crop(dataset, starts=[0, 1], stops=[2, 3])
    assert dataset.crop(1)[:] == gb.crop(dataset, starts=1)
    assert view.observations.tolist() == [1, 2, 102, 103]
    assert view[:].last_observations.tolist() == [3, 104]
    assert view[:].step_types.tolist() == [FIRST, MID, MID, TIMEOUT]
    assert view.metadata == {"fps": 30, "episode_seeds": [7, None]}
    assert dataset.crop().metadata == dataset.metadata
    with pytest.raises(ValueError, match="leave no step of run 1"):
        dataset.crop(3)


def test_a_crop_keeps_its_own_bounds(dataset):
    stops = np.array([1, 2])
    view = dataset.crop(stops=stops)
    stops[:] = 3
    assert pickle.loads(pickle.dumps(view)).lengths.tolist() == [1, 2]


def test_resampling_merges_steps_and_keeps_every_reward_and_ending(dataset):
    batch = dataset.resample(15, actions="last")[:]
    assert batch.observations.tolist() == [1, 3, 101, 103]
    assert batch.last_observations.tolist() == [5, 104]
    assert batch.actions.tolist() == [1, 1, 1, 0]
    assert batch.rewards.tolist() == [200, 7, 11, 7]
    assert batch.step_types.tolist() == [FIRST, TERMINAL, FIRST, TIMEOUT]
    assert dataset.resample(20, actions="first").observations.tolist() == [1, 3, 4, 101, 103]
    assert dataset.resample(1e-300, actions="first").rewards.tolist() == [207, 18]


@pytest.mark.parametrize(
    ("box", "low", "high"),
    [
        (
            spaces.Box(np.float32([-1, 1, -np.inf]), np.float32([2, 2, 1])),
            [-3, 1, -np.inf],
            [6, 6, 3],
        ),
        (spaces.Box(1, 100, (3,), np.int8), [1] * 3, [300] * 3),
        (spaces.Box(0, 2**63 - 1, (3,), np.int64), [0] * 3, [2**63 - 1] * 3),
    ],
)
def test_summed_actions_have_wider_bounds_and_the_time_limit_follows(tmp_path, box, low, high):
    batch = two_episodes()
    spec = gb.EnvSpec(batch.env_spec.observation_space, box, 4, strict_bounds=True)
    batch = batch.evolve(env_spec=spec, actions=np.ones((7, 3), box.dtype))
    view = saved(batch, tmp_path / "a", fps=30).resample(10, actions="sum")
    space = view.env_spec.action_space
    assert (space.low.tolist(), space.high.tolist()) == (low, high)
    assert view[:].actions[:, 0].tolist() == [3, 1, 3]
    assert view.env_spec.max_episode_length == 2


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda x: x.resample(60, actions="first"), ValueError, "60 steps a second cannot"),
        (lambda x: x.resample(0, actions="first"), ValueError, "above 0"),
        (lambda x: x.resample(np.nan, actions="first"), ValueError, "above 0"),
        (lambda x: x.resample(10, actions="mean"), ValueError, "'first'"),
        (lambda x: x.resample(10, actions="sum"), ValueError, "Discrete space"),
        (lambda x: x.with_metadata(fps=None).resample(1, actions="sum"), ValueError, "fps=30"),
        (lambda x: x.rename({"a": "b"}), ValueError, "not a dict"),
        (lambda x: x.rename(["a", "b"]), TypeError, "old keys to strings"),
        (lambda x: x.map(observations={"a": abs}), ValueError, "'a', but observations has no keys"),
        (lambda x: x.map(actions=3), TypeError, "a function or a dict"),
        (lambda x: x.map(actions=lambda a: None), gb.BatchError, "gave a NoneType as actions"),
        (lambda x: x.map(actions=lambda a: a.repeat(2)), gb.BatchError, r"the shape \(2,\)"),
        (lambda x: x.map(actions=lambda a: a.astype(str)), gb.BatchError, "must give numbers"),
    ],
)
def test_an_edit_that_cannot_work_is_refused_at_once(dataset, edit, error, message):
    with pytest.raises(error, match=message):
        edit(dataset)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.where(x > 100, np.nan, x), "NaN"),
        (lambda x: x[:1], "a row for each row"),
        (lambda x: np.tile(x, (len(x), 1)), "shape"),
        (lambda x: x if len(x) == 1 else np.float64(x), "float64, but float32 at first"),
        (lambda x: x if len(x) == 1 else {"a": x}, "no longer an array"),
        (lambda x: {"a" if len(x) == 1 else "b": x}, r"observations\['a'\] is missing"),
    ],
)
def test_every_result_of_a_function_is_checked(dataset, function, message):
    view = dataset.map(observations=function)
    for read in (lambda: view[:], lambda: gb.TransitionSampler(view, seed=0).sample(32)):
        with pytest.raises(gb.BatchError, match=message):
            read()


def test_a_function_may_change_its_input_and_reuse_its_output(dataset):
    scratch = np.zeros(99, np.float32)

    def doubled(x):
        x *= 2
        scratch[: len(x)] = x
        return scratch[: len(x)]

    view = dataset.map(observations=doubled)
    assert [view[0].observations.tolist() for _ in range(2)] == [[2, 4, 6, 8]] * 2
    assert view[:].last_observations.tolist() == [10, 208]
    assert dataset.observations[0] == 1


def test_a_function_may_give_tensors(torch, dataset):
    view = dataset.map(observations=lambda x: (torch.from_numpy(x) + 1,))
    assert view[1].observations[0].tolist() == [102, 103, 104]


def test_a_function_of_a_nest_is_called_once_for_all_its_results(dataset, monkeypatch):
    calls = []

    def split(x):
        calls.append(len(x))
        return {"whole": x, "parts": (x // 100, x % 100 > 2)}

    view = dataset.map(observations=split)
    assert view.env_spec.observation_space["parts"][1] == spaces.Box(0, 1, (), bool)
    assert view[:].observations["parts"][0].tolist() == [0] * 4 + [1] * 3
    assert calls == [1, 7, 2]
    monkeypatch.setattr(mapping, "_CALL_BYTES", 12)
    assert dataset.map(observations=split)[:] == view[:]
    assert calls[3:8] == [1, 3, 3, 1, 2]


def test_threads_do_not_take_each_others_results(dataset):
    view = dataset.map(observations=lambda x: {"a": x, "b": -x})
    wrong = []

    def draw(seed):
        sampler = gb.TransitionSampler(view, seed=seed)
        for seen in (sampler.sample(3).observations for _ in range(50)):
            wrong.append((seen["a"] != -seen["b"]).any())

    threads = [threading.Thread(target=draw, args=(seed,)) for seed in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == [False] * 150


def test_text_passes_through_a_function(tmp_path):
    space = spaces.Dict(x=spaces.Box(0, 999, ()), say=spaces.Text(5))
    batch = two_episodes()
    batch = batch.evolve(
        env_spec=gb.EnvSpec(space, spaces.Discrete(2)),
        observations={"x": batch.observations, "say": np.array(["a"] * 6 + ["abc"])},
        last_observations={"x": batch.last_observations, "say": np.array(["b", "abcde"])},
    )
    view = saved(batch, tmp_path / "a").map(observations=lambda x: x | {"x": -x["x"]}).crop(1)
    assert view[1].next_observations["say"].tolist() == ["abc", "abcde"]
    assert set(gb.TransitionSampler(view).sample(99).next_observations["say"]) >= {"abcde", "abc"}
    assert saved(view, tmp_path / "b")[:] == view[:]


def test_an_empty_set_takes_every_edit(dataset):
    view = (
        dataset.select([])
        .crop(1)
        .resample(10, actions="last")
        .map(observations=lambda x: x.astype(float))
    )
    assert view.env_spec.observation_space == spaces.Box(-np.inf, np.inf, (), np.float64)
    assert (view[:].num_steps, view.observations.shape) == (0, (0,))


def test_many_edits_deep_each_row_is_read_once(dataset):
    view, calls = dataset.with_metadata(fps=99), []
    view = view.map(observations=lambda x: calls.append(len(x)) or x)
    for fps in range(98, 68, -1):
        view = view.resample(fps, actions="last").map(observations=np.negative).crop(0, 9)
    calls.clear()
    assert view[:].step_types.tolist() == [TERMINAL, TIMEOUT]
    assert calls == [2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pass_over_a_view_lets_go_of_the_pages_that_it_has_read(tmp_path, monkeypatch):
    def resident():
        maps = Path("/proc/self/smaps").read_text(encoding="utf-8")
        return sum(map(int, re.findall(f"(?s){re.escape(str(tmp_path))}.*?Rss: *([0-9]+)", maps)))

    batch = two_episodes(env_infos={"wide": np.ones((7, 1 << 14))})  # 896 kB
    view = gb.Dataset(write_shards(tmp_path, [batch] * 6)).crop(1)
    monkeypatch.setattr(open_table, "BATCH_BYTES", 1)
    assert 0 < max(resident() for _ in view.iter_shards()) < 2000
    assert view[:] == gb.crop(batch[[0, 1] * 6], starts=1)
    assert resident() > 4000


def test_edits_still_check_checksums(dataset):
    view = dataset.resample(15, actions="first").map(observations=np.negative).crop(0, 1)
    (stored,) = dataset.path.glob("*/observations*.npy")
    stored.write_bytes(stored.read_bytes()[:-8] + bytes(8))
    with pytest.raises(gb.StorageError, match="checksum"):
        view.verify()


def test_each_key_of_the_observations_is_read_when_asked_for(tmp_path, monkeypatch):
    pytest.importorskip("zstandard")
    batch = pictures()
    gb.save(batch, tmp_path / "a", compression="zstd")
    with gb.Dataset(tmp_path / "a") as dataset:
        seen = dataset.observations
    np.testing.assert_equal(seen["image"], batch.observations["image"])
    monkeypatch.delattr(codecs.Codec, "decode_into")
    assert list(seen) == list(batch.observations)
    assert ("image" in seen, "other" in seen, seen.get("other")) == (True, False, None)
    np.testing.assert_equal(seen["state"], batch.observations["state"])
    assert_frozen(seen["state"])


def test_opening_a_view_decodes_only_the_row_that_map_needs(robot, monkeypatch):
    frames, usual = [], video._Decoder.frame
    monkeypatch.setattr(video._Decoder, "frame", lambda *a: frames.append(a[1]) or usual(*a))
    view = robot.select([2, 0]).crop(1, -1).resample(5, actions="sum").rename({"images.top": "top"})
    view = view.map(observations={"state": np.negative}, actions=np.negative)
    assert view.observations["state"][:, 0].tolist() == [-201, -1, -3]
    assert frames == []
    view = pickle.loads(pickle.dumps(view.map(observations={"top": halved}).crop(-1)))
    gb.WindowSampler(view, offsets={"actions": [0]}).sample(4)
    assert frames == [1]
    assert numbers_in(view.observations["top"]) == [201, 3]


def test_what_is_unknown_follows_the_edits(robot):
    view = robot.resample(5, actions="first").rename({"state": "s"}).map(actions=np.negative)
    assert view.crop(1).unknown == robot.unknown == {"endings", "rewards", "final_observations"}
    cut = view.crop(stops=-1)
    assert cut.unknown == {"rewards"}
    assert numbers_in(cut[:].last_observations["images.top"]) == [4, 102, 202]
    with pytest.raises(gb.UnknownError, match="no rewards"):
        cut.total_rewards  # noqa: B018


def test_steps_are_not_merged_across_boundaries_that_are_unknown():
    rows = {"observations": np.arange(6.0), "actions": np.zeros(6), "rewards": np.zeros(6)}
    flags = dict.fromkeys(["terminals", "timeouts"], np.zeros(6, bool))
    dataset = gb.Dataset(rows | flags).with_metadata(fps=10)
    assert "boundaries" in dataset.crop(1).unknown
    with pytest.raises(gb.UnknownError, match="resample"):
        dataset.resample(5, actions="first")


def test_rates_and_timestamps_follow_resampling(robot):
    view = robot.with_metadata(env_args={"control_freq": 10}).resample(5, actions="first")
    features = view.metadata["features"]
    assert view.metadata["fps"] == features["observation.state"]["fps"] == 5
    assert features[CAMERA]["info"]["video.fps"] == 5
    assert "env_args" not in view.metadata
    np.testing.assert_allclose(view.select(0).env_infos["timestamp"], [0, 0.2, 0.4])
    with pytest.raises(gb.BatchError, match="fps"):
        gb.Dataset.concatenate(view, robot)


def test_features_follow_renaming_and_choosing(robot):
    view = robot.rename({"images.top": "state", "state": "joints"})
    assert list(view.observations) == ["joints", "state"]
    old, new = robot.metadata["features"], view.metadata["features"]
    assert (new["observation.state"], CAMERA in new) == (old[CAMERA], False)
    assert new["observation.joints"]["names"] == ["x", "y"]
    assert view.metadata["modality"]["video"] == {"top": {"original_key": "observation.state"}}
    kept = view.select(observations=["joints"]).metadata
    assert ("observation.state" in kept["features"], kept["modality"]["video"]) == (False, {})
    with pytest.raises(ValueError, match=r"both 'state' and 'images.top' the key 'state'"):
        robot.rename({"images.top": "state"})


def test_features_follow_a_map(robot):
    view = robot.map(observations={"images.top": halved, "state": lambda x: x[:, :1].astype(float)})
    features = view.metadata["features"]
    assert features["observation.state"] == {"dtype": "float64", "shape": [1], "names": None}
    assert features[CAMERA] == {
        "dtype": "video",
        "shape": [16, 24, 3],
        "names": ["height", "width", "channels"],
        "info": {"video.fps": 10, "has_audio": False},
    }
    assert features["action"] == robot.metadata["features"]["action"]
    assert view.metadata["modality"] == {"state": {}, "video": {"top": {}}}


def test_joints_that_a_map_has_reordered_can_be_joined(robot):
    features = robot.metadata["features"]
    other = robot.with_metadata(features=features | {"action": {"names": ["c", "b", "a"]}})
    with pytest.raises(gb.BatchError, match="another order"):
        gb.Dataset.concatenate(robot, other)
    both = gb.Dataset.concatenate(robot, other.map(actions=lambda x: x[:, ::-1])).crop(1)
    with pytest.raises(gb.BatchError, match="another order"):  # which only one of them stated
        gb.Dataset.concatenate(both, other)


def test_an_edited_set_is_written_for_lerobot(robot, tmp_path):
    view = robot.crop(1).resample(5, actions="last").rename({"images.top": "images.base"})
    view = view.map(observations={"images.base": halved})
    gb.write(view, tmp_path / "copy", format="lerobot")
    copy = gb.Dataset(tmp_path / "copy")
    assert copy[:] == view[:]
    assert copy.metadata["features"].keys() == view.metadata["features"].keys()
    assert copy.metadata["features"]["observation.images.base"]["shape"] == [16, 24, 3]
