"""What needs no cluster. Nothing here may call into Ray Data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("ray")
pa = pytest.importorskip("pyarrow")

import garage_batches as gb  # noqa: E402
from garage_batches import ray as gbr  # noqa: E402
from garage_batches import strategies as gbst  # noqa: E402
from garage_batches.ray import rows  # noqa: E402
from tests.builders import two_episodes  # noqa: E402
from tests.store.samples import assert_identical, everything  # noqa: E402


@given(
    st.one_of(
        gbst.episode_batches(min_size=1),
        gbst.trajectory_batches(min_size=1, reward_shapes=gbst.reward_shapes()),
    )
)
def test_any_batch_survives_as_rows(batch):
    assert_identical(rows.to_batch(rows.to_table(batch)), batch)


def test_each_row_stands_alone():
    batch = everything()
    table = rows.to_table(batch)
    assert table["length"].to_pylist() == [2, 3]
    assert_identical(rows.to_batch(table.take([1, 0, 1])), batch[[1, 0, 1]])


def test_rows_of_both_types_and_with_other_infos_join():
    marked = two_episodes(env_infos={"x": range(7)}).to_trajectories()
    joined = rows.to_batch(pa.concat_tables(map(rows.to_table, [two_episodes(), marked])))
    assert type(joined) is gb.TrajectoryBatch
    assert joined.env_infos["_x"].tolist() == [False] * 7 + [True] * 7


def test_rows_keep_64_bit_integers_beside_floats():
    seeds = [[2**62 + 1, 3], [1.0, 2.0]]
    tables = [rows.to_table(two_episodes(episode_infos={"seed": x})) for x in seeds]
    joined = rows.to_batch(pa.concat_tables(tables))
    assert joined.episode_infos_by_episode["seed"].tolist() == [2**62 + 1, 3, 1, 2]


def test_rows_that_were_tampered_with_are_refused():
    table = rows.to_table(two_episodes())
    with pytest.raises(ValueError, match="no column 'data'"):
        rows.to_batch(table.drop_columns("data"))
    with pytest.raises(ValueError, match="length does not match"):
        rows.to_batch(table.set_column(0, "length", [[3, 4]]))


@pytest.mark.parametrize(
    "call",
    [
        lambda: gbr.read_dataset(None),
        lambda: gbr.collect(None, None, 1, seed=0),
        lambda: gbr.map_episodes(None, None),
        lambda: gbr.write_dataset(None, None),
        lambda: gbr.statistics(None),
        lambda: gbr.audit(None),
        lambda: gbr.iter_batches(None, 0),
    ],
)
def test_without_a_cluster_every_function_refuses(call):
    # The arguments are invalid too, so a function that forgot to refuse still starts nothing.
    with pytest.raises(RuntimeError, match=r"Call ray\.init\(\) first"):
        call()


def test_text_of_any_length_travels_with_its_run():
    said = np.array([["a\0", b"\xff"], ["", 0]] * 3 + [["é", "x" * 300]], object)
    plans = np.array(["go", "y" * 20_000])
    batch = two_episodes(env_infos={"said": said}, episode_infos={"plan": plans, "n": [1, 2]})
    batch = batch.with_agent_infos(plan=plans[[0, 0, 1, 0, 0, 0, 0]])
    table = rows.to_table(batch)
    assert_identical(rows.to_batch(table.take([1, 0])), batch[::-1])
    assert table.nbytes < 200_000  # the agent's plans alone would take 560,000 at a fixed width
