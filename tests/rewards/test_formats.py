"""Vector rewards in our folders, in other formats, and in the command."""

import json
import pickle
import warnings

import numpy as np
import pytest
from gymnasium.spaces import Box

import garage_batches as gb
from tests.rewards.samples import add_step_by_step, paying

PAIRS = paying((2,))
TABLE = {
    "observations": np.arange(4.0),
    "actions": np.zeros(4, int),
    "terminals": np.array([0, 1, 0, 1], bool),
    "timeouts": np.zeros(4, bool),
}


def write(batch, path, format):
    if format == "dataset":
        return gb.save(batch, path)
    pytest.importorskip("pyarrow" if format == "parquet" else "h5py")
    return gb.write(batch, path, format=format)


@pytest.mark.parametrize("shape", [(1,), (2,), (2, 3)])
@pytest.mark.parametrize("format", ["dataset", "minari", "parquet"])
def test_they_come_back(format, shape, tmp_path):
    write(batch := paying(shape), tmp_path / "a", format)
    assert gb.read(tmp_path / "a") == batch
    with gb.Dataset(tmp_path / "a") as dataset:
        assert dataset.total_rewards.tolist() == batch.total_rewards.tolist()
    zeros = gb.read(tmp_path / "a", columns={"rewards": None}).rewards
    assert np.array_equal(zeros, np.zeros((9, *shape)))


def test_a_folder_that_has_them_is_of_version_3_and_takes_no_others(tmp_path):
    gb.save(PAIRS, tmp_path / "a")
    manifest = json.loads((tmp_path / "a/manifest.json").read_bytes())
    assert (manifest["version"], manifest["env_spec"]["reward_shape"]) == (3, [2])
    with (
        pytest.raises(ValueError, match="reward_shape"),
        gb.DatasetWriter(tmp_path / "a", PAIRS.env_spec) as writer,
    ):
        writer.append(paying(()))


@pytest.mark.parametrize("format", ["dataset", "parquet"])
def test_the_rewards_of_some_runs_stay_unknown(format, tmp_path):
    paths = PAIRS.to_list()
    del paths[1]["rewards"]
    write(batch := gb.TrajectoryBatch.from_list(PAIRS.env_spec, paths), tmp_path / "a", format)
    back = gb.read(tmp_path / "a")
    assert back == batch
    assert [run.unknown for run in back] == [set(), {"rewards"}, set()]


@pytest.mark.parametrize("format", ["d4rl", "lerobot"])
def test_a_format_of_scalar_rewards_refuses(format, tmp_path):
    with pytest.raises(gb.StorageError, match=rf"{format} has one reward .* is \(2,\)"):
        gb.write(PAIRS, tmp_path / "a", format=format, metadata={"fps": 10})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["d4rl", "table"])
def test_a_file_gives_the_shape_and_a_row_of_one_is_a_scalar(format):
    def read(rewards, **options):
        return gb.read(TABLE | {"rewards": rewards}, format=format, **options)

    assert read(np.arange(8.0).reshape(4, 2)).total_rewards.tolist() == [[2, 4], [10, 12]]
    assert read(np.ones((4, 1))).total_rewards.tolist() == [2, 2]
    assert read(np.ones((4, 1)), env_spec=paying((1,)).env_spec).rewards.shape == (4, 1)
    with pytest.raises(gb.StorageError, match=r"reward_shape is \(2,\)"):
        read(np.ones(4), env_spec=PAIRS.env_spec)


def test_a_file_with_no_rewards_fits_any_spec():
    batch = gb.read(TABLE, format="d4rl", env_spec=PAIRS.env_spec)
    assert "rewards" in batch.unknown
    assert batch.evolve(rewards=np.ones((4, 2))).total_rewards.tolist() == [[2, 2]] * 2


def test_columns_are_stacked_into_one_reward(tmp_path):
    table = TABLE | {"rewards": np.ones(4), "costs": np.arange(4.0)}
    batch = gb.read(table, columns={"rewards": ["rewards", "costs"]})
    assert batch.total_rewards.tolist() == [[2, 1], [2, 5]]
    write(paying(()).evolve(env_infos={"cost": np.ones(9)}), tmp_path / "a", "minari")
    batch = gb.read(tmp_path / "a", columns={"rewards": ["rewards", "infos/cost"]})
    assert batch.total_rewards.tolist() == [[10, 4], [18, 3], [17, 2]]
    with pytest.raises(TypeError, match="a name or a list of names"):
        gb.read(table, columns={"rewards": {"cost": "costs"}})


