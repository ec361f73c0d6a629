"""Layouts that no library defines: episodes one by one, row numbers, and dm_env's time steps."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import garage_batches as gb
from tests.formats.files import flags, read_warned, reported, save_keys, seen

STATES = [np.float32([0, 1, 2, 3]), np.float32([10, 11, 12])]
SEEN = [[0, 1, 2, 3], [10, 11, 12]]
ACTIONS, REWARDS = [0.5, 1.5, 2.5, 10.5, 11.5], [1, 2, 3, 11, 12]


def episodes(**changes):
    """The first times out, and the second terminates. A change is a function of the states."""
    usual = {
        "obs": lambda s: s,
        "actions": lambda s: s[:-1] + 0.5,
        "rewards": lambda s: s[:-1] + 1,
        "terminated": lambda s: s[1:] == 12,
        "truncated": lambda s: s[1:] == 3,
    }
    return [{key: make(s) for key, make in (usual | changes).items() if make} for s in STATES]


def flat(**more):
    usual = {"obs": np.float32([0, 1, 2, 10, 11]), "actions": ACTIONS, "rewards": REWARDS}
    return {key: x for key, x in (usual | more).items() if x is not None}


def assert_whole(batch, endings=("TIMED_OUT", "TERMINATED")):
    assert (seen(batch), reported(batch)) == (SEEN, list(endings))
    assert (batch.actions.tolist(), batch.rewards.tolist()) == (ACTIONS, REWARDS)


def assert_without_finals(batch):
    assert [x.tolist() for x in batch.observations_list] == [[0, 1, 2], [10, 11]]
    assert (batch.actions.tolist(), batch.rewards.tolist()) == (ACTIONS, REWARDS)
    assert "final_observations" in batch.unknown


# Episodes in memory


@pytest.mark.parametrize(
    "container", [list, tuple, iter, np.array, lambda x: dict(enumerate(x)).values()]
)
def test_episodes_with_one_more_observation_end_in_the_final_one(container):
    assert_whole(gb.read(container(episodes())))
    assert_whole(gb.Dataset(container(episodes()))[:])


def test_episodes_with_an_observation_for_each_step_lack_the_final_one():
    assert_without_finals(gb.read(episodes(obs=lambda s: s[:-1])))
    assert_whole(gb.read(episodes(obs=lambda s: s[:-1], next_obs=lambda s: s[1:])))
    batch = gb.read([episodes(obs=lambda s: s[:-1])[0], episodes()[1]])
    assert seen(batch) == [[0, 1, 2, 2], [10, 11, 12]]
    assert batch.episode_infos_by_episode["last_observation_missing"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("changes", "endings"),
    [
        ({}, ["UNKNOWN", "UNKNOWN"]),
        ({"dones": lambda s: s[1:] == 12}, ["CUT", "COMPLETE"]),
        ({"terminals": lambda s: s[1:] == 12}, ["UNKNOWN", "TERMINATED"]),
        (
            {"terminated": lambda s: 12 in s, "truncated": lambda s: 3 in s},
            ["TIMED_OUT", "TERMINATED"],
        ),
        ({"terminal": lambda s: 12 in s}, ["CUT", "COMPLETE"]),
        (
            {
                "dones": lambda s: s[1:] == s[-1],
                "infos": lambda s: [{"TimeLimit.truncated": x == 3} for x in s[1:]],
            },
            ["TIMED_OUT", "TERMINATED"],
        ),
    ],
)
def test_an_ending_is_what_the_flags_say_and_no_more(changes, endings):
    assert_whole(gb.read(episodes(**{"terminated": None, "truncated": None} | changes)), endings)


def test_terminals_that_pile_up_at_one_length_may_be_a_time_limit():
    long, short = episodes(terminated=lambda s: s[1:] == s[-1], truncated=None)
    assert reported(gb.read([long, short])) == ["TERMINATED"] * 2
    assert reported(gb.read([long, long])) == ["COMPLETE"] * 2
    assert_whole(gb.read([long, short], max_episode_length=3))


def test_other_keys_are_infos_of_the_steps_or_of_the_episode():
    changes = {"x": lambda s: -s, "t": lambda s: s[:-1] / 8, "task": lambda s: "a" * len(s)}
    batch = gb.read(episodes(**changes, meta=lambda s: {"seed": len(s)}, nothing=lambda s: None))
    assert batch.env_infos.keys() == {"x", "t"}
    assert batch.env_infos["x"].tolist() == [-1, -2, -3, -11, -12]
    assert batch.episode_infos_by_episode["x"].tolist() == [0, -10]
    assert batch.episode_infos_by_episode["task"].tolist() == ["aaaa", "aaa"]
    assert batch.episode_infos_by_episode["meta"]["seed"].tolist() == [4, 3]


def test_columns_names_an_episodes_keys():
    data = episodes(obs=None, x=lambda s: s, speed=lambda s: [{"v": -x} for x in s])
    batch = gb.read(data, columns={"observations": ["x", "speed/v"]})
    assert batch.last_observations.tolist() == [[3, -3], [12, -12]]


def test_the_callers_arrays_are_neither_kept_nor_frozen():
    def refilled():
        buffer = np.zeros(4, np.float32)
        for episode in episodes():
            buffer[: len(episode["obs"])] = episode["obs"]
            yield episode | {"obs": buffer[: len(episode["obs"])]}

    assert_whole(gb.read(refilled()))
    data = episodes()
    data[0]["obs"] = data[0]["obs"].copy()
    batch, dataset = gb.read(data[:1]), gb.Dataset(data)
    data[0]["obs"][:] = 7
    assert seen(batch) == SEEN[:1]
    assert_whole(pickle.loads(pickle.dumps(dataset))[:])
    assert seen(pickle.loads(pickle.dumps(dataset.select([1])))[:]) == SEEN[1:]


def test_a_generators_own_error_is_left_as_it_is():
    with pytest.raises(ZeroDivisionError):
        gb.read(1 / 0 for _ in range(1))


def test_episodes_may_be_frames_or_tensors(torch):
    assert_whole(gb.read([{k: torch.tensor(x) for k, x in e.items()} for e in episodes()]))
    frames = map(pytest.importorskip("pandas").DataFrame, episodes(obs=lambda s: s[:-1]))
    assert_without_finals(gb.read(frames))


@pytest.mark.parametrize("key", ["obs", "rewards", "terminated"])
def test_an_episode_of_the_wrong_size_is_named_and_can_be_skipped(key):
    data = episodes()
    data[1][key] = np.zeros(5, np.float32)
    with pytest.raises(gb.StorageError, match=r"wrong number of rows.*episode 1"):
        gb.read(data)
    assert seen(read_warned(data, on_invalid="skip")[0]) == SEEN[:1]


def test_no_episodes_and_empty_ones():
    spec = gb.read(episodes()).env_spec
    assert len(gb.read([], env_spec=spec)) == 0
    empty = {key: x[: key == "obs"] for key, x in episodes()[0].items()}
    batch, warned = read_warned([empty, *episodes()])
    assert_whole(batch)
    assert "has no steps" in warned


def test_dreamers_episodes_begin_with_a_reset_row_in_a_list_too():
    def keys(s):
        padded = {"action": np.append(0, s[:-1] + 0.5), "reward": np.append(0, s[:-1] + 1)}
        return {"observation": s, "is_first": s == s[0], "is_terminal": s == 12} | padded

    assert_whole(gb.read(map(keys, STATES)))


def test_what_is_no_dict_is_refused():
    with pytest.raises(
        TypeError, match="Episode 1 must be a dict of arrays, not a SimpleNamespace"
    ):
        gb.read([episodes()[0], SimpleNamespace()])


# Episodes in files


def in_folders(folder, suffix):
    for number, keys in zip((2, 10), episodes(), strict=True):
        (folder / f"episode_{number}").mkdir()
        (folder / f"episode_{number}/meta.json").write_text("{}")
        save_keys(folder / f"episode_{number}/trajectory.{suffix}", **keys)
    return folder


def in_files(folder, suffix):
    for number, keys in zip((2, 10), episodes(), strict=True):
        save_keys(folder / f"run-{number}.{suffix}", **keys)
    return folder


def in_keys(template):
    def build(folder, suffix):
        pairs = zip((2, 10), episodes(), strict=True)
        keys = {template.format(key=key, n=n): x for n, e in pairs for key, x in e.items()}
        return save_keys(folder / f"a.{suffix}", num_episodes=2, **keys)

    return build


@pytest.mark.parametrize("suffix", ["npz", "h5"])
@pytest.mark.parametrize(
    "build", [in_folders, in_files, *map(in_keys, ["{key}_{n}", "episode_{n}/{key}", "{n}/{key}"])]
)
def test_numbered_folders_files_groups_and_keys_are_one_set(tmp_path, build, suffix):
    assert_whole(gb.read(path := build(tmp_path, suffix)))
    with gb.Dataset(path) as dataset:
        assert seen(pickle.loads(pickle.dumps(dataset.select([1])))[:]) == SEEN[1:]


def test_dones_beside_one_more_observation_end_the_episodes_of_a_folder(tmp_path):
    changes = {"terminated": None, "truncated": None, "dones": lambda s: s[1:] == s[-1]}
    for number, keys in enumerate(episodes(**changes)):
        (tmp_path / f"episode_{number:03}").mkdir()
        np.savez(tmp_path / f"episode_{number:03}/trajectory.npz", **keys)
    assert_whole(gb.read(tmp_path, max_episode_length=3))


def test_numbered_states_and_actions_alone_are_episodes(file):
    keys = {f"{k}_{n}": np.full((3, 2), n, float) for k in ("states", "actions") for n in range(11)}
    batch = gb.read(save_keys(file, **keys))
    assert batch.observations[::3, 0].tolist() == list(range(11))
    assert batch.unknown == {"endings", "rewards", "final_observations"}


@pytest.mark.parametrize("width", [(), (2,)])
def test_numbered_entries_of_a_vector_or_numbered_agents_are_not_episodes(width):
    table = {f"{k}_{n}": np.full((5, *width), n, float) for k in ("obs", "act") for n in (0, 1)}
    with pytest.raises(gb.StorageError, match="It lacks observations, actions"):
        gb.read(table | {"done": flags(5, 2, 4)})
    columns = {"observations": ["obs_0", "obs_1"], "actions": "act_0", "episode": None}
    assert gb.read(table, columns=columns).lengths.tolist() == [5]


def test_a_folder_that_lacks_its_file_is_missed(tmp_path):
    (in_folders(tmp_path, "npz") / "episode_3").mkdir()
    with pytest.raises(gb.StorageError, match=r"episode_3 has no \.npz"):
        gb.read(tmp_path)
    assert_whole(read_warned(tmp_path, on_invalid="skip")[0])


def test_files_of_other_names_are_not_joined_unasked(tmp_path):
    for name, keys in zip(("door.h5", "pen.h5"), episodes(), strict=True):
        save_keys(tmp_path / name, **keys)
    with pytest.raises(gb.StorageError, match="pass one of them"):
        gb.read(tmp_path)
    assert_whole(gb.read(tmp_path, format="episodes"))


# Row numbers

MARKS = [
    ("starts", [0, 3]),
    ("starts", [0.0, 3.0, 5.0]),
    ("starts", flags(5, 0, 3)),
    ("lengths", np.uint8([[3], [2]])),
    ("ends", [3, 5]),
    ("ends", [2, 4]),
]


@pytest.mark.parametrize(("kind", "values"), MARKS)
def test_row_numbers_divide_a_flat_file(file, kind, values):
    batch = gb.read(save_keys(file, **flat(marks=values)), columns={kind: "marks"})
    assert_without_finals(batch)
    assert (reported(batch), batch.env_infos) == (["UNKNOWN"] * 2, {})
    assert batch.from_reset.all()


@pytest.mark.parametrize(("kind", "values"), MARKS)
def test_row_numbers_of_a_usual_name_need_no_option(tmp_path, kind, values):
    keys = flat(**{f"episode_{kind}": values})
    assert_without_finals(gb.read(save_keys(tmp_path / "a.npz", **keys)))


@pytest.mark.parametrize("name", ["obs", "observations"])  # the second makes it D4RL's
def test_row_numbers_end_the_episodes_that_no_flag_ends(name):
    keys = flat(episode_starts=[0, 3], episode_lengths=[3, 2], terminals=flags(5, 4))
    batch = gb.read({name: keys.pop("obs")} | keys)
    assert (batch.lengths.tolist(), reported(batch)) == ([3, 2], ["UNKNOWN", "TERMINATED"])


@pytest.mark.parametrize(("kind", "values"), MARKS[1:])
def test_a_flat_file_may_have_one_more_observation_in_each_episode(kind, values):
    keys = flat(obs=np.concatenate(STATES), marks=values)
    assert_whole(gb.read(keys, columns={kind: "marks"}, max_episode_length=3))


def test_rows_before_the_first_start_flag_are_not_from_a_reset():
    assert gb.read(flat(episode_start=flags(5, 3))).from_reset.tolist() == [False, True]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        *(("starts", x) for x in ([1, 4], [0, 3, 3], [0, 6], [0, 2.5], [0, np.nan], [])),
        *(("lengths", x) for x in ([3, 1], [6, -1], [5, 0], [2**63 - 1, 6])),
        *(("ends", x) for x in ([3], [5, 3], [3, 6], [])),
    ],
)
def test_row_numbers_that_do_not_divide_the_rows_are_refused(kind, values):
    with pytest.raises(gb.StorageError, match=f"The {kind} of the episodes must"):
        gb.read(flat(marks=values), columns={kind: "marks"})


def test_row_numbers_that_disagree_are_refused():
    with pytest.raises(
        gb.StorageError, match="The starts and the lengths of the episodes disagree"
    ):
        gb.read(flat(episode_starts=[0, 3], episode_lengths=[2, 3]))


# Time steps


def time_steps(**changes):
    """V-D4RL's layout: each row has the action that led to it."""
    usual = {
        "observation": np.concatenate(STATES),
        "action": [0, 0.5, 1.5, 2.5, 0, 10.5, 11.5],
        "reward": [0, 1, 2, 3, 0, 11, 12],
        "discount": [1.0, 1, 1, 1, 1, 1, 0],
        "step_type": [0, 1, 1, 2, 0, 1, 2],
    }
    return {key: np.array(x) for key, x in (usual | changes).items() if x is not None}


