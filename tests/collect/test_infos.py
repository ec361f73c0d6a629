import gymnasium as gym
import numpy as np
import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.collect import simulators as sim
from tests.collect.envs import MODES, SAME, Counter, constant, counters, lists


@pytest.fixture(params=[None, *MODES])
def collect(request):
    """Episodes of one Counter, alone or in a vector environment."""

    def run(lengths, **infos):
        mode = request.param
        env = counters(lengths, mode=mode, **infos) if mode else Counter(lengths, **infos)
        return gb.Collector(env, constant(env)).episodes(len(lengths)).evolve()

    return run


def one_call(infos, num_envs=3):
    builder = gb.SegmentBuilder(SCALAR_SPEC, num_envs, 1)
    zeros = np.zeros(num_envs, int)
    builder.start(zeros)
    builder.add(zeros, zeros, zeros, zeros, zeros, infos)
    return builder.build().to_time_steps().evolve().env_infos


def test_a_key_that_some_steps_lack_is_marked(collect):
    batch = collect([3], step_info=lambda count: {"cut": True} if count == 3 else {})
    assert lists(batch.env_infos) == {"cut": [False, False, True], "_cut": [False, False, True]}
    joined = gb.EpisodeBatch.concatenate(collect([2]), batch, fill_missing=True)
    assert joined.env_infos["_cut"].tolist() == [False] * 4 + [True]


def test_reset_infos_belong_to_the_episode(collect):
    batch = collect(
        [2, 1],
        step_info=lambda count: {"x": count, "cost": count + 4},
        reset_info=lambda count: {"x": count} | ({"hard": True} if count else {}),
    )
    assert lists(batch.env_infos) == {"x": [1, 2, 11], "cost": [5, 6, 15]}
    assert lists(batch.episode_infos_by_episode) == {
        "x": [0, 10],
        "hard": [False, True],
        "_hard": [False, True],
    }


def test_nested_marks_survive_and_get_none_of_their_own():
    present = np.array([False, True, True])
    infos = {"stats": {"score": np.array([9, 0, 7]), "_score": present}, "_stats": present}
    assert lists(one_call(infos)) == {
        "stats": {"score": [0, 0, 7], "_score": [False, True, True]},
        "_stats": [False, True, True],
    }


def test_text_lists_and_wider_numbers_are_kept(collect):
    def info(count):
        return {"name": "ab" * count, "x": [1, 0.5][count - 1], "pair": (count, 0), 7: np.True_}

    assert lists(collect([2], step_info=info).env_infos) == {
        "name": ["ab", "abab"],
        "x": [1, 0.5],
        "pair": [[1, 0], [2, 0]],
        "7": [True, True],
    }


def test_a_value_that_is_no_array_is_left_out_with_one_warning(collect):
    def info(count):
        return {"sim": {"handle": object(), "time": count}, "goal": None if count > 1 else 4}

    with pytest.warns(gb.DataWarning) as caught:
        batch = collect([600], step_info=info)
    assert [str(warning.message).split()[0] for warning in caught] == [
        "env_infos['sim']['handle']",
        "env_infos['goal']",
    ]
    assert lists(batch.env_infos) == {
        "sim": {"time": list(range(1, 601))},
        "goal": [4] + [0] * 599,
        "_goal": [True] + [False] * 599,
    }


@pytest.mark.parametrize("change_at", [2, 513])
@pytest.mark.parametrize(
    ("before", "after", "key"),
    [
        (1, [1, 2], "x_numbers_1d"),
        (1, [], "x_numbers_1d"),
        (1, "one", "x_text"),
        ("one", b"one", "x_bytes"),
        (1, {"a": 1}, "x_dict"),
        ({"a": 1}, 1, "x_numbers"),
    ],
)
def test_values_of_another_kind_get_a_key_of_their_own(before, after, key, change_at):
    def value(infos, name, row):
        x = infos[name]
        return {"a": x["a"][row]} if isinstance(x, dict) else x[row].tolist()

    env = Counter([520], step_info=lambda n: {"x": before if n < change_at else after})
    with pytest.warns(gb.DataWarning, match=rf"env_infos\['x'\].*under '{key}'") as caught:
        infos = gb.Collector(env, constant(env)).episodes(1).evolve().env_infos
    assert len(caught) == 1
    assert infos["_x"].tolist() == [n < change_at for n in range(1, 521)]
    assert np.array_equal(infos[f"_{key}"], ~infos["_x"])
    assert (value(infos, "x", change_at - 2), value(infos, key, change_at - 1)) == (before, after)


def test_a_dict_that_holds_itself_is_left_out():
    loop = {}
    loop["a"] = loop["b"] = loop
    with pytest.warns(gb.DataWarning, match=r"\['loop'\] nests deeper than 64"):
        assert lists(one_call([{"loop": loop, "x": 1}], 1)) == {"x": [1]}


@pytest.mark.parametrize("value", [1.5, np.zeros(2), "abc", None])
def test_a_vector_info_needs_a_row_for_each_environment(value):
    with pytest.warns(gb.DataWarning, match=r"env_infos\['x'\]"):
        assert one_call({"x": value}) == {}


def test_a_key_never_passes_for_the_marks_of_another():
    with pytest.warns(gb.DataWarning, match=r"env_infos\['_x'\] has the name of the marks"):
        infos = one_call([{"x": 1, "_x": 5}, {}], 2)
    assert lists(infos) == {"x": [1, 0], "_x": [True, False]}


def test_episode_statistics_stay_on_the_step_that_ended():
    env = gym.wrappers.vector.RecordEpisodeStatistics(counters([2], [3]))
    infos = gb.Collector(env, constant(env)).episodes(2).env_infos
    assert infos["_episode"].tolist() == [False, True, False, False, True]
    assert infos["episode"]["r"].tolist() == [0, 2, 0, 0, 3]