@pytest.mark.parametrize("format", ["dataset", "lerobot"])
def test_a_writer_of_single_steps_stores_them_or_refuses_at_once(format, tmp_path):
    options = {"format": format, "metadata": {"fps": 10}}
    if format == "lerobot":
        with pytest.raises(gb.StorageError, match="lerobot has one reward"):
            gb.DatasetWriter(tmp_path / "a", PAIRS.env_spec, **options)
        return
    with gb.DatasetWriter(tmp_path / "a", PAIRS.env_spec, **options) as writer:
        add_step_by_step(writer, PAIRS[:2])
    with gb.Dataset(tmp_path / "a") as dataset:
        assert dataset.rewards.tolist() == PAIRS.rewards[:7].tolist()
        merged = dataset.resample(5, actions="first").rewards
        assert merged.tolist() == [[4, 6], [12, 14], [20, 22], [13, 14]]


def test_the_command_converts_them_or_refuses(run):
    pytest.importorskip("pyarrow")
    gb.save(PAIRS, "a")
    assert run("convert a b.parquet")[0] == 0
    assert gb.read("b.parquet") == PAIRS
    status, _, errors = run("convert b.parquet c.hdf5")
    assert status
    assert "d4rl has one reward" in errors


def test_rows_that_pandas_has_shuffled_keep_their_rewards(tmp_path):
    write(PAIRS, tmp_path / "a", "parquet")
    frame = pytest.importorskip("pandas").read_parquet(tmp_path / "a")
    batch = gb.read(frame.sample(frac=1, random_state=0))
    assert sorted(batch.total_rewards.tolist()) == sorted(PAIRS.total_rewards.tolist())


def test_a_view_changes_the_shape_only_when_told(tmp_path):
    gb.save(paying(()), tmp_path / "scalars")
    gb.save(PAIRS, tmp_path / "pairs")
    with gb.Dataset(tmp_path / "scalars") as scalars, gb.Dataset(tmp_path / "pairs") as pairs:
        with pytest.raises(gb.BatchError, match=r"reward_shape is \(\)"):
            scalars.with_rewards(PAIRS.rewards)
        view = scalars.with_rewards(PAIRS.rewards.tolist(), reward_shape=(2,))
        assert view[:] == PAIRS
        assert pairs.with_rewards(np.ones(9), reward_shape=()).total_rewards.tolist() == [4, 3, 2]
        both = gb.Dataset.concatenate(view, pairs).with_rewards(np.ones((18, 2)))
        with pickle.loads(pickle.dumps(both)) as copy:
            assert copy.total_rewards.tolist() == [[4, 4], [3, 3], [2, 2]] * 2


def test_info_has_the_returns_of_each_component(run):
    gb.save(PAIRS, "a")
    facts = json.loads(run("info a --json")[1])
    assert facts["reward_shape"] == [2]
    assert [(x["mean"], x["max"]) for x in facts["return"]] == [(27, 33), (30, 36)]
    assert "[1] mean 30, " in run("info a")[1]


def test_check_sees_every_component(run):
    rewards = np.ones((4, 2))
    rewards[1, 1], rewards[2, 1] = np.inf, np.nan
    np.savez("a.npz", **TABLE, rewards=rewards)
    status, output, _ = run("check a.npz --json")
    found = {x["kind"]: x["field"] for x in json.loads(output)["findings"]}
    assert (status, found["nan"], found["infinite"]) == (1, "rewards", "rewards")


def test_the_pictures_have_each_component(run, monkeypatch):
    figures, figure = [], pytest.importorskip("matplotlib.figure").Figure
    make = figure.__init__

    def spy(self, *arguments, **options):
        figures.append(self)
        make(self, *arguments, **options)

    monkeypatch.setattr(figure, "__init__", spy)
    gb.save(PAIRS, "a")
    assert run("info a --plot a.png")[0] == 0
    (second,) = (axes for axes in figures[0].axes if axes.get_ylabel() == "Return [1]")
    assert [line.get_ydata().tolist() for line in second.lines] == [[20], [36], [34]]
    assert run("show a --episode 0 --out b.png")[0] == 0
    (axes,) = (axes for axes in figures[-1].axes if axes.get_title("left") == "rewards")
    assert axes.lines[1].get_ydata().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize(
    "ends", [{"terminals": np.ones(4, bool)}, {"next_observations": np.ones((4, 9, 3))}]
)
def test_an_axis_of_time_is_not_read_as_the_rewards_components(ends):
    padded = {"observations": np.zeros((4, 9, 3)), "actions": np.zeros((4, 9))}
    padded |= {"rewards": np.ones((4, 9)), **ends}
    with pytest.raises(gb.StorageError, match="If that axis is time"):
        gb.read(padded)
    spec = gb.EnvSpec(Box(0, 1, (9, 3), float), Box(0, 1, (9,), float), reward_shape=(9,))
    with warnings.catch_warnings(action="ignore", category=gb.DataWarning):
        assert gb.read(padded, env_spec=spec).rewards.shape == (4, 9)
