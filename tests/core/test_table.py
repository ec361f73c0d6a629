import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.nest import map_leaves
from garage_batches.core.run_index import Ending
from garage_batches.core.schema import trusted
from garage_batches.core.table import RunSource, Table
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT
from tests.sampling.plain import numbered


class Lazy:
    """A column with nothing but what the protocol asks for."""

    def __init__(self, x):
        self.shape, self.dtype, self._x = x.shape, x.dtype, x

    def take(self, rows):
        return self._x[rows].copy()


class Subset(RunSource):
    def __init__(self, batch, runs):
        table, self.env_spec = batch._table, batch.env_spec
        columns = (map_leaves(Lazy, dict(x)) for x in (table.steps, table.runs))
        self._table = Table(table.env_spec, table.index, *columns).select(runs)


def test_the_index_of_a_batch():
    missing = {"last_observation_missing": [True, False, False]}
    batch = numbered([2, 1, 3], from_reset=[True, True, False], episode_infos=missing)
    index = batch._table.index
    assert (index.firsts.tolist(), index.lasts.tolist()) == ([0, 2, 3], [1, 2, 5])
    assert index.endings.tolist() == [Ending.TERMINATED, Ending.TIMED_OUT, Ending.CUT]
    assert index.missing_finals.tolist() == [True, False, False]
    assert index.step_types().tolist() == [FIRST, TERMINAL, TIMEOUT, MID, MID, MID]
    assert index.rows() == slice(0, 6)
    assert index.select([2, 0]).rows().tolist() == [3, 4, 5, 0, 1]
    assert index.select([2, 0]).step_types().tolist() == [MID, MID, MID, FIRST, TERMINAL]


@pytest.mark.parametrize("mark", [[1, 1], [[True], [True]], {"x": [True, True]}])
def test_only_a_bool_for_each_run_marks_a_missing_final_observation(mark):
    batch = numbered([1, 1], episode_infos={"last_observation_missing": mark})
    assert batch._table.index.missing_finals.tolist() == [False, False]


@pytest.mark.parametrize(
    ("steps", "stops"), [(0, [1, 2, 3, 4]), (3, [2, 3, 4]), (4, [2, 3, 4]), (8, [3, 4]), (99, [4])]
)
def test_spans_hold_whole_runs(steps, stops):
    spans = list(numbered([2, 1, 5, 1])._table.index.spans(steps))
    assert spans == list(map(slice, [0, *stops], stops))


@given(gbst.trajectory_batches(min_size=1), st.data())
def test_another_index_over_other_columns_serves_as_the_batch_of_those_runs(batch, data):
    runs = np.array(data.draw(st.lists(st.integers(0, len(batch) - 1), min_size=1, max_size=4)))
    subset, copied = Subset(batch, runs), batch[runs]
    assert trusted(gb.TrajectoryBatch, batch.env_spec, subset._table.read()) == copied
    assert gb.TransitionSampler(subset)[:] == copied.to_time_steps()
    for options in ({"length": 3, "padding": "zero"}, {"length": int(copied.lengths.min())}):
        assert gb.WindowSampler(subset, **options)[:] == gb.WindowSampler(copied, **options)[:]


@pytest.mark.parametrize("n_steps", [3, 40])
def test_n_step_sums_and_stacks_of_a_subset(n_steps):
    batch, runs = numbered([50, 3, 45, 2]), np.array([3, 0, 2])
    subset, copied = Subset(batch, runs), batch[runs]
    assert gb.n_step(subset, n_steps, gamma=0.5) == gb.n_step(copied, n_steps, gamma=0.5)
    stacks = [gb.TransitionSampler(x, frames=gb.FrameStack(3))[:] for x in (subset, copied)]
    assert stacks[0] == stacks[1]


def test_a_table_reads_every_field_of_a_batch():
    batch = numbered([2, 1, 3], from_reset=[True, False, False])
    assert trusted(gb.TrajectoryBatch, batch.env_spec, batch._table.read()) == batch
    assert trusted(gb.TrajectoryBatch, batch.env_spec, batch._table.select([]).read()) == batch[:0]


def test_only_some_runs_may_be_trimmed():
    index = numbered([2, 3])._table.index.trimmed(np.array([0, 1]), 0)
    assert (index.firsts.tolist(), index.lengths.tolist()) == ([0, 3], [2, 2])


def test_what_holds_no_runs_is_told_so():
    with pytest.raises(TypeError, match=r"but got a list\.$"):
        gb.WindowSampler([], 1)