@pytest.mark.parametrize(
    "values",
    [
        [2**62 + 1, 2**63 + 5, 3],
        [2**62 + 1, -2.0, 2**62 + 3],
        [[2**62 + 1, 2**63 + 5]],
        [b"ab", b"\x01\x00\x00", b"c"],
        ["a\0", "bc"],
    ],
)
@pytest.mark.parametrize("start", [0, 511])
def test_large_integers_and_text_that_ends_in_nul_are_exact(values, start):
    values = [values[0]] * start + values
    env = Counter([len(values)], step_info=lambda count: {"x": values[count - 1]})
    assert gb.Collector(env, constant(env)).episodes(1).env_infos["x"].tolist() == values


def test_reset_infos_are_exact_and_absent_text_is_empty():
    infos = {0: {"seed": 2**62 + 1}, 10: {"seed": 2**63 + 5, "key": b"a\0"}}
    episodes = gb.Collector(Counter(reset_info=infos.get), lambda _: 0).episodes(2)
    assert lists(episodes.episode_infos_by_episode) == {
        "seed": [2**62 + 1, 2**63 + 5],
        "key": [b"", b"a\0"],
        "_key": [False, True],
    }


@pytest.mark.parametrize("start", [0, 511])
def test_numbers_that_no_dtype_holds_are_kept_apart(start):
    values = [2**62 + 1] * (start + 1) + [0.5]
    env = Counter([len(values)], step_info=lambda count: {"x": values[count - 1]})
    with pytest.warns(gb.DataWarning, match="under 'x_float64'"):
        infos = gb.Collector(env, constant(env)).episodes(1).env_infos
    assert infos["x"][infos["_x"]].tolist() == values[:-1]
    assert infos["x_float64"][~infos["_x"]].tolist() == [0.5]


@pytest.mark.parametrize("num_envs", [1, 2, 3])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_each_environment_gets_its_own_parts_of_a_tuple(num_envs, width):
    h = np.arange(num_envs * width).reshape(num_envs, width)
    infos = one_call({"state": (h, -h), "layers": ((h, -h), (h, h)), "odd": (h, h[:, 0])}, num_envs)
    for env in range(num_envs):
        own = h[env].tolist(), (-h[env]).tolist()
        assert infos["state"][env].tolist() == [*own]
        assert infos["layers"][env].tolist() == [[*own], [own[0], own[0]]]
    assert lists(infos["odd"]) == {"0": h.tolist(), "1": h[:, 0].tolist()}


def test_a_tuple_that_holds_no_batches_has_a_row_for_each_environment():
    rows = np.arange(6).reshape(2, 3)
    infos = one_call({"rows": tuple(rows), "names": ("a", "b")}, 2)
    assert lists(infos) == {"rows": rows.tolist(), "names": ["a", "b"]}


def test_states_with_the_environments_on_their_second_axis_are_not_taken_for_rows():
    h = np.zeros((1, 2, 5))
    with pytest.warns(gb.DataWarning, match="not a row for each of 2 environments"):
        assert one_call({"state": (h, h)}, 2).get("state", {}) == {}


def test_a_single_environments_tuple_of_tensors_is_stacked(torch):
    h = torch.ones(3, requires_grad=True)
    collector = gb.Collector(Counter([1]), lambda _: gb.PolicyStep(0, {"state": (h, 2 * h)}))
    assert collector.episodes(1).agent_infos["state"].tolist() == [[[1] * 3, [2] * 3]]


class Costly(sim.IsaacLabWithFinals):
    """Reports a cost at each step and reset, beside any `final_obs`, and has no `final_info`."""

    def reset(self, **options):
        return super().reset()[0], {"cost": np.zeros(self.num_envs)}

    def report(self, finals, ended):
        return {"cost": np.where(ended, 7, 1), **({"final_obs": finals} if ended.any() else {})}


@pytest.mark.parametrize("declared", [False, True])
def test_an_info_beside_a_final_observation_is_the_ending_steps(declared):
    def collector():
        return gb.Collector(Costly(declared, [[2], [-3]]), lambda _: [0, 0])

    assert lists(collector().segment(4).env_infos) == {"cost": [[1, 7, 1, 7], [1, 1, 7, 1]]}
    episodes = collector().episodes(3)
    assert lists(episodes.env_infos) == {"cost": [1, 7, 1, 7, 1, 1, 7]}
    assert lists(episodes.episode_infos_by_episode) == {"cost": [0] * 3, "_cost": [1, 0, 1]}


@pytest.mark.parametrize("num_envs", [None, 1])
def test_a_buffer_keeps_an_info_beside_a_final_observation(num_envs):
    def rows(x):
        return [x] if num_envs else x

    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9, num_envs=num_envs, autoreset_mode=SAME)
    buffer.start(rows(0))
    buffer.add(*map(rows, (0, 10, 1, True, False, {"final_obs": 1, "cost": 7})))
    assert lists(buffer.to_trajectories().env_infos) == {"cost": [7]}


def test_what_a_vector_wrapper_adds_to_an_ending_call_is_the_steps():
    class Charging(gym.vector.VectorWrapper):
        def step(self, actions):
            *outcome, infos = self.env.step(actions)
            return *outcome, {**infos, "cost": np.where(outcome[2], 7, 1)}

    env = Charging(counters([2], mode=SAME, reset_info=lambda count: {"start": count}))
    episodes = gb.Collector(env, constant(env)).episodes(2)
    assert lists(episodes.env_infos) == {"cost": [1, 7, 1, 7]}
    assert lists(episodes.episode_infos_by_episode) == {"start": [0, 10]}
