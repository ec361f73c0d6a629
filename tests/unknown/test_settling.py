"""What settles each unknown, and what the list forms take for unknown."""

import json

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT
from tests.unknown.sources import (
    EPISODE,
    LAST,
    LINE,
    NEVER,
    REWARDS,
    SEEN,
    SOURCES,
    SPEC,
    read,
    table,
    truth,
)

ENDINGS = {"terminated": TERMINAL, "timeout": TIMEOUT, "cut": MID}


def discounts(source):
    return gb.TransitionSampler(source, gamma=0.5)[:].discounts.tolist()


@pytest.mark.parametrize(
    ("name", "use", "advice"),
    [
        ("dones", discounts, "unknown_ending=.*max_episode_length=.*with_endings"),
        ("no rewards", lambda x: x.total_rewards, 'with_rewards.*columns={"rewards": None}'),
        ("no finals", lambda x: x.next_observations, "missing_final='drop'"),
        ("ant maze", lambda x: gb.WindowSampler(x, 2), "ends='timeouts'.*ends='both'"),
    ],
)
def test_a_refusal_names_what_settles_it(name, use, advice):
    make, unknown, _ = SOURCES[name]
    with pytest.raises(gb.UnknownError, match=advice) as caught:
        use(make())
    assert isinstance(caught.value, gb.BatchError)
    assert {caught.value.field} == unknown


@pytest.mark.parametrize("name", ENDINGS)
def test_every_way_to_state_an_ending_gives_the_same_runs(name, tmp_path):
    data, expected = table(dones=LAST), truth(ENDINGS[name])
    gb.save(read(data), tmp_path)
    for settled in (
        read(data, unknown_ending=name),
        gb.read(tmp_path, unknown_ending=name),
        gb.Dataset(tmp_path, unknown_ending=name)[:],
        gb.Dataset(tmp_path).with_endings(name)[:],
        gb.Dataset(data, env_spec=SPEC).with_endings([name, name])[:],
        read(data).evolve(step_types=expected.step_types),
    ):
        assert settled == expected


def test_one_name_leaves_known_endings_alone_and_a_list_replaces_them(tmp_path):
    gb.save(gb.TrajectoryBatch.concatenate(truth(TIMEOUT)[0], read(table(dones=LAST))[1]), tmp_path)
    dataset = gb.Dataset(tmp_path)
    assert discounts(dataset.with_endings("terminated")) == [0.5] * 5 + [0]
    assert discounts(dataset.with_endings(["terminated", "cut"])) == [0.5, 0.5, 0] + [0.5] * 3
    with pytest.raises(ValueError, match="1 names, but there are 2 runs"):
        dataset.with_endings(["cut"])
    with pytest.raises(ValueError, match="not 'death'"):
        dataset.with_endings("death")


def test_episodes_that_are_said_to_be_cut_are_no_longer_episodes(tmp_path):
    gb.save(read(table(dones=LAST)).to_episodes(), tmp_path)
    assert type(gb.Dataset(tmp_path).with_endings("timeout")[:]) is gb.EpisodeBatch
    assert gb.Dataset(tmp_path).with_endings("cut")[:] == truth(MID)


def test_runs_that_may_be_cut_cannot_be_sorted_into_episodes():
    with pytest.raises(gb.UnknownError, match="to_episodes"):
        read(table(episode=EPISODE)).to_episodes()


def test_a_time_limit_settles_endings_but_that_of_a_spec_only_what_follows_from_it(tmp_path):
    ids, dones = np.array([0, 0, 0, 0, 1, 1]), np.array([0, 0, 0, 1, 0, 1], bool)
    bare, done = (table(next_observations=None, **x) for x in ({"episode": ids}, {"dones": dones}))
    gb.save(read(bare), tmp_path)
    spec, types = gb.EnvSpec(LINE, LINE, 4), [FIRST, MID, MID, TIMEOUT, FIRST, TERMINAL]
    for source in (bare, done, tmp_path):
        assert gb.read(source, max_episode_length=4).step_types.tolist() == types
    assert gb.read(done, env_spec=spec).step_types.tolist() == types
    unsure = gb.read(bare, env_spec=spec)  # the short one may have been cut
    assert unsure[0].timeouts.tolist() == [0, 0, 0, 1]
    assert "endings" in unsure[1].unknown


def test_terminals_settle_endings_and_an_episode_that_did_not_terminate_timed_out():
    settled = read(table(dones=LAST)).evolve(terminals=np.arange(6) == 2)
    assert settled.step_types.tolist() == [FIRST, MID, TERMINAL, FIRST, MID, TIMEOUT]


