"""What code written for garage's batches relies on."""

import itertools

import attrs
import numpy as np
import pytest

import garage_batches as gb
from tests.batches.garage_data import KINDS, LENGTHS, episode_data, garage_spec, step_data
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT


@pytest.mark.parametrize("module", ["gymnasium.spaces", "gym.spaces", "akro"])
@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_a_batch_keeps_the_objects_that_it_is_given(cls, make, module):
    data = make(garage_spec(pytest.importorskip(module).Box))
    batch = cls(**data)
    for name, given in data.items():
        if name == "episode_infos" and cls is not gb.TimeStepBatch:
            name = "episode_infos_by_episode"
        assert getattr(batch, name) is given
    assert batch.agent_infos["prev_action"] is batch.actions
    assert attrs.has(cls)


def test_an_array_of_step_types_has_dtype_int8():
    assert np.array([FIRST, TIMEOUT], dtype=gb.StepType).dtype == np.int8
    assert {t.name: t.value for t in gb.StepType} == {
        "FIRST": 0,
        "MID": 1,
        "TERMINAL": 2,
        "TIMEOUT": 3,
    }


@pytest.mark.parametrize("dtype", [object, np.uint8, np.int32, np.uint64])
@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_step_types_may_be_any_integers_or_objects(cls, make, dtype):
    data = make()
    step_types = np.array([gb.StepType(t) for t in data["step_types"]], dtype=dtype)
    batch = cls(**data | {"step_types": step_types})
    assert batch == cls(**data)
    assert batch.step_types.dtype.kind in "iu"


def test_terminals_may_replace_step_types():
    terminals = np.array([False, True])
    batch = gb.TimeStepBatch(**step_data() | {"step_types": None, "terminals": terminals})
    assert batch.terminals is terminals
    assert batch.step_types.tolist() == [MID, TERMINAL]


def test_time_steps_of_episodes_never_look_into_the_next_one():
    episodes = gb.EpisodeBatch(**episode_data())
    steps = gb.TimeStepBatch.from_episode_batch(episodes)
    np.testing.assert_array_equal(steps.next_observations[:9], episodes.observations[1:10])
    np.testing.assert_array_equal(
        steps.next_observations[np.cumsum(LENGTHS) - 1], episodes.last_observations
    )
    np.testing.assert_array_equal(steps.next_observations[10], episodes.observations[11])
    assert steps.episode_infos["task_one_hot"][9:11].tolist() == [[1, 0], [0, 1]]
    assert steps == gb.TimeStepBatch.from_trajectory_batch(episodes.to_trajectories())


def message(cls, data, **changes):
    with pytest.raises(ValueError) as caught:
        cls(**data | changes)
    assert caught.value.field in changes
    return str(caught.value)


def assert_has(text, *phrases):
    for phrase in phrases:
        assert phrase in text


@pytest.mark.parametrize("field", ["observations", "next_observations", "actions"])
@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_phrases_for_a_wrong_row_shape(cls, make, field):
    data = make()
    if field in data:
        assert_has(
            message(cls, data, **{field: data[field][:, 0]}),
            f"{field} must conform",
            f"{field} should have the same dimensionality",
            f"Each {field[:-1]} has shape",
        )


@pytest.mark.parametrize("index", [np.s_[:-1], np.s_[:, :, :, :1]])
def test_phrases_for_wrong_last_observations(index):
    data = episode_data()
    text = message(gb.EpisodeBatch, data, last_observations=data["last_observations"][index])
    assert "last_observations must have the same number of entries" in text


@pytest.mark.parametrize("field", ["observations", "actions", "rewards", "step_types"])
@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_phrases_for_a_wrong_batch_size_or_a_list(cls, make, field):
    data = make()
    dimension = f"batch dimension of {field}"
    for wrong in (data[field][:-1], np.array([])):
        text = message(cls, data, **{field: wrong})
        assert_has(text, f"{field} has batch size {len(wrong)}", dimension)
    assert_has(message(cls, data, **{field: []}), f"{field} is not of type", dimension)


@pytest.mark.parametrize(
    ("field", "change", "phrases"),
    [
        ("step_types", lambda x: x.reshape(2, -1), ["step_types has batch size 2"]),
        ("rewards", lambda x: x.reshape(2, -1), ["rewards has shape"]),
        ("rewards", lambda x: x[:, None], ["rewards has shape"]),
        ("lengths", lambda x: x.reshape(4, -1), ["lengths has shape"]),
        ("lengths", np.float32, ["lengths has dtype float32"]),
        (
            "step_types",
            np.float32,
            ["step_types has dtype float32", "step_types must be a StepType"],
        ),
    ],
)
def test_phrases_for_wrong_scalars(field, change, phrases):
    data = episode_data()
    assert_has(message(gb.EpisodeBatch, data, **{field: change(data[field])}), *phrases)


