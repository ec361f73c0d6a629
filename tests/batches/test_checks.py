"""What construction refuses and accepts, and the place that it names."""

import pickle
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.batches.garage_data import KINDS, episode_data, step_data
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT


def with_actions(space, actions, count=None, **options):
    count = len(actions) if count is None else count
    blank = np.zeros(count, np.int8)
    return gb.TimeStepBatch(
        env_spec=gb.EnvSpec(spaces.Discrete(1), space, **options),
        observations=blank,
        next_observations=blank,
        actions=actions,
        rewards=blank,
        step_types=blank,
    )


def refusal(build, *args, match=None, **kwargs):
    with pytest.raises(gb.BatchError, match=match) as caught:
        build(*args, **kwargs)
    error = caught.value
    assert error.field in str(error)
    assert error.row is None or f"row {error.row}" in str(error)
    return error.field, error.path, error.row


BYTES = spaces.Box(0, 255, (), np.uint8)
WORDS = spaces.Text(3, min_length=2, charset="abc")


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Discrete(3, start=-1), [-1, 0, 1], [2, -2]),
        (BYTES, [0, 255], [256, -1]),
        (spaces.MultiDiscrete([2, 5], start=[0, -2]), [[0, -2], [1, 2]], [[2, 0], [-1, 0], [0, 3]]),
        (spaces.MultiDiscrete([[2], [3]]), [[[1], [2]]], [[[2], [2]]]),
        (spaces.MultiBinary(2), [[0, 1]], [[0, 2], [-1, 0]]),
        (spaces.Box(0, 1, (), bool), [0, 1], [2]),
        (spaces.Box(0, 2**62, (), np.int64), [2**62], [2**62 + 1]),
        (spaces.Box(-np.inf, np.inf, (2,)), [[-np.inf, np.inf]], [[0, np.nan]]),
        (WORDS, ["ab", "cab"], ["a", "abca", "ax"]),
    ],
)
@pytest.mark.parametrize("repeats", [1, 40_000])
def test_every_row_meets_its_space(space, good, bad, repeats):
    rows = np.concatenate([np.array(good)] * repeats)
    assert with_actions(space, rows).actions is rows
    for value in bad:
        wrong = np.concatenate([rows, np.array([value]), rows[:1]])
        assert refusal(with_actions, space, wrong) == ("actions", (), len(rows))


@pytest.mark.parametrize(
    ("space", "accepted", "refused"),
    [
        (spaces.Discrete(2), "i1 u1 u8 >i4", "f4 ? O U1 c8"),
        (BYTES, "u1 i8", "f8 ?"),
        (spaces.MultiBinary(1), "? i1 u8", "f4"),
        (spaces.Box(0, 1, (1,)), "f2 f4 f8 >f4 u1 i8", "c8 O U1 m8[s]"),
    ],
)
def test_dtypes_are_kept_or_refused(space, accepted, refused):
    for dtype in accepted.split():
        assert with_actions(space, np.ones((2, *space.shape), dtype)).actions.dtype == dtype
    for dtype in refused.split():
        actions = np.ones((2, *space.shape), dtype)
        assert refusal(with_actions, space, actions, match="dtype") == ("actions", (), None)


def test_text_may_be_objects_but_only_strings():
    assert with_actions(WORDS, np.array(["ab"], object)).actions[0] == "ab"
    assert refusal(with_actions, WORDS, np.array(["ab", None], object))[2] == 1
    assert refusal(with_actions, WORDS, np.array([b"ab"]), match="strings")[2] is None


def test_unsigned_values_do_not_wrap_into_range():
    actions = np.array([0, 2**64 - 1], np.uint64)
    assert refusal(with_actions, spaces.Discrete(3, start=-1), actions)[2] == 1


def test_a_wide_float_is_kept_exactly():
    batch = with_actions(spaces.Box(0, 1e9, (), np.float64), np.array([16777217.0]))
    assert gb.TimeStepBatch.concatenate(batch, batch)[1].actions.tolist() == [16777217]


UNEVEN = spaces.Box(np.float32([-1, -np.inf]), np.float32([1, 5]))