def test_every_way_to_give_rewards(tmp_path):
    runs = SOURCES["no rewards"][0]()
    gb.save(runs, tmp_path)
    assert runs.evolve(rewards=REWARDS) == gb.Dataset(tmp_path).with_rewards(REWARDS)[:] == truth()
    assert gb.read(tmp_path, columns={"rewards": None}) == truth(rewards=0 * REWARDS)
    assert runs.to_time_steps().evolve(rewards=REWARDS) == truth().to_time_steps()


def test_dropping_the_last_rows_settles_final_observations_in_a_copy_too(tmp_path):
    data = table(next_observations=None, terminals=NEVER, timeouts=LAST)
    gb.save(read(data), tmp_path)
    assert gb.returns_to_go(read(data), gamma=1).tolist() == [6, 5, 3, 15, 11, 6]
    with pytest.warns(gb.DataWarning, match="reward lost is 9"):
        shorter = [gb.read(x, missing_final="drop") for x in (data, tmp_path)]
    for runs in (*shorter, gb.crop(read(data), stops=-1)):
        errors = gb.td_errors(
            runs, runs.observations, gamma=1, last_values=runs.last_observations
        ).tolist()
        assert errors == [2, 3, 5, 6]  # each reward, and 1 for the step in value


def test_a_dropped_step_cannot_be_said_to_have_terminated_afterwards():
    data = table(next_observations=None, dones=LAST)
    with pytest.warns(gb.DataWarning, match="dropped"):
        dataset = gb.Dataset(data, missing_final="drop")
    assert dataset.unknown == {"endings"}
    assert discounts(dataset.with_endings("timeout")) == [0.5] * 4
    with pytest.raises(gb.BatchError, match="removed its last step"):
        dataset.with_endings("terminated")
    with pytest.raises(gb.BatchError, match="removed its last step"):
        dataset[:].evolve(terminals=np.arange(4) % 2 == 1)
    both = gb.read(data, missing_final="drop", unknown_ending="terminated")
    assert discounts(both) == [0.5, 0.5, 0] * 2


def test_new_episode_infos_keep_the_mark_and_real_final_observations_clear_it():
    runs, real = SOURCES["no finals"][0](), truth().last_observations
    assert runs.evolve(episode_infos={}).unknown == {"final_observations"}
    doubled = runs.evolve(observations=SEEN * 2, last_observations=runs.last_observations * 2)
    assert doubled.unknown == {"final_observations"}
    first = runs.evolve(last_observations=np.float32([[3], [12]]))
    assert [run.unknown for run in first] == [set(), {"final_observations"}]
    paths = [{**path, "next_observations": path["observations"] + 1} for path in runs.to_list()]
    for settled in (runs.evolve(last_observations=real), type(runs).from_list(SPEC, paths)):
        assert settled.evolve(rewards=-REWARDS).next_observations.tolist() == (SEEN + 1).tolist()


def test_a_transition_that_no_longer_terminates_needs_its_missing_final_observation():
    steps = read(table(next_observations=None, terminals=LAST, timeouts=NEVER)).to_time_steps()
    assert not steps.unknown
    assert steps.evolve(episode_infos={}).evolve(terminals=NEVER).unknown == {"final_observations"}


def segment_without_finals(terminated):
    builder = gb.SegmentBuilder(SPEC, 1, 2, autoreset_mode="SameStep")
    builder.start([[0]])
    builder.add([[0]], [[1]], [0], [False], [False], {})
    builder.add([[0]], [[10]], [1], [terminated], [not terminated], {})
    return builder.build()


def test_a_segment_that_lacks_a_final_observation_gives_the_transitions_of_its_runs():
    marks = segment_without_finals(True).to_time_steps().episode_infos["last_observation_missing"]
    assert marks.all()
    segment, buffer = segment_without_finals(False), gb.ReplayBuffer(SPEC, 10)
    buffer.add(segment)
    assert buffer.sample_timesteps(9).next_observations.ravel().tolist() == [1] * 9
    with pytest.raises(gb.UnknownError):
        _ = segment.final_observations
    settled = segment.evolve(final_observations=np.float32([[2]]))
    assert settled.to_time_steps().next_observations.ravel().tolist() == [1, 2]