TAKEN_FROM = [0.5, 1.5, 2.5, 0, 10.5, 11.5, 0]
TRAJECTORY = time_steps(
    action=[0.5, 1.5, 2.5, 9, 10.5, 11.5, 9],
    reward=[1, 2, 3, 0, 11, 12, 0],
    discount=[1.0, 1, 1, 1, 1, 0, 1],
    next_step_type=[1, 1, 2, 0, 1, 2, 0],
)


@pytest.mark.parametrize(
    "keys",
    [
        time_steps(),
        time_steps(action=TAKEN_FROM),
        time_steps(action=TAKEN_FROM, reward=[1, 2, 3, 0, 11, 12, 0]),
        TRAJECTORY,
    ],
)
def test_step_types_give_the_episodes_with_each_action_beside_its_observation(file, keys):
    assert_whole(batch := gb.read(save_keys(file, **keys)))
    assert (batch.unknown, batch.from_reset.all()) == (set(), True)


def flagged_steps(**changes):
    keys = time_steps(discount=None, **changes)
    types = keys.pop("step_type")
    return keys | {"is_first": types == 0, "is_last": types == 2, "is_terminal": np.arange(7) == 6}


def test_dreamers_and_rlds_padding_rows_are_no_steps(tmp_path):
    rlds = flagged_steps(action=TAKEN_FROM, reward=[1, 2, 3, 0, 11, 12, 0])
    each = [{key: x[rows] for key, x in rlds.items()} for rows in (slice(4), slice(4, 7))]
    for data in (flagged_steps(), rlds, each, save_keys(tmp_path / "a.npz", **rlds)):
        assert_whole(gb.read(data))
    sparse = flagged_steps(action=TAKEN_FROM, reward=[0, 0, 1, 0, 0, 1, 0])
    assert gb.read(sparse).rewards.tolist() == [0, 0, 1, 0, 1]
    assert gb.read(flagged_steps(action=np.ones(7))).num_steps == 7  # as in Open X


