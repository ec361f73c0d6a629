"""Hand-made tables, and the options that say what a file does not."""

import json
import pickle
import zipfile

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import TERMINAL, TIMEOUT, two_episodes
from tests.formats.files import (
    d4rl,
    endings,
    flags,
    minari_set,
    read_warned,
    reported,
    save_keys,
    seen,
)

STEPS = {"states": np.float32([0, 1, 2, 10, 11]), "action": [0, 1, 0, 1, 0], "Reward": np.ones(5)}
NEXT = np.float32([1, 2, 3, 11, 12])


@pytest.fixture(params=["hdf5", "npz", "parquet", "dict", "DataFrame"])
def table(request, tmp_path):
    """Makes a table of `STEPS` and the given columns, in each container."""

    def make(**columns):
        columns = {name: x for name, x in (STEPS | columns).items() if x is not None}
        if request.param in ("hdf5", "npz"):
            return save_keys(tmp_path / f"a.{request.param}", **columns)
        if request.param == "dict":
            return columns
        cells = {name: list(np.asarray(x)) for name, x in columns.items()}
        if request.param == "DataFrame":
            return pytest.importorskip("pandas").DataFrame(cells)
        rows = pytest.importorskip("pyarrow").table(cells)
        pytest.importorskip("pyarrow.parquet").write_table(rows, tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return make


def test_usual_spellings_need_no_columns(table):
    path = table(next_states=NEXT, terminated=flags(5, 2), truncated=flags(5, 4), cost=NEXT)
    batch = gb.read(path)
    assert seen(batch) == [[0, 1, 2, 3], [10, 11, 12]]
    assert endings(batch) == [TERMINAL, TIMEOUT]
    assert list(batch.env_infos) == ["cost"]
    assert gb.Dataset(path)[:] == pickle.loads(pickle.dumps(gb.Dataset(path)))[:] == batch


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_id": [7, 7, 7, 3, 3]},
        {"episode": np.array(["a", "a", "a", "b", "b"])},
        {"step": [0, 1, 2, 0, 1]},
        {"step": [1, 2, 3, 1, 2]},
        {"t": [0, 0.1, 0.2, 0, 0.1]},
        {"next_state": NEXT},
        {"next_state": NEXT, "step": [0, 1, 2, 3, 4]},
    ],
)
def test_a_bare_boundary_has_an_unknown_ending_and_no_row_is_lost(marks):
    batch = gb.read(STEPS | marks)
    assert batch.lengths.tolist() == [3, 2]
    assert reported(batch) == ["UNKNOWN", "UNKNOWN"]
    assert batch.from_reset.all()


def test_a_counter_shows_missing_rows():
    batch, warned = read_warned(STEPS | {"step": [0, 1, 0, 1, 3], "episode": [0, 0, 1, 1, 1]})
    assert batch.lengths.tolist() == [2, 2, 1]
    assert batch.from_reset.tolist() == [True, True, False]
    assert "step numbers skip" in warned


@pytest.mark.parametrize(
    ("more", "options", "expected"),
    [
        ({}, {}, ["COMPLETE", "COMPLETE"]),
        ({}, {"max_episode_length": 3}, ["TIMED_OUT", "TERMINATED"]),
        ({}, {"unknown_ending": "timeout"}, ["TIMED_OUT", "TIMED_OUT"]),
        ({}, {"unknown_ending": "cut", "max_episode_length": 3}, ["TIMED_OUT", "CUT"]),
        ({"truncated": flags(5, 2)}, {}, ["TIMED_OUT", "TERMINATED"]),
        ({"terminated": flags(5, 2)}, {}, ["TERMINATED", "TIMED_OUT"]),
        ({"terminated": flags(5, 2), "truncated": flags(5)}, {}, ["TERMINATED", "COMPLETE"]),
    ],
)
def test_dones_are_ends_of_unknown_reason(more, options, expected):
    assert reported(gb.read(STEPS | {"dones": flags(5, 2, 4)} | more, **options)) == expected