@pytest.mark.parametrize("count", [3, 50_000])
def test_values_outside_a_float_box_warn_once_or_are_refused(count):
    actions = np.full((count, 2), [1.0, 5.0])
    with_actions(UNEVEN, actions.copy(), strict_bounds=True)
    actions[-2:, 0] = 1.5
    assert refusal(with_actions, UNEVEN, actions, strict_bounds=True)[2] == count - 2
    with pytest.warns(
        gb.BoundsWarning, match=rf"actions has 1.5 at row {count - 2}, entry \[0\]"
    ) as seen:
        batch = with_actions(UNEVEN, actions)
    assert [warning.filename for warning in seen] == [__file__]
    # Warnings are errors in these tests, so none of these warns again.
    assert gb.TimeStepBatch.concatenate(batch[:1], batch[[-1]]).actions[1, 0] == 1.5
    assert batch.evolve(rewards=np.ones(count)).actions is actions


def test_one_warning_names_every_field_out_of_bounds():
    data = step_data()
    changes = {name: -data[name] for name in ("observations", "next_observations")}
    with pytest.warns(gb.BoundsWarning, match="^observations.*next_observations") as seen:
        gb.TimeStepBatch(**data | changes)
    assert len(seen) == 1


def test_nan_is_found_behind_a_value_out_of_bounds():
    actions = np.array([[9, 0], [0, 0], [0, np.nan]])
    assert refusal(with_actions, UNEVEN, actions, match="NaN")[2] == 2


@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_nan_is_refused_in_each_field_and_nothing_is_frozen(cls, make):
    for field in make().keys() & {
        "observations",
        "next_observations",
        "last_observations",
        "rewards",
    }:
        data = make()
        data[field] = data[field].astype(float)
        data[field].flat[-1] = np.nan
        assert refusal(cls, **data, match="NaN") == (field, (), len(data[field]) - 1)
        arrays = [*data.values(), *data["env_infos"].values()]
        assert all(x.flags.writeable for x in arrays if isinstance(x, np.ndarray))


def test_a_warning_that_is_an_error_freezes_nothing():
    actions = np.array([[9.0, 0]])
    with warnings.catch_warnings(action="error"), pytest.raises(gb.BoundsWarning):
        with_actions(UNEVEN, actions)
    assert actions.flags.writeable


NESTED = spaces.Dict(z=spaces.Tuple([BYTES, spaces.Dict(k=spaces.Discrete(2))]), a=BYTES)
OK = np.zeros(2, int)


@pytest.mark.parametrize(
    ("actions", "path", "row"),
    [
        ({"z": (OK, {"k": np.array([0, 2])}), "a": OK}, ("z", 1, "k"), 1),
        ({"z": (OK, {"k": OK[:1]}), "a": OK}, ("z", 1, "k"), None),
        ({"z": (OK[:, None], {"k": OK}), "a": OK}, ("z", 0), None),
        ({"z": (OK, {"k": [0, 0]}), "a": OK}, ("z", 1, "k"), None),
        ({"z": (OK, {}), "a": OK}, ("z", 1, "k"), None),
        ({"z": (OK, {"k": OK}), "a": OK, "extra": OK}, ("extra",), None),
        ({"z": (OK,), "a": OK}, ("z", 1), None),
        ({"z": [OK, {"k": OK}], "a": OK}, ("z",), None),
        (OK, (), None),
    ],
)
def test_a_fault_in_a_nest_is_named_by_its_path(actions, path, row):
    assert refusal(with_actions, NESTED, actions, 2) == ("actions", path, row)


def test_the_space_fixes_key_order():
    assert list(with_actions(NESTED, {"a": OK, "z": (OK, {"k": OK})}, 2).actions) == ["z", "a"]


def test_a_masked_array_cannot_hide_nan():
    actions = np.ma.masked_invalid([[np.nan, 0.0]])
    assert refusal(with_actions, UNEVEN, actions, match="MaskedArray") == ("actions", (), None)