@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_phrases_for_wrong_terminals(cls, make):
    data = make()
    terminals = data.pop("step_types") >= TERMINAL
    assert "terminals tensor must be dtype" in message(cls, data, terminals=np.float32(terminals))
    dimension = "batch dimension of terminals"
    assert_has(message(cls, data, terminals=[]), "terminals is not of type", dimension)
    assert_has(message(cls, data, terminals=terminals[:1]), "terminals has batch size 1", dimension)


@pytest.mark.parametrize("field", ["env_infos", "agent_infos", "episode_infos"])
@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_phrases_for_wrong_infos(cls, make, field):
    data = make()
    assert_has(
        message(cls, data, **{field: data[field] | {"hidden": np.zeros(1)}}),
        f"Entry 'hidden' in {field} has batch size 1",
        f"entry in {field} must have a batch dimension",
    )
    assert_has(
        message(cls, data, **{field: data[field] | {"bar": []}}),
        f"Entry 'bar' in {field}",
        f"entry in {field} must be a numpy array",
    )


def test_phrases_for_nothing_to_join():
    for cls, _ in KINDS:
        with pytest.raises(ValueError, match="at least one"):
            cls.concatenate()
    with pytest.raises(ValueError, match="at least one dict"):
        gb.TimeStepBatch.from_time_step_list(garage_spec(), [])


def test_behaviour_cloning_from_an_expert_source():
    def expert():
        while True:
            yield gb.TimeStepBatch.from_episode_batch(gb.EpisodeBatch(**episode_data()))

    batch = gb.TimeStepBatch.concatenate(*itertools.islice(expert(), 3))
    data = episode_data()
    np.testing.assert_array_equal(batch.actions, np.tile(data["actions"], (3, 1)))
    np.testing.assert_array_equal(batch.observations[284:], data["observations"])


def test_behaviour_cloning_from_paths():
    data = episode_data()
    path = {name: data[name][:3] for name in ("actions", "rewards")}
    path |= {"observations": data["observations"][:4], "dones": np.array([False, False, True])}
    batch = gb.TrajectoryBatch.from_trajectory_list(data["env_spec"], [path, path])
    np.testing.assert_array_equal(batch.observations[3:], data["observations"][:3])
    assert batch.actions.tolist() == [[0, 0], [1, 1], [0, 2]] * 2


def single_step(step_type=MID, **changes):
    fields = {"action": np.array([1, 2]), "reward": 0.5, "observation": np.ones((4, 3, 2))}
    fields |= {"env_spec": garage_spec(), "env_info": {"TimeLimit.truncated": False, "n": 3}}
    return gb.EnvStep(**fields | changes, step_type=step_type)


def test_single_steps_are_frozen_and_compare_by_value():
    step = single_step()
    assert step == single_step()
    assert step != single_step(action=np.array([1, 3]))
    assert step != single_step(env_info={"n": 3})
    assert step != single_step(TERMINAL)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        step.reward = 1


@pytest.mark.parametrize(
    ("step_type", "true"),
    [(FIRST, "first"), (MID, "mid"), (TERMINAL, "terminal last"), (TIMEOUT, "timeout last")],
)
def test_a_time_step_joins_an_env_step(step_type, true):
    env_step, before, agent_info, episode_info = single_step(step_type), np.zeros(2), {"h": 1}, {}
    step = gb.TimeStep.from_env_step(env_step, before, agent_info, episode_info)
    given = (env_step.env_spec, episode_info, before, env_step.action, 0.5, env_step.observation)
    given += (env_step.env_info, agent_info, step_type)
    assert step == gb.TimeStep(*given)
    assert step.observation is before
    assert step.next_observation is env_step.observation
    for either in (step, env_step):
        names = ("first", "mid", "terminal", "timeout", "last")
        assert [name for name in names if getattr(either, name)] == true.split()


@pytest.mark.parametrize(
    ("count", "limit", "done", "expected"),
    [
        (1, 5, False, FIRST),
        (2, 5, False, MID),
        (1, 5, True, TERMINAL),
        (5, 5, False, TIMEOUT),
        (5, 5, True, TIMEOUT),
        (6, 5, False, TIMEOUT),
        (1, 1, False, TIMEOUT),
        (500, None, False, MID),
    ],
)
def test_get_step_type(count, limit, done, expected):
    assert gb.StepType.get_step_type(count, limit, done) is expected


def test_get_step_type_counts_from_one():
    with pytest.raises(ValueError, match="step_cnt"):
        gb.StepType.get_step_type(0, 5, False)


def test_from_flags_lets_termination_win():
    flags = np.array(list(itertools.product([False, True], repeat=3))).T
    step_types = gb.StepType.from_flags(*flags)
    assert step_types.tolist() == [MID, FIRST, TIMEOUT, TIMEOUT, *[TERMINAL] * 4]
    assert step_types.dtype == np.int8
