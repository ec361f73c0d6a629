import re
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core import columns
from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents
from garage_batches.datasets.writing import HeldRuns, write_table
from garage_batches.tables import own_fields
from garage_batches.testing import assert_batches_equal
from tests.builders import MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs, two_episodes
from tests.formats.files import convert_parts, read_warned, seen

pytest.importorskip("h5py")
pytest.importorskip("pyarrow")

formats = pytest.mark.parametrize("format", ["minari", "d4rl", "parquet"])
ARRAYS = gbst.spaces(kinds=["Box", "Discrete", "MultiDiscrete", "MultiBinary"])


def loadable(*members):
    """Whether Minari can have the keys of these spaces as the names of groups."""
    return all(
        all(isinstance(k, str) and k.strip(".") and "/" not in k and loadable(s[k]) for k in s)
        if isinstance(s, spaces.Dict)
        else not isinstance(s, spaces.Tuple) or loadable(*s)
        for s in members
    )


def assert_round_trip(batch, path, format):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "D4RL's layout has no cut runs")
        gb.write(batch, path, format=format)
    back = gb.read(path)
    if format == "minari" and not len(batch):  # no episode to keep the info keys in
        batch = batch.evolve(env_infos={}, agent_infos={}, episode_infos={})
    assert_batches_equal(back, batch)
    assert [p for p, _ in leaves(contents(back))] == [p for p, _ in leaves(contents(batch))]


@pytest.mark.parametrize("format", ["minari", "parquet"])
@given(batch=gbst.trajectory_batches(reward_shapes=gbst.reward_shapes()))
def test_any_runs_come_back_equal(tmp_path_factory, format, batch):
    assume(
        format != "minari"
        or loadable(batch.env_spec.observation_space, batch.env_spec.action_space)
    )
    assert_round_trip(batch, tmp_path_factory.mktemp("set") / "out", format)


@given(
    gbst.env_specs(observation_spaces=ARRAYS, action_spaces=ARRAYS).flatmap(gbst.trajectory_batches)
)
def test_runs_of_arrays_come_back_equal_from_d4rl(tmp_path_factory, batch):
    assert_round_trip(batch, tmp_path_factory.mktemp("set") / "out", "d4rl")


@formats
def test_odd_keys_and_dtypes_survive(tmp_path, format):
    keys = ["reward/ctrl", "", ".", "..", "50%2F", "%", "é", "observations", "_index_0"]
    infos = {key: np.arange(7, dtype=np.uint16) for key in keys}
    infos |= {"none": {}, "text": np.array([["é", ""]] * 7), "half": np.ones((7, 2, 1), np.float16)}
    batch = two_episodes(env_infos=infos, agent_infos={"a": infos}).to_trajectories()
    assert_round_trip(batch, tmp_path / "out", format)
    back = gb.read(tmp_path / "out").env_infos
    assert (back["é"].dtype, back["half"].dtype) == (np.uint16, np.float16)


@formats
def test_tensors_are_written(tmp_path, format, device):
    gb.write(two_episodes().to(device), tmp_path / "out", format=format)
    assert gb.read(tmp_path / "out") == two_episodes().to_trajectories()


def test_d4rl_ends_every_run_at_exactly_one_flag(tmp_path, h5py):
    batch = runs([[0, 1, 2], [10, 11], [20, 21, 22]], [MID, TERMINAL, TIMEOUT])
    with pytest.warns(gb.DataWarning, match="will see 1 as timed out"):
        gb.write(batch.evolve(env_infos={"x": np.arange(5)}), tmp_path / "a", format="d4rl")
    with h5py.File(tmp_path / "a") as file:
        assert file["observations"][:].tolist() == [0, 1, 10, 20, 21]
        assert file["next_observations"][:].tolist() == [1, 2, 11, 21, 22]
        assert file["terminals"][:].tolist() == [False, False, True, False, False]
        assert file["timeouts"][:].tolist() == [False, True, False, False, True]
        assert file["rewards"].shape == file["actions"].shape == file["infos/x"].shape == (5,)


def test_pandas_reads_a_row_per_step_and_may_save_part_of_it(tmp_path):
    pandas = pytest.importorskip("pandas")
    batch = two_episodes(env_infos={"arm": {"pose": np.arange(14).reshape(7, 2)}})
    gb.write(batch, path := tmp_path / "a.parquet", format="parquet")
    frame = pandas.read_parquet(path)
    assert frame["episode"].tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert frame["step"].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert frame["next_observations"].tolist() == [2, 3, 4, 5, 102, 103, 104]
    assert frame["env_infos/arm/pose"][6].tolist() == [12, 13]
    frame.to_parquet(path)
    assert gb.read(path) == batch.to_trajectories()
    frame.drop(index=[1, 4]).to_parquet(path)
    back, warned = read_warned(path)
    assert seen(back) == [[1, 2], [3, 4, 5], [102, 103, 104]]
    assert back.from_reset.tolist() == [True, False, False]
    assert "cut there" in warned


