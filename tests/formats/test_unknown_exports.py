"""An export never states what is unknown, and reads back as its source."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.testing import assert_batches_equal
from tests.formats.files import convert_parts, flags, reported, seen

h5py = pytest.importorskip("h5py")
pq = pytest.importorskip("pyarrow.parquet")

OBSERVATIONS = {
    "floats": np.float32([0, 1, 10, 20, 21]),
    "integers": np.array([0, 1, 10, 20, 21]),
    "vectors": np.arange(15.0).reshape(5, 3),
    "images": np.arange(320).reshape(5, 8, 8).astype(np.uint8),
    "nest": {"a": np.arange(5.0), "b": np.arange(10).reshape(5, 2), "c": flags(5, 1, 2)},
}
STEPS = {"action": [0, 1, 0, 1, 0], "reward": [0.0, 1, 2, 0, 3], "episode": [0, 0, 1, 2, 2]}


def mixed(kind="floats"):
    """Runs of 1, 1 and 2 steps: known; with no ending, rewards or final; and timed out."""
    steps = STEPS | {"obs": OBSERVATIONS[kind]}
    following = {"next_obs": OBSERVATIONS[kind], "episode": range(5)}
    whole = gb.read(steps | following, unknown_ending="terminated")[1]
    whole = whole.evolve(episode_infos={"last_observation_missing": np.array([False])})
    timed_out = gb.read(steps, unknown_ending="timeout")
    del steps["reward"]
    return gb.TrajectoryBatch.concatenate(whole, gb.read(steps)[1], timed_out[2])


def test_parquet_has_nulls_for_what_is_unknown(tmp_path):
    gb.write(mixed(), tmp_path / "a", format="parquet")
    columns = pq.read_table(tmp_path / "a").to_pydict()
    assert columns["rewards"] == [1, None, 0, 3]
    assert columns["terminals"] == [True, None, False, False]
    assert columns["timeouts"] == [False, None, False, True]
    assert columns["step_types"] == [2, None, 0, 3]
    assert columns["next_observations"] == [1, None, 21, None]


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("runs", [[0, 1, 2], [1, 2], [1], []])
def test_nulls_read_back_as_unknown_even_through_pandas(tmp_path, kind, runs):
    batch = mixed(kind)[runs]
    gb.write(batch, path := tmp_path / "a", format="parquet")
    assert_batches_equal(gb.read(path), batch)
    assert_batches_equal(gb.Dataset(path)[:], batch)
    if runs:
        frame = pytest.importorskip("pandas").read_parquet(path)
        frame.to_parquet(path)
        for source in (path, frame):
            assert_batches_equal(gb.read(source, env_spec=batch.env_spec), batch)


def test_missing_text_is_null_too(tmp_path):
    spec = gb.EnvSpec(spaces.Text(5), spaces.Discrete(2))
    batch = gb.read(STEPS | {"obs": ["a", "bcd", "ef", "g", "hijk"]}, env_spec=spec)
    gb.write(batch, path := tmp_path / "a", format="parquet")
    assert pq.read_table(path)["next_observations"].to_pylist() == ["bcd", None, None, "hijk", None]
    assert_batches_equal(gb.read(path), batch)


def test_what_pandas_filters_out_or_fills_in_is_no_longer_unknown(tmp_path):
    pandas = pytest.importorskip("pandas")
    steps = {"obs": np.float32([0, 1, 2, 10, 11]), "action": [0] * 5, "done": flags(5, 2, 4)}
    gb.write(gb.read(steps), path := tmp_path / "a", format="parquet")
    frame = pandas.read_parquet(path)
    frame[frame["step"] < 2].to_parquet(path)
    batch = gb.read(path)
    assert (seen(batch), reported(batch)) == ([[0, 1, 2], [10, 11, 11]], ["CUT", "COMPLETE"])
    assert batch[0].unknown == {"rewards"}
    frame.assign(rewards=2.0, terminals=frame["terminals"].isna()).to_parquet(path)
    batch = gb.read(path)
    assert (batch.unknown, batch.total_rewards.tolist()) == (frozenset(), [6, 4])


@pytest.mark.parametrize(
    "options",
    [
        {"unknown_ending": "timeout"},
        {"max_episode_length": 2},
        {"missing_final": "drop"},
        {"columns": {"rewards": None}},
    ],
)
@pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")
def test_a_parquet_copy_is_settled_as_its_source_is(tmp_path, options):
    steps = {"obs": OBSERVATIONS["floats"], "action": STEPS["action"], "episode": STEPS["episode"]}
    gb.write(gb.read(steps), tmp_path / "a", format="parquet")
    assert_batches_equal(gb.read(tmp_path / "a", **options), gb.read(steps, **options))


def test_a_stream_may_come_to_an_unknown_late(tmp_path):
    batch = mixed()
    convert_parts(batch.split(), tmp_path / "a", "parquet")
    assert_batches_equal(gb.read(tmp_path / "a"), batch)


@pytest.mark.parametrize(("runs", "is_stated"), [([0], True), ([0, 2], False), ([2, 0], False)])
def test_d4rl_has_next_observations_only_if_all_are_real(tmp_path, runs, is_stated):
    batch = mixed()[runs]
    convert_parts(batch.split(), tmp_path / "a", "d4rl")
    with h5py.File(tmp_path / "a") as file:
        assert ("next_observations" in file) == is_stated
    assert_batches_equal(gb.read(tmp_path / "a"), batch)


@pytest.mark.parametrize(
    ("format", "more", "advice"),
    [
        ("d4rl", {"reward": np.ones(5), "done": flags(5, 1, 4)}, "unknown_ending="),
        ("d4rl", {"terminated": flags(5, 1, 4)}, "with_rewards"),
        ("d4rl", {"reward": np.ones(5), "terminated": flags(5, 1, 2)}, "ends="),
        ("parquet", {"reward": np.ones(5), "terminated": flags(5, 1, 2)}, "ends="),
    ],
)
def test_what_a_format_would_have_to_state_is_refused(tmp_path, format, more, advice):
    batch = gb.read({"obs": np.arange(5.0), "action": [0] * 5} | more)
    with pytest.raises(gb.UnknownError, match=advice):
        gb.write(batch, tmp_path / "a", format=format)
    assert not list(tmp_path.iterdir())