def test_columns_are_stacked_and_grouped(table):
    wide = np.arange(10.0).reshape(5, 2)
    path = table(wide=wide, next_wide=wide + 2, next_states=NEXT, game=[0, 0, 0, 1, 1])
    columns = {"observations": {"all": ["wide", "states"], "one": "states"}, "episode": "game"}
    batch = gb.read(path, columns=columns | {"rewards": None})
    assert batch.observations["all"][3].tolist() == [6, 7, 10]
    assert batch.last_observations["all"].tolist() == [[6, 7, 3], [10, 11, 12]]
    assert batch.last_observations["one"].tolist() == [3, 12]
    assert not batch.rewards.any()
    assert list(batch.env_infos) == ["Reward"]


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"obs": NEXT}, 'columns={"observations": "states"}'),
        ({"action": None, "push": NEXT}, 'columns={"actions": "NAME"}'),
        ({"done": None}, 'columns={"episode": None}'),
    ],
)
def test_an_error_lists_the_columns_and_shows_what_to_pass(changes, advice):
    columns = {k: x for k, x in (STEPS | {"done": flags(5, 4)} | changes).items() if x is not None}
    with pytest.raises(gb.StorageError) as caught:
        gb.read(columns)
    assert advice in str(caught.value)
    assert str(list(columns)) in str(caught.value)


@pytest.mark.parametrize(
    ("columns", "error", "words"),
    [
        (["states"], TypeError, "must be a dict"),
        ({"obs": "states"}, ValueError, "has the key 'obs'"),
        ({"actions": None}, TypeError, "must be a name"),
        ({"actions": []}, TypeError, "must be a name"),
        ({"dones": ["a", "b"]}, TypeError, "must be a name"),
        ({"actions": "absent"}, gb.StorageError, "no column 'absent' for actions. Its columns"),
        ({"actions": ["action", "short"]}, gb.StorageError, "cannot be stacked"),
        ({"actions": ["action", "text"]}, gb.StorageError, "not a column of numbers"),
        ({"episode": "short"}, gb.StorageError, "5 expected, 1 found"),
        ({"observations": "text"}, gb.StorageError, "arrays printed as text"),
    ],
)
def test_wrong_columns_are_named(columns, error, words):
    with pytest.raises(error, match=words):
        gb.read(STEPS | {"done": flags(5), "short": [1], "text": ["[1 2]"] * 5}, columns=columns)


def test_the_callers_arrays_stay_theirs():
    states = np.float32([0, 1, 2, 10, 11])
    batch = gb.read(STEPS | {"states": states}, columns={"episode": None})
    states[:] = -1
    assert seen(batch) == [[0, 1, 2, 10, 11, 11]]


def test_a_dict_reads_as_the_file_of_the_same_keys(tmp_path):
    path = d4rl(tmp_path / "a.npz", [0, 1, 10, 11], timeouts=[1, 3], **{"infos/x": np.ones(4)})
    with np.load(path) as file:
        assert read_warned(dict(file))[0] == read_warned(path)[0]


def test_columns_choose_among_those_of_the_released_formats(tmp_path, h5py):
    path = d4rl(tmp_path / "a.h5", [0, 1, 2], timeouts=[2], **{"infos/x": [5.0, 6, 7]})
    batch, _ = read_warned(path, columns={"observations": ["observations", "infos/x"]})
    assert seen(batch) == [[[0, 5], [1, 6], [2, 7], [2, 7]]]
    assert list(batch.env_infos) == ["x"]
    path = minari_set(tmp_path / "set", {"infos/x": [5.0, 6, 7, 8]})
    batch = gb.read(path, columns={"observations": "infos/x", "rewards": "infos/x"})
    assert (seen(batch), batch.rewards.tolist()) == ([[5, 6, 7, 8]], [6, 7, 8])
    with pytest.raises(gb.StorageError, match="marks its own episodes"):
        gb.read(path, columns={"dones": "infos/x"})


@pytest.mark.parametrize("format", ["d4rl", "parquet"])
def test_a_chosen_column_does_not_get_the_stored_space(tmp_path, format):
    pytest.importorskip("h5py" if format == "d4rl" else "pyarrow")
    batch = two_episodes()
    gb.write(batch, tmp_path / "a", format=format)
    back = gb.read(tmp_path / "a", columns={"actions": ["rewards", "rewards"]})
    assert back.env_spec.action_space.shape == (2,)
    assert back.env_spec.observation_space == batch.env_spec.observation_space