def test_a_real_action_of_zero_is_not_taken_for_padding():
    actions = [0, 1, 2, 0, 0, 3, 0]
    paid_at_once = time_steps(action=actions, reward=[1, 2, 3, 0, 11, 12, 0])
    assert gb.read(paid_at_once).actions.tolist() == [0, 1, 2, 0, 3]
    with pytest.raises(gb.StorageError, match=r"Both the first and the last.*pairing='after'"):
        gb.read(unclear := time_steps(action=actions))
    assert gb.read(unclear, pairing="before").actions.tolist() == [0, 1, 2, 0, 3]
    assert gb.read(unclear, pairing="after").actions.tolist() == [1, 2, 0, 3, 0]


def test_without_discounts_step_types_do_not_say_why_an_episode_ended():
    assert_whole(gb.read(time_steps(discount=None)), ["COMPLETE"] * 2)
    assert_whole(gb.read(time_steps(discount=None), max_episode_length=3))


def test_time_steps_may_begin_and_end_in_mid_episode():
    batch, warned = read_warned({key: x[1:-1] for key, x in time_steps().items()})
    assert (seen(batch), reported(batch)) == ([[1, 2, 3], [10, 11]], ["TIMED_OUT", "CUT"])
    assert (batch.actions.tolist(), batch.from_reset.tolist()) == ([1.5, 2.5, 10.5], [False, True])
    assert "stored in part" in warned


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_a_folder_of_shards_of_time_steps_is_one_set(tmp_path, suffix):
    for name in ("shard_0_reward_9.5", "shard_1_reward_12.25"):
        save_keys(tmp_path / f"{name}.{suffix}", **time_steps())
    assert seen(gb.read(tmp_path)) == SEEN * 2
