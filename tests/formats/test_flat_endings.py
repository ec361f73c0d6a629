"""Tables and flat files give the endings that they state, and no others."""

import numpy as np
import pytest

import garage_batches as gb
from tests.formats.files import d4rl, flags, read_warned, reported, save_keys, seen

TWO = {"obs": np.float32([0, 1, 10, 11]), "action": [0, 1, 0, 1], "reward": [0.0, 1, 0, 1]}
NEXT = {"next_obs": np.float32([1, 2, 11, 12])}
DONE = TWO | NEXT | {"done": flags(4, 1, 3)}


def discounts(source):
    return gb.TransitionSampler(source, gamma=0.5)[:].discounts.tolist()


def test_done_alone_allows_cloning_and_no_target(tmp_path):
    batch = gb.read(DONE)
    assert (batch.unknown, batch.total_rewards.tolist()) == ({"endings"}, [1, 1])
    assert batch.to_time_steps().actions.tolist() == [0, 1, 0, 1]
    for use in (lambda: batch.terminals, lambda: discounts(batch)):
        with pytest.raises(gb.UnknownError, match="unknown_ending="):
            use()
    gb.save(batch, tmp_path)
    assert discounts(gb.read(tmp_path, unknown_ending="timeout")) == [0.5] * 4
    assert discounts(gb.read(tmp_path, unknown_ending="terminated")) == [0.5, 0, 0.5, 0]


def flat(lengths, name="terminals"):
    rows = sum(lengths)
    steps = {"observations": np.arange(float(rows)), "actions": np.zeros(rows)}
    return steps | {"rewards": np.ones(rows), name: flags(rows, *np.cumsum(lengths) - 1)}


@pytest.mark.parametrize("name", ["terminals", "terminated"])
@pytest.mark.parametrize(
    ("lengths", "piled"),
    [
        ([200] * 5, 5),
        ([9, 9], 2),
        ([5, 7, 9, 9, 9], 3),
        ([300, 420, 710, 1000, 1000], 2),
        ([*range(20, 1000, 3), *[1000] * 12], 12),
        ([5, 7, 8, 9, 9], 0),
        ([4, 4, 4, 5], 0),
        ([1] * 4, 0),
        ([200], 0),
    ],
)
def test_terminations_that_pile_up_at_the_greatest_length_are_unknown(name, lengths, piled):
    steps, rest = flat(lengths, name), ["TERMINATED"] * (len(lengths) - piled)
    assert reported(gb.read(steps)) == rest + ["COMPLETE"] * piled
    if piled:
        settled = gb.read(steps, max_episode_length=max(lengths))
        assert reported(settled) == rest + ["TIMED_OUT"] * piled
    assert not gb.read(steps | {"timeouts": flags(sum(lengths))}).unknown


@pytest.mark.parametrize(
    "more",
    [
        {"TimeLimit.truncated": flags(4, 1)},
        {"TimeLimit.truncated": [np.nan, 1, np.nan, np.nan]},
        {"TimeLimit.truncated": [None, True, None, False]},
        {"info.TimeLimit.truncated": flags(4, 1)},
        {"infos/TimeLimit.truncated": flags(4, 1)},
        {"info": [{}, {"TimeLimit.truncated": True}, {}, {"lives": 0}]},
    ],
)
@pytest.mark.parametrize("steps", [DONE, flat([2, 2])])
def test_gyms_info_tells_time_outs_from_terminations(steps, more):
    assert reported(read_warned(steps | more)[0]) == ["TIMED_OUT", "TERMINATED"]


def test_the_log_of_a_real_vector_environment_has_its_endings_and_final_observations():
    env_util = pytest.importorskip("stable_baselines3.common.env_util")
    env = env_util.make_vec_env("CartPole-v1", 1, seed=0, env_kwargs={"max_episode_steps": 9})
    observation, rows, finals, expected = env.reset(), [], [], []
    while len(finals) < 6:
        action = np.array([len(rows) % 2 * (len(finals) % 2)])
        following, reward, done, (info,) = env.step(action)
        rows.append((observation[0], action[0], reward[0], following[0], done[0], info))
        observation = following
        if done[0]:
            finals.append(info["terminal_observation"])
            expected.append("TERMINATED" if abs(finals[-1][2]) > np.radians(12) else "TIMED_OUT")
    names = "obs", "action", "reward", "next_obs", "done", "info"
    batch, _ = read_warned(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))
    assert (reported(batch), len(set(expected))) == (expected, 2)
    assert np.array_equal(batch.last_observations, finals)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"truncations": flags(4, 1)}, ["TIMED_OUT", "TERMINATED"]),
        ({"dones": flags(4, 1, 3)}, ["TIMED_OUT", "TERMINATED"]),
        ({"episode_id": [0, 0, 1, 1]}, ["UNKNOWN", "TERMINATED"]),
        ({"infos/timestep": [0, 1, 0, 1]}, ["UNKNOWN", "TERMINATED"]),
    ],
)
def test_a_d4rl_file_may_show_its_other_ends_as_a_table_does(file, more, expected):
    batch = gb.read(d4rl(file, [0, 1, 10, 11], terminals=[3], timeouts=None, **more))
    assert (reported(batch), len(batch.env_infos)) == (expected, 1)