@pytest.mark.parametrize("chunk_bytes", [1, 100, 200, 300])
def test_parquet_episodes_may_span_what_is_read_at_once(tmp_path, monkeypatch, chunk_bytes):
    batch = runs([range(n) for n in (3, 9, 2, 2, 5)], [MID, TERMINAL, MID, MID, TIMEOUT])
    monkeypatch.setattr(columns, "_BLOCK_BYTES", chunk_bytes // 8)
    monkeypatch.setattr(own_fields, "_PIECE_BYTES", chunk_bytes)
    assert_round_trip(batch, tmp_path / "a", "parquet")


@pytest.mark.parametrize("format", ["minari", "d4rl", "parquet", "dataset"])
def test_a_stream_may_gain_and_lose_infos_and_widen_dtypes(tmp_path, format):
    parts = [
        runs([[0, 1]], [TIMEOUT], np.int8([1])),
        runs([[2, 3]], [TIMEOUT], [0.5], env_infos={"x": ["a"]}),
        runs([[4, 5]], [TIMEOUT], np.int8([2])),
        runs([[6, 7]], [TIMEOUT], [0.5], env_infos={"x": ["long"]}),
    ]
    convert_parts(parts, tmp_path / "out", format)
    back = gb.read(tmp_path / "out")
    assert back.rewards.tolist() == [1, 0.5, 2, 0.5]
    assert back.env_infos["x"].tolist() == ["", "a", "", "long"]
    assert back.env_infos["_x"].tolist() == [False, True, False, True]


@formats
@pytest.mark.parametrize("x", [np.array([{}] * 7), np.ones(7, complex), np.array(["a\0b"] * 7)])
def test_what_cannot_be_written_is_named_and_leaves_nothing(tmp_path, format, x):
    with pytest.raises(gb.StorageError, match=r"env_infos\['x'\]"):
        gb.write(two_episodes(env_infos={"x": x}), tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["d4rl", "parquet"])
def test_a_file_is_replaced_only_by_a_whole_one(tmp_path, format):
    batch, path = two_episodes().to_trajectories(), tmp_path / "out"

    class Failing(HeldRuns):
        def batches(self):
            yield batch
            raise OSError(28, "No space left on device")

    gb.write(batch[0], path, format=format)
    with pytest.raises(gb.StorageError, match="No space left"):
        write_table(Failing(batch), path, format, {})
    assert gb.read(path) == batch[0]
    gb.write(batch, path, format=format)
    assert (gb.read(path), list(tmp_path.iterdir())) == (batch, [path])


@formats
def test_a_folder_with_files_in_it_is_left_alone(tmp_path, format):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(gb.StorageError, match=re.escape(str(tmp_path))):
        gb.write(two_episodes(), tmp_path, format=format)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    spec = gb.EnvSpec(SCALAR_SPEC.observation_space, spaces.Dict({"a/b": spaces.Discrete(2)}))
    batch = two_episodes().evolve(env_spec=spec, actions={"a/b": np.zeros(7, int)})
    with pytest.raises(gb.StorageError, match="not a Dict"):
        gb.write(batch, tmp_path / "a", format="d4rl")
    with pytest.raises(gb.StorageError, match="the key 'a/b'"):
        gb.write(batch, tmp_path / "a", format="minari")
    with pytest.raises(TypeError, match="TimeStepBatch"):
        gb.write(batch.to_time_steps(), tmp_path / "a", format="parquet")
    with pytest.raises(ValueError, match="'minari', 'd4rl', 'parquet'"):
        gb.write(batch, tmp_path / "a", format="csv")
    assert_round_trip(batch.to_trajectories(), tmp_path / "a", "parquet")


def test_an_episode_info_that_minaris_row_would_round_is_not_put_there(tmp_path, h5py):
    batch = two_episodes(env_infos={"x": np.ones(7)}, episode_infos={"x": [2**62 + 1, 3]})
    assert_round_trip(batch.to_trajectories(), tmp_path, "minari")
    with h5py.File(tmp_path / "data/main_data.hdf5") as file:
        assert [file[f"episode_{i}/infos/x"][0] for i in range(2)] == [0, 3]


@formats
def test_final_observations_of_a_wider_dtype_stay_exact(tmp_path, format):
    spec = gb.EnvSpec(spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Discrete(2))
    batch = two_episodes().evolve(
        env_spec=spec,
        observations=np.arange(7, dtype=np.float32),
        last_observations=np.array([0.1, 1e300]),
    )
    gb.write(batch, tmp_path / "out", format=format)
    assert seen(gb.read(tmp_path / "out")) == [[0, 1, 2, 3, 0.1], [4, 5, 6, 1e300]]


@pytest.mark.parametrize("format", ["d4rl", "parquet"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_stream_whose_values_fit_no_one_dtype_is_refused(tmp_path, format, order):
    parts = [runs([[0, 1]], [TIMEOUT], env_infos={"x": [x]}) for x in (2**62 + 1, 0.5)][::order]
    with pytest.raises(gb.BatchError, match=r"env_infos\['x'\]"):
        convert_parts(parts, tmp_path / "out", format)


@formats
def test_a_url_that_has_lost_a_slash_is_no_local_path(tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gb.StorageError, match="lost a slash"):
        gb.write(two_episodes(), "memory:/bucket/run", format=format)
    assert not list(tmp_path.iterdir())


@formats
@pytest.mark.posix("modes")
def test_what_was_at_the_path_keeps_its_mode(tmp_path, format):
    path, mode = tmp_path / "out", 0o700 if format == "minari" else 0o600
    path.mkdir(mode) if format == "minari" else path.touch(mode)
    assert_round_trip(two_episodes().to_trajectories(), path, format)
    assert path.stat().st_mode & 0o777 == mode