@pytest.mark.parametrize(
    ("lengths", "row"),
    [
        ([10, 20, 7, 25, 25, 40, 10, 6], None),
        ([10, 20, 7, 25, 25, 40, 10], None),
        ([10, 20, 7, 25, 25, 40, 15], None),
        ([10, 20, 7, 25, 25, 40, 15, 0], 7),
        ([-10, 40, 7, 25, 25, 40, 10, 5], 0),
        ([2**62] * 4 + [100, 27, 10, 5], 0),
    ],
)
def test_wrong_lengths_take_the_blame(lengths, row):
    data = episode_data() | {"lengths": np.array(lengths)}
    assert refusal(gb.EpisodeBatch, **data) == ("lengths", (), row)


def test_many_wrong_infos_do_not_outvote_the_fields():
    data = step_data() | {"env_infos": {str(key): np.zeros(3) for key in range(20)}}
    assert refusal(gb.TimeStepBatch, **data) == ("env_infos", ("0",), None)


def test_narrow_lengths_do_not_overflow():
    batch = gb.EpisodeBatch(
        **episode_data() | {"lengths": episode_data()["lengths"].astype(np.int8)}
    )
    assert batch[-1].rewards.tolist() == [137, 138, 139, 140, 141]


@pytest.mark.parametrize("cls", [gb.EpisodeBatch, gb.TrajectoryBatch])
@pytest.mark.parametrize(
    ("row", "step_type"),
    [(12, TERMINAL), (12, TIMEOUT), (12, FIRST), (10, TERMINAL), (29, FIRST), (12, 4), (12, -1)],
)
def test_a_misplaced_step_type_is_refused(cls, row, step_type):
    data = episode_data()
    data["step_types"][row] = step_type
    assert refusal(cls, **data) == ("step_types", (), row)


def test_a_cut_run_is_a_trajectory_but_no_episode():
    data = episode_data()
    data["step_types"][[10, 29]] = MID
    assert refusal(gb.EpisodeBatch, **data, match="TrajectoryBatch") == ("step_types", (), 29)
    assert gb.TrajectoryBatch(**data).from_reset.tolist() == [True] * 8


def test_an_episode_may_pass_the_time_limit():
    data = episode_data()
    spec = gb.EnvSpec(data["env_spec"].observation_space, data["env_spec"].action_space, 5)
    assert gb.EpisodeBatch(**data | {"env_spec": spec}).valids.shape == (8, 40)


def test_terminals_and_step_types_must_agree():
    data = episode_data()
    assert gb.EpisodeBatch(**data, terminals=data["step_types"] == TERMINAL).timeouts[-1]
    ends = data["step_types"] >= TERMINAL
    assert refusal(gb.EpisodeBatch, **data, terminals=ends) == ("terminals", (), 141)
    assert refusal(gb.EpisodeBatch, **data | {"step_types": None}) == ("step_types", (), None)


@pytest.mark.parametrize(
    ("changes", "place"),
    [
        ({"env_spec": None}, ("env_spec", (), None)),
        ({"rewards": None}, ("rewards", (), None)),
        ({"rewards": np.array(1.0)}, ("rewards", (), None)),
        ({"discounts": np.array([0.5, 1.5])}, ("discounts", (), 1)),
        ({"env_infos": []}, ("env_infos", (), None)),
        ({"env_infos": {3: OK}}, ("env_infos", (3,), None)),
        ({"env_infos": {"a": {"b": np.array(1)}}}, ("env_infos", ("a", "b"), None)),
        ({"step_types": np.array([FIRST, "MID"], object)}, ("step_types", (), None)),
    ],
)
def test_other_bad_arguments(changes, place):
    assert refusal(gb.TimeStepBatch, **step_data() | changes) == place


def test_infos_that_contain_themselves_are_refused():
    infos = {}
    infos["again"] = infos
    batch = gb.TimeStepBatch(**step_data())
    for build in (gb.TimeStepBatch, gb.TimeStepBatch.from_arrays):
        assert refusal(build, **step_data() | {"env_infos": infos}, match="64")[0] == "env_infos"
    assert refusal(batch.with_agent_infos, **infos, match="64")[0] == "agent_infos"


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(gb.BatchError("text", "actions", ("a", 0), 3)))
    assert (str(error), error.field, error.path, error.row) == ("text", "actions", ("a", 0), 3)