def test_a_d4rl_files_ids_put_it_in_order_but_a_duration_is_no_counter(file):
    marks = {"episode": [0, 1, 0, 1], "t": [0, 0, 1, 1]}
    batch = gb.read(d4rl(file, [0, 10, 1, 11], terminals=[2], timeouts=[3], **marks))
    assert seen(batch) == [[0, 1, 1], [10, 11, 11]]
    path = d4rl(file, [0, 1, 2], terminals=[2], timeouts=None, timestep=[0.05] * 3)
    assert gb.read(path).lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("names", "ending"),
    [
        (["done"], "CUT"),
        (["terminated", "truncated"], "CUT"),
        (["terminated"], "UNKNOWN"),
        (["truncated"], "UNKNOWN"),
    ],
)
def test_an_end_with_no_flag_is_a_cut_only_if_every_other_end_would_have_one(names, ending):
    steps = TWO | {"episode": [0, 0, 1, 1]} | dict.fromkeys(names, flags(4))
    assert reported(gb.read(steps)) == [ending] * 2


def test_a_table_with_no_rewards_opens(file):
    steps = {name: x for name, x in DONE.items() if name != "reward"}
    assert gb.read(steps).unknown == {"endings", "rewards"}
    assert gb.read(steps, columns={"rewards": None}).total_rewards.tolist() == [0, 0]
    path = d4rl(file, [0, 1, 2], terminals=[2], timeouts=None, rewards=None)
    with pytest.raises(gb.StorageError, match=r"format='ogbench' .* format='d4rl'"):
        gb.read(path)
    assert gb.read(path, format="d4rl").unknown == {"rewards"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("columns", [None, {"rewards": "next/reward"}])
def test_a_real_torchrl_rollout_has_its_outcomes_under_next(columns):
    envs = pytest.importorskip("torchrl.envs")
    env = envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.StepCounter(20))
    env.set_seed(0)
    pytest.importorskip("torch").manual_seed(0)  # for the random actions
    rollout = env.rollout(300, break_when_any_done=False)
    batch, outcomes = gb.read(rollout.numpy(), columns=columns), rollout["next"].numpy()
    terminated, truncated = outcomes["terminated"][:, 0], outcomes["truncated"][:, 0]
    assert min(terminated.sum(), (truncated & ~terminated).sum()) > 1
    assert np.array_equal(batch.terminals, terminated)
    assert np.array_equal(batch.timeouts, truncated & ~terminated)
    assert np.array_equal(batch.next_observations, outcomes["observation"])
    assert np.array_equal(batch.rewards, outcomes["reward"][:, 0])
    with pytest.raises(gb.StorageError, match=r"rollout\.reshape\(-1\)"):
        gb.read(rollout.reshape(2, -1).numpy())


MIXED = {"obs": np.float32([0, 10, 1, 11, 2, 12]), "action": [0] * 6, "reward": np.arange(6.0)}


@pytest.mark.parametrize(
    "more",
    [
        {"step": [0, 0, 1, 1, 2, 2]},
        {"step": [7, 7, 8, 8, 9, 9]},
        {"step": [0, 1, 2, 3, 4, 5]},
        {"next_obs": MIXED["obs"] + 1},
    ],
)
@pytest.mark.parametrize("ids", [[0, 1] * 3, [5, 2] * 3])
def test_a_vector_environments_log_is_sorted_into_episodes(file, ids, more):
    path = save_keys(file, **MIXED, **more, episode=ids, cost=np.arange(6))
    batch = gb.read(path)
    assert [x.tolist() for x in batch.observations_list] == [[0, 1, 2], [10, 11, 12]]
    assert (batch.total_rewards.tolist(), batch.from_reset.tolist()) == ([6, 9], [True, True])
    assert batch.env_infos["cost"].tolist() == [0, 2, 4, 1, 3, 5]
    assert gb.Dataset(path)[:] == batch


def test_shuffled_rows_are_sorted_by_their_step_numbers():
    steps = DONE | {"episode": [0, 0, 1, 1], "step": [0, 1, 0, 1]}
    for order in ([1, 3, 0, 2], [1, 0, 3, 2]):
        assert gb.read({name: np.asarray(x)[order] for name, x in steps.items()}) == gb.read(steps)


def test_an_id_that_is_used_again_begins_another_episode():
    batch = gb.read(MIXED | {"episode": [0, 0, 1, 1, 0, 0], "step": [0, 1] * 3})
    assert [x.tolist() for x in batch.observations_list] == [[0, 10], [1, 11], [2, 12]]
    batch = gb.read(MIXED | {"episode": [0, 1] * 3, "step": [0, 0, 1, 1, 0, 2]})
    assert [x.tolist() for x in batch.observations_list] == [[0, 1], [10, 11, 12], [2]]
    batch = gb.read(MIXED | {"episode": [0, 0, 1, 1, 0, 0], "done": flags(6, 1, 3, 5)})
    assert (batch.lengths.tolist(), "boundaries" in batch.unknown) == ([2, 2, 2], False)


@pytest.mark.parametrize(
    ("more", "words"),
    [({"episode": [0, 1] * 3}, "comes back"), ({"next_obs": MIXED["obs"] + 1}, "shuffled")],
)
def test_rows_that_cannot_be_put_in_order_have_unknown_boundaries(more, words):
    batch, warned = read_warned(MIXED | more)
    assert words in warned
    with pytest.raises(gb.UnknownError, match="ends='both'"):
        batch.total_rewards  # noqa: B018
    assert gb.read(MIXED | more, ends="both").total_rewards.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_counter_that_never_starts_again_still_shows_missing_rows():
    batch, warned = read_warned(TWO | {"t": [40, 41, 45, 46], "done": flags(4, 3)})
    assert (seen(batch), reported(batch)) == ([[0, 1, 1], [10, 11, 11]], ["CUT", "COMPLETE"])
    assert "rows are missing" in warned
