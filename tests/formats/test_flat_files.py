"""D4RL's layout, and through it the rules for what a file leaves out."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.datasets import reading
from garage_batches.datasets.reading import Reader
from garage_batches.datasets.streaming import Streamed
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT, assert_frozen
from tests.formats.files import d4rl, endings, flags, read_warned, save_keys, seen


def test_next_observations_give_each_episode_its_own_final_one(file):
    batch = gb.read(d4rl(file, [0, 1, 10, 11], [1, 2, 11, 12], timeouts=[1, 3]))
    assert type(batch) is gb.TrajectoryBatch
    assert seen(batch) == [[0, 1, 2], [10, 11, 12]]
    assert batch.step_types.tolist() == [FIRST, TIMEOUT, FIRST, TIMEOUT]
    assert_frozen(batch)


def test_without_them_a_timed_out_run_keeps_its_last_reward_and_has_no_last_transition(file):
    batch = gb.read(d4rl(file, [0, 1, 10, 11], timeouts=[1, 3], rewards=[0, 1, 0, 1]))
    assert (batch.total_rewards.tolist(), batch.unknown) == ([1, 1], {"final_observations"})
    assert batch.to_time_steps().next_observations.tolist() == [1, 11]


def test_on_request_it_gives_up_its_last_row(file):
    batch, warned = read_warned(d4rl(file, [0, 1, 10, 11], timeouts=[1, 3]), missing_final="drop")
    assert seen(batch) == [[0, 1], [10, 11]]
    assert endings(batch) == [TIMEOUT, TIMEOUT]
    assert "dropped" in warned
    assert warned.endswith("At episode 0 step 1 (row 1), episode 1 step 1 (row 3): 2 in all.")


def test_without_them_a_terminated_episode_keeps_its_last_step_and_is_marked(file):
    path = d4rl(file, [0, 1, 10, 11, 20], terminals=[1], timeouts=[3])
    batch, warned = read_warned(path, missing_final="drop")
    assert seen(batch) == [[0, 1, 1], [10, 11]]
    assert batch.episode_infos_by_episode["last_observation_missing"].tolist() == [True, False]
    assert not batch.unknown
    assert "is left out. At episode 2 step 0 (row 4)." in warned


def test_rows_after_the_last_flag_are_a_cut_run(file):
    path = d4rl(file, [0, 1, 2, 10, 11], [1, 2, 3, 11, 12], [2], rewards=[1, 1, 1, 5, 5])
    batch = gb.read(path)
    assert batch.lengths.tolist() == [3, 2]
    assert batch.total_rewards.tolist() == [3, 10]
    assert endings(batch) == [TERMINAL, MID]


def test_termination_wins_over_a_time_out_on_the_same_row(file):
    assert endings(gb.read(d4rl(file, [0, 1], [1, 2], [1], [1]))) == [TERMINAL]


def test_an_unflagged_reset_cuts_the_run_instead_of_joining_two_episodes(file):
    batch, warned = read_warned(d4rl(file, [0, 1, 10, 11], [1, 2, 11, 12], [3]))
    assert seen(batch) == [[0, 1, 2], [10, 11, 12]]
    assert endings(batch) == [MID, TERMINAL]
    assert batch.from_reset.tolist() == [True, False]
    assert "cut there. At episode 0 step 1 (row 1)." in warned


def test_next_observations_at_another_precision_are_no_break(file):
    path = d4rl(file, [0.1, 0.2], terminals=[1], next_observations=np.float64([0.2, 0.3]))
    assert gb.read(path).lengths.tolist() == [2]


def test_with_no_timeouts_key_episodes_also_end_at_the_limit(file):
    path = d4rl(file, range(10), terminals=[4, 7], timeouts=None)
    batch = gb.read(path, max_episode_length=3)
    assert seen(batch) == [[0, 1, 2, 2], [3, 4, 4], [5, 6, 7, 7], [8, 9, 9]]
    assert endings(batch) == [TIMEOUT, TERMINAL, TIMEOUT, MID]
    assert batch.env_spec.max_episode_length == 3


def test_float_flags_columns_byte_order_and_extras_are_ordinary(file):
    plain = gb.read(d4rl(file, [0, 1, 2], [1, 2, 3], [2]))
    keys = {
        "observations": np.array([0, 1, 2], ">f4"),
        "next_observations": np.array([1, 2, 3], ">f4"),
        "actions": np.int32([[0], [1], [0]]),
        "rewards": np.ones((3, 1)),
        "terminals": np.float32([[0], [0], [1]]),
        "timeouts": np.zeros(3),
        "metadata/weights": np.zeros((7, 2)),
        "infos/seed": 7,
        "algorithm": b"SAC",
    }
    assert gb.read(save_keys(file, **keys)) == plain


def test_other_arrays_with_a_row_per_step_become_env_infos(file):
    extras = {"infos/arm/qpos": np.asfortranarray([[1, 2], [3, 4]]), "costs": [5, 6], "odd": [1]}
    batch, warned = read_warned(d4rl(file, [0, 1], [1, 2], [1], **extras))
    assert batch.env_infos.keys() == {"arm", "costs"}
    assert batch.env_infos["arm"]["qpos"].tolist() == [[1, 2], [3, 4]]
    assert "env_infos['odd'] has the wrong number of rows: 2 expected, 1 found" in warned


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (np.int32([0, 3]), spaces.Discrete(4)),
        (np.int8([[-2], [1]]), spaces.Discrete(4, start=-2)),
        (np.float64([[0], [1]]), spaces.Box(-np.inf, np.inf, (1,), np.float64)),
        (np.zeros((2, 3), np.uint8), spaces.Box(0, 255, (3,), np.uint8)),
        (np.zeros((2, 3), bool), spaces.Box(0, 1, (3,), bool)),
        (np.uint64([0, 2**64 - 1]), spaces.Box(0, 2**64 - 1, (), np.uint64)),
    ],
)
def test_spaces_are_the_widest_that_the_arrays_suggest(file, actions, space):
    assert gb.read(d4rl(file, [0, 1], [1, 2], [1], actions=actions)).env_spec.action_space == space


def test_a_discrete_space_spans_the_final_observations_too(file):
    path = d4rl(file, [0, 0], terminals=[1], observations=[0, 1], next_observations=[1, 9])
    assert gb.read(path).env_spec.observation_space == spaces.Discrete(10)


def test_a_given_spec_decides_shapes_and_bounds(file):
    path = d4rl(file, [0, 1], [1, 2], [1], actions=np.float32([[0], [2]]))
    box = spaces.Box(0, 1, (1,))
    with pytest.warns(gb.BoundsWarning, match="last_observations"):
        batch = gb.read(path, env_spec=gb.EnvSpec(box, spaces.Discrete(3)))
    assert (batch.observations.shape, batch.actions.tolist()) == ((2, 1), [0, 2])
    for spec, field in [
        (gb.EnvSpec(box, spaces.Discrete(3), strict_bounds=True), "last_observations"),
        (gb.EnvSpec(box, spaces.Discrete(2)), "actions"),
        (gb.EnvSpec(spaces.Box(0, 9, (2,)), spaces.Discrete(3)), "observations"),
        (gb.EnvSpec(spaces.Dict(x=box), spaces.Discrete(3)), "observations"),
    ]:
        with pytest.raises(gb.BatchError) as caught:
            gb.read(path, env_spec=spec)
        assert caught.value.field == field


def test_nan_is_refused_by_its_row_in_the_file_or_skipped(file):
    path = d4rl(file, range(6), timeouts=[1, 5], rewards=[1, 1, 1, np.nan, 1, 1])
    with pytest.raises(gb.BatchError, match=r"rewards holds NaN. At episode 1 step 1") as caught:
        gb.read(path)
    assert (caught.value.field, caught.value.row) == ("rewards", 3)
    assert isinstance(caught.value, gb.StorageError)
    assert str(path) in str(caught.value)
    batch, warned = read_warned(path, on_invalid="skip")
    assert seen(batch) == [[0, 1, 1]]
    assert "(row 3). Each such episode is skipped." in warned


@pytest.mark.parametrize("key", ["observations", "actions", "next_observations"])
def test_a_short_array_is_refused_even_when_skipping(file, key):
    path = d4rl(file, range(4), range(1, 5), [1, 3], **{key: np.zeros(3)})
    with pytest.raises(gb.StorageError, match=f"{key} has the wrong .* 4 expected, 3 found"):
        gb.read(path, on_invalid="skip")


def test_a_file_of_no_rows_is_an_empty_batch(file):
    assert len(gb.read(d4rl(file, []))) == 0


@pytest.mark.parametrize("following", [False, True])
def test_small_chunks_give_the_same_runs_and_findings(file, following):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(301, 2))
    path = save_keys(
        file,
        observations=x[:-1],
        next_observations=np.where(flags(300, 7, 150)[:, None], 9, x[1:]) if following else None,
        actions=np.arange(300) // 100,
        rewards=rng.normal(size=300),
        terminals=rng.random(300) < 0.1,
        timeouts=rng.random(300) < 0.1,
    )
    with Reader(path) as reader, pytest.MonkeyPatch.context() as patch:
        (whole,) = Streamed(reader, "raise").batches()
        found = {f.message: f.as_dict() for f in reader.findings}
        patch.setattr(reading, "CHUNK_BYTES", 500)
        parts = list(Streamed(reader, "raise").batches())
        assert {f.message: f.as_dict() for f in reader.findings} == found
    assert len(parts) > 10
    assert gb.TrajectoryBatch.concatenate(*parts) == whole


def test_wrong_arguments_are_named(file):
    path = d4rl(file, [0], [1], [0])
    for name in ("format", "ends", "on_invalid", "max_episode_length"):
        with pytest.raises(ValueError, match=name):
            gb.read(path, **{name: "other"})
    with pytest.raises(gb.StorageError, match="lacks obs, episode_starts"):
        gb.read(path, format="sb2")