def test_episodes_of_one_step_that_join_up_by_chance_leave_no_doubt():
    seen = np.arange(40)[:, None] * 2
    following, terminals = seen + 1, np.arange(40) > 0
    following[[0, 7]] += 1
    flags = {"terminals": terminals, "timeouts": np.zeros(40, bool), "rewards": np.ones(40)}
    runs = gb.read({"observations": seen, "actions": seen, "next_observations": following} | flags)
    assert runs.total_rewards.tolist() == [2] + [1] * 38


def test_placeholders_follow_new_observations():
    scaled = SOURCES["robot"][0]().evolve(observations=SEEN * 2)
    assert scaled.last_observations.ravel().tolist() == [4, 24]
    assert scaled.unknown == {"endings", "final_observations"}


def test_runs_that_are_divided_anew_keep_what_is_unknown():
    runs = SOURCES["no rewards"][0]()
    types, finals = np.int8([FIRST, MID, MID, MID, MID, TIMEOUT]), np.float32([[13]])
    changes = {"step_types": types, "last_observations": finals, "from_reset": np.ones(1, bool)}
    assert runs.evolve(lengths=np.array([6]), **changes).unknown == {"rewards"}


PATH = {"observations": SEEN[:3], "actions": SEEN[:2], "rewards": [1, 2], "dones": [False, True]}


@pytest.mark.parametrize(
    "stated",
    [
        {"timeouts": [False, True]},
        {"truncated": [False, True]},
        {"env_infos": {"TimeLimit.truncated": [False, True]}},
    ],
)
def test_a_path_may_say_that_its_done_was_a_time_out(stated):
    assert gb.EpisodeBatch.from_list(SPEC, [PATH | stated]).step_types.tolist() == [FIRST, TIMEOUT]
    step = PATH | stated | {"observations": SEEN[:2], "next_observations": SEEN[1:3]}
    assert gb.TimeStepBatch.from_time_step_list(SPEC, [step]).timeouts.tolist() == [False, True]


def test_a_done_at_the_time_limit_is_unknown_in_a_path_and_stays_so_when_saved(tmp_path):
    def from_list(limit, **more):
        return gb.EpisodeBatch.from_list(gb.EnvSpec(LINE, LINE, limit), [PATH | more])

    assert from_list(3).terminals.tolist() == [False, True]
    assert from_list(2, timeouts=[False, False]).terminals.tolist() == [False, True]
    gb.save(from_list(2), tmp_path)
    assert from_list(2).unknown == gb.read(tmp_path).unknown == {"endings"}


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        ("dones", {"step_types", "dones"}),
        ("no rewards", {"rewards"}),
        ("robot", {"step_types", "dones", "next_observations"}),
    ],
)
def test_list_forms_leave_unknown_keys_out(name, absent):
    runs, known = SOURCES[name][0](), truth()
    assert known.to_trajectory_list()[0].keys() - runs.to_trajectory_list()[0].keys() == absent
    keys = [x.to_time_steps().to_time_step_list()[0].keys() for x in (known, runs)]
    assert keys[0] - keys[1] == absent - {"dones"}


@pytest.mark.parametrize(
    ("name", "kind", "option"),
    [
        ("dones", "unknown-ending", "--unknown-ending terminated"),
        ("no rewards", "no-rewards", """--columns '{"rewards": null}'"""),
        ("no finals", "missing-final-observation", "--missing-final drop"),
        ("ant maze", "unknown-boundaries", "--ends timeouts"),
    ],
)
def test_the_command_says_what_is_unknown_and_how_to_settle_it(
    name, kind, option, tmp_path, capsys
):
    make, (unknown,), _ = SOURCES[name]
    gb.save(make(), path := str(tmp_path / "runs"))
    for command, word in (("info", f" {unknown}: "), ("check", f"[{kind}]")):
        assert main([command, path]) == 0
        out = capsys.readouterr().out
        assert word in out
        assert option in out
    assert main(["info", path, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["unknown"] == [unknown]
    assert (facts["return"] is None) == (unknown in ("rewards", "boundaries"))
    assert facts["endings"].get("unknown") == (2 if unknown == "endings" else None)


@pytest.mark.parametrize("name", SOURCES)
def test_pictures_are_drawn_whatever_is_unknown(name, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    gb.save(SOURCES[name][0](), path := str(tmp_path / "runs"))
    assert main(["show", path, "--out", str(tmp_path / "episode.png")]) == 0
    said = capsys.readouterr().out
    assert ("ending unknown" in said) == ("endings" in SOURCES[name][1])
    assert ("unknown rewards" in said) == (name == "no rewards")
    assert main(["info", path, "--plot", str(tmp_path / "plot.png")]) == 0