def test_an_option_that_the_format_lacks_is_refused(file):
    with pytest.raises(ValueError, match=r"split is for .* not for d4rl"):
        gb.read(d4rl(file, [0]), split="train")


def test_repeat_keeps_the_reward_that_drop_reports_as_lost(file):
    path = d4rl(file, [0, 1, 10, 11, 20], terminals=[4], timeouts=[1, 3], rewards=[0, 2, 0, 0.5, 9])
    assert "reward lost is 2.5 in all" in read_warned(path, missing_final="drop")[1]
    batch = gb.read(path)
    assert seen(batch) == [[0, 1, 1], [10, 11, 11], [20, 20]]
    assert batch.total_rewards.tolist() == [2, 0.5, 9]
    assert batch.episode_infos_by_episode["last_observation_missing"].all()
    assert batch.to_time_steps().observations.tolist() == [0, 10, 20]


def test_the_lost_reward_is_summed_over_the_parts_of_a_file(file):
    episode = {"observations": [0.0, 1], "actions": [0, 1], "rewards": [0, 1.5], "terminated": 0}
    keys = {f"{name}_{i}": x for i in range(3) for name, x in episode.items()}
    path = save_keys(file, num_episodes=3, **keys)
    assert "reward lost is 4.5 " in read_warned(path, missing_final="drop")[1]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", b"obs,action,reward\n1,2,3\n", r"CSV .* Pass pandas.read_csv"),
        ("a.txt", b"obs,action,reward\n1,2,3\n", "CSV"),
        ("a", pickle.dumps({}), "seems to be a pickle"),
        ("a.json", json.dumps({"type": "SampleBatch"}).encode(), "RLlib"),
        ("a.json", b'{"a": 1}', "seems to be JSON"),
        ("a.npy", b"\x93NUMPY", "single array"),
        ("a.tgz", b"\x1f\x8b", "Unpack"),
    ],
)
def test_a_refusal_says_what_the_file_seems_to_be(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(gb.StorageError, match=words):
        gb.read(tmp_path / name)


def test_pickles_and_pointers_are_found_inside_other_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({}))
    with pytest.raises(gb.StorageError, match="seems to be a pickle"):
        gb.read(tmp_path / "a.pt")
    with pytest.raises(gb.StorageError, match="RLlib"):
        gb.read({"eps_id": [1], "obs": ["BCJNGGhA"], "actions": [0], "rewards": [1]})
    path = minari_set(tmp_path / "set", {})
    (path / "data/main_data.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(gb.StorageError, match="git lfs pull"):
        gb.read(path)


def test_cells_that_are_dicts_give_a_dict_space():
    cells = [{"x": [i, -i], "y": i / 2} for i in range(5)]
    batch = gb.read(STEPS | {"states": cells}, columns={"episode": None})
    assert (batch.observations["x"][3].tolist(), batch.observations["y"][3]) == ([3, -3], 1.5)
    with pytest.raises(gb.StorageError, match="differ in shape"):
        gb.read(STEPS | {"states": [[1], [1, 2], [1], [1], [1]]}, columns={"episode": None})


def test_a_break_that_only_the_image_shows_is_cut_beside_a_moving_integer():
    images = np.uint8([0, 1, 2, 7, 8])[:, None, None] + np.zeros((8, 8), np.uint8)
    steps = {
        "observations": {"heading": np.array([0, 1, 2]), "image": images[[0, 1, 3]]},
        "next_observations": {"heading": np.array([1, 2, 3]), "image": images[[1, 2, 4]]},
        "actions": np.zeros(3, int),
        "rewards": np.ones(3),
        "terminated": [False, False, True],
    }
    with pytest.warns(gb.DataWarning, match="The run is cut there"):
        assert gb.read(steps).lengths.tolist() == [2, 1]
    del steps["terminated"]
    assert gb.read(steps, unknown_ending="cut").lengths.tolist() == [2, 1]


def test_a_dataset_of_a_dict_does_not_change_with_it():
    data = {"observations": np.zeros((2, 32, 32, 3), np.uint8), "actions": np.zeros(2)}
    dataset = gb.Dataset(data | {"rewards": (rewards := np.ones(2)), "terminals": [False, True]})
    data["observations"] += 1
    rewards += 1
    for same in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert not same[0].observations.any()
        assert same[0].rewards.tolist() == [1, 1]
