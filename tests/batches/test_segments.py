import pickle

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, assert_frozen, runs


def segment(**changes):
    """Row 0 times out and spends a call on the reset. Row 1 resets within its two ending calls."""
    fields = {
        "observations": [[0, 1, 2, 10, 11], [5, 6, 20, 21, 30]],
        "final_observations": [2, 7, 22],
        "actions": [[0, 1, 1, 0], [1, 0, 1, 0]],
        "rewards": [[1, 2, 0, 3], [4, 5, 6, 7]],
        "step_types": [[FIRST, TIMEOUT, MID, FIRST], [MID, TERMINAL, FIRST, TIMEOUT]],
        "valids": [[True, True, False, True], [True] * 4],
        "from_reset": [True, False],
        "agent_infos": {"value": np.arange(8).reshape(2, 4)},
    }
    return gb.SegmentBatch.from_arrays(env_spec=SCALAR_SPEC, **fields | changes)


def test_members():
    batch = segment()
    assert (batch.shape, len(batch), batch.num_steps) == ((2, 4), 2, 7)
    assert batch.dones.tolist() == [[False, True, False, False], [False, True, False, True]]
    assert (batch.masks.tolist(), batch.masks.dtype) == ([[1, 0, 0, 1], [1, 0, 1, 0]], np.float32)
    assert batch.episode_starts.tolist() == [
        [True, False, False, True],
        [False, False, True, False],
    ]
    assert batch.timeout_observations.tolist() == [2, 22]
    assert batch.last_observations.tolist() == [11, 22]
    assert_frozen([batch, batch.masks, batch.last_observations, batch.to_trajectories()])
    assert pickle.loads(pickle.dumps(batch)) == batch
    assert "mean 4, min 1" in batch.summary()


def test_to_trajectories():
    expected = runs(
        [[0, 1, 2], [10, 11], [5, 6, 7], [20, 21, 22]],
        [TIMEOUT, MID, TERMINAL, TIMEOUT],
        rewards=[1, 2, 3, 4, 5, 6, 7],
        from_reset=[True, True, False, True],
        agent_infos={"value": [0, 1, 3, 4, 5, 6, 7]},
    ).evolve(step_types=np.array([FIRST, TIMEOUT, FIRST, MID, TERMINAL, FIRST, TIMEOUT]))
    assert segment().to_trajectories() == expected
    assert segment().to_time_steps() == expected.to_time_steps()


def test_a_row_may_open_with_a_reset_call():
    batch = gb.SegmentBatch.from_arrays(
        env_spec=SCALAR_SPEC,
        observations=[[9, 0, 1]],
        final_observations=[],
        actions=[[1, 0]],
        rewards=[[0, 1]],
        step_types=[[MID, FIRST]],
        valids=[[False, True]],
        from_reset=[False],
    )
    assert batch.to_trajectories() == runs([[0, 1]], [MID])


def test_final_observations_keep_their_precision():
    batch = segment(final_observations=[2.5, 7.5, 22.5])
    assert batch.to_time_steps().next_observations.tolist() == [1, 2.5, 11, 6, 7.5, 21, 22.5]


def test_indexing_splitting_and_joining_by_environment():
    batch = segment()
    assert batch[1].final_observations.tolist() == [7, 22]
    assert batch[[1, 0]].final_observations.tolist() == [7, 22, 2]
    assert batch.split() == [batch[0], batch[1]]
    assert gb.SegmentBatch.concatenate(*batch.split()) == batch
    assert len(batch[:0].to_trajectories()) == len(batch[:0].last_observations) == 0
    plain = batch[0].evolve(agent_infos={})
    joined = gb.SegmentBatch.concatenate(plain, batch[1], fill_missing=True)
    assert joined.agent_infos["_value"].tolist() == [[False] * 4, [True] * 4]


def test_segments_of_different_lengths_are_not_joined():
    short = gb.SegmentBatch.from_arrays(
        env_spec=SCALAR_SPEC,
        observations=[[0, 1]],
        final_observations=[],
        actions=[[0]],
        rewards=[[0]],
        step_types=[[FIRST]],
    )
    with pytest.raises(gb.BatchError, match="4 steps"):
        gb.SegmentBatch.concatenate(segment(), short)


@pytest.mark.parametrize(
    ("field", "value", "row", "text"),
    [
        ("observations", np.zeros((2, 4)), None, "2 by 5"),
        ("observations", [[0] * 5, [0, 0, 0, 0, np.nan]], 1, "step 4"),
        ("final_observations", [2, 7], None, "must be 3"),
        ("actions", [[0] * 4, [0, 0, 2, 0]], 1, "step 2"),
        ("rewards", np.zeros(8), None, "2 by 4"),
        ("rewards", np.zeros((2, 4, 1)), None, "shape"),
        ("step_types", np.ones((2, 3), int), None, "2 by 4"),
        ("step_types", np.ones(8, int), None, r"\[N, T\]"),
        ("step_types", [[0, 3, 1, 0], [1, 2, 0, 7]], 1, "step 3"),
        ("step_types", [[0, 3, 0, 0], [1, 2, 0, 3]], 0, "invalid"),
        ("step_types", [[0, 3, 1, 0], [1, 0, 2, 3]], 1, "FIRST"),
        ("valids", [[True, True, False, False], [True] * 4], 0, "step 3"),
        ("from_reset", [True], None, "batch size 1"),
        ("env_infos", {"x": np.zeros((2, 5))}, None, "2 by 4"),
    ],
)
def test_a_fault_is_named(field, value, row, text):
    with pytest.raises(gb.BatchError, match=text) as caught:
        segment(**{field: value})
    assert (caught.value.field, caught.value.row) == (field, row)
