"""Flat files that leave their boundaries in doubt, and copies of them."""

import itertools

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.testing import assert_batches_equal
from tests.builders import runs
from tests.formats.files import d4rl, d4rl_keys, flags, reported, seen
from tests.marks import slow

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")


MAZE = d4rl_keys([0, 1, 2, 3, 4, 10, 11, 12, 13], None, [2, 3, 4, 7], [4, 8])


@pytest.mark.parametrize("format", ["d4rl", "table"])
def test_steps_that_go_on_from_a_terminal_row_are_only_transitions(file, format):
    path = d4rl(file, range(5), range(1, 6), [2, 3, 4], [4], rewards=[0, 0, 1, 1, 1])
    batch = gb.read(path, format=format)
    assert batch.unknown == {"boundaries"}
    assert batch.to_time_steps().terminals.tolist() == [False, False, True, True, True]
    with pytest.raises(gb.UnknownError, match="ends='timeouts'"):
        batch.total_rewards  # noqa: B018
    whole = gb.read(path, format=format, ends="timeouts")
    assert (whole.total_rewards.tolist(), reported(whole)) == ([3], ["TIMED_OUT"])
    assert gb.read(path, format=format, ends="both").total_rewards.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("keys", "is_doubtful"),
    [
        (d4rl_keys([0, 1, 2, 3], None, [1, 2], [3]), True),
        (d4rl_keys([0, 1, 10, 20], [1, 2, 11, 21], [1, 2], [3]), False),
        (d4rl_keys([0, 1, 2, 3], None, [1, 2], [1, 3]), False),
        (d4rl_keys([0, 1, 2], None, [0, 1, 2]), False),
        (d4rl_keys([0, 1, 2, 3], None, [1, 2], None, episode=[0, 0, 1, 2]), False),
        # A single terminal row: with a break at another end, without, and standing still.
        (d4rl_keys([0, 1, 2, 10], [1, 2, 3, 11], [1], [2]), True),
        (d4rl_keys([0, 1, 2, 3], [1, 2, 3, 4], [1], [2]), False),
        (d4rl_keys([0, 1, 1, 10], [1, 1, 3, 11], [1], [2]), False),
        (d4rl_keys([0, 1, 2, 3], None, [1], None, episode=[0, 0, 0, 1]), True),
        (d4rl_keys([0, 1, 2, 3], None, [1], None, step=[0, 1, 2, 0]), True),
        (d4rl_keys([0, 1, 2, 3], None, [], None, dones=flags(4, 1, 3)), False),
    ],
)
def test_what_contradicts_a_terminal_flag(keys, is_doubtful):
    for format in ("d4rl", "table"):
        batch = gb.read(keys, format=format)
        assert ["boundaries" in run.unknown for run in batch] == [is_doubtful] * len(batch)


def test_integers_may_join_up_by_chance():
    keys = d4rl_keys([0] * 4, None, [1], [2]) | {"observations": [0, 1, 2, 9]}
    assert not gb.read(keys | {"next_observations": [1, 2, 3, 8]}).unknown


@pytest.mark.parametrize("format", ["d4rl", "parquet"])
def test_our_own_step_types_confirm_terminal_rows(tmp_path, format):
    pytest.importorskip("h5py" if format == "d4rl" else "pyarrow")
    batch = runs([[0, 1, 2], [2, 3], [3, 4], [9, 10]], [gb.StepType.TERMINAL] * 4)
    gb.write(batch, tmp_path / "a", format=format)
    assert gb.read(tmp_path / "a") == batch


def test_success_flags_within_numbered_episodes_say_nothing_of_the_endings():
    keys = {"obs": np.arange(6.0), "action": [0] * 6, "reward": [0, 1, 1, 0, 0, 1.0]}
    keys |= {"done": flags(6, 1, 2, 5), "episode": [0, 0, 0, 1, 1, 1]}
    batch = gb.read(keys, ends="timeouts")
    assert (batch.total_rewards.tolist(), reported(batch)) == ([2, 1], ["UNKNOWN"] * 2)


@pytest.mark.parametrize("timeouts", [None, []])
def test_a_file_with_no_flag_at_all_has_no_certain_transition(timeouts):
    keys = d4rl_keys([0, 1, 10, 11], timeouts=timeouts)
    batch = gb.read(keys)
    assert batch.to_time_steps().actions.tolist() == [0, 1, 0, 1]
    for use in (lambda: batch.next_observations, lambda: batch.to_time_steps().next_observations):
        with pytest.raises(gb.UnknownError, match="max_episode_length=N"):
            use()
    split = gb.read(keys, max_episode_length=2)
    assert split.to_time_steps().next_observations.tolist() == [1, 11]
    assert reported(split) == ["TIMED_OUT"] * 2
    assert reported(gb.read(keys, max_episode_length=3)) == ["TIMED_OUT", "CUT"]
    assert reported(gb.read(keys, ends="both")) == ["CUT"]
    assert reported(gb.read(d4rl_keys([0], timeouts=timeouts))) == ["CUT"]


def random_file(rng):
    """Episodes of up to 4 steps, of which some stay at a goal, with some of the usual marks."""
    lengths = rng.choice([1, 2, 3, 4, 4, 4], rng.integers(1, 6))
    episode = np.arange(len(lengths)).repeat(lengths)
    step = np.concatenate([np.arange(n) for n in lengths])
    is_last = step == lengths[episode] - 1
    success = (rng.random(len(step)) < rng.choice([0, 0.5])) | (is_last & (step < 3))
    marks = {
        "next_observations": np.float32(10 * episode + step + 1),
        "timeouts": step == 3,
        "episode": episode,
        "step": step,
    }
    keys = {name: x for name, x in marks.items() if rng.random() < 0.4}
    keys[rng.choice(["terminals", "terminals", "dones"])] = success & (rng.random() < 0.8)
    values = {"observations": np.float32(10 * episode + step), "actions": step}
    return keys | values | {"rewards": rng.random(len(step))}


@pytest.mark.parametrize("seed", [*range(8), *slow(*range(8, 60))])
def test_a_saved_copy_is_settled_as_its_source_is(tmp_path, seed):
    rng = np.random.default_rng(seed)
    while not (batch := gb.read(keys := random_file(rng))).unknown & {"boundaries", "endings"}:
        pass
    with gb.DatasetWriter(tmp_path, batch.env_spec) as writer:
        for run in batch:
            writer.append(run)
            writer.flush()
    is_doubtful = "boundaries" in batch.unknown
    # A copy does not record that its source had no column for time-outs, if nothing was in doubt.
    takes_limit = is_doubtful or bool(keys.keys() & {"timeouts", "dones"})
    choices = {
        "ends": [None, "both", *["terminals", "timeouts"] * is_doubtful],
        "max_episode_length": [None, *[4] * takes_limit],
        "unknown_ending": [None, "timeout", "cut"],
        "missing_final": [None, "drop"],
        "columns": [None, {"rewards": None}],
    }
    every = list(itertools.product(*choices.values()))
    for choice in rng.choice(len(every), 8, replace=False):
        options = dict(zip(choices, every[choice], strict=True))
        source = gb.read(keys, **options)
        for copy in (gb.read(tmp_path, **options), gb.Dataset(tmp_path, **options)[:]):
            assert_batches_equal(copy.evolve(env_infos={}), source.evolve(env_infos={}))


def test_the_limit_counts_from_a_break_in_the_observations():
    observations = [0, 1, 10, 11, 12, 13]
    keys = d4rl_keys(observations, [x + 1 for x in observations], [5], None)
    batch = gb.read(keys, max_episode_length=3)
    assert seen(batch) == [[0, 1, 2], [10, 11, 12, 13], [13, 14]]
    keys["dones"] = keys.pop("terminals")
    assert reported(gb.read(keys, max_episode_length=5)) == ["CUT", "TERMINATED"]


def test_a_copy_of_two_files_keeps_them_apart(tmp_path):
    maze = gb.read(d4rl_keys([0, 1, 2], None, [1, 2]))
    known = gb.read(d4rl_keys([7, 8], None, [1]))
    gb.save(gb.TrajectoryBatch.concatenate(maze, known, maze, maze), tmp_path)
    batch = gb.read(tmp_path, ends="timeouts")
    assert batch.lengths.tolist() == [3, 2, 3, 3]
    assert reported(batch) == ["CUT", "TERMINATED", "CUT", "CUT"]


@pytest.mark.parametrize(
    ("edit", "ends"),
    [
        (lambda batch: batch[[0, 2, 3, 4]], "timeouts"),
        (lambda batch: gb.crop(batch, starts=[0, 0, 0, 1, 0])[[0, 1, 2, 4, 3]], "terminals"),
        (
            lambda _: gb.read(d4rl_keys(range(7), None, [4, 5], [1]), missing_final="drop"),
            "terminals",
        ),
        (
            lambda _: gb.crop(gb.read(d4rl_keys(range(6), None, [0, 1], [5])), starts=[0, 0, 1]),
            "timeouts",
        ),
        (lambda _: gb.read(d4rl_keys(range(4), None, [3], [1])), "terminals"),
    ],
)
def test_a_copy_never_joins_runs_across_rows_that_it_lacks(tmp_path, edit, ends):
    gb.save(edit(gb.read(MAZE)), tmp_path)
    with pytest.raises(gb.StorageError, match="Open the original file"):
        gb.read(tmp_path, ends=ends)


def test_a_piece_that_has_lost_what_came_before_it_does_not_begin_at_a_reset(tmp_path):
    gb.save(gb.read(MAZE)[1:], tmp_path / "later")
    batch = gb.read(tmp_path / "later", ends="timeouts")
    assert seen(batch) == [[3, 4, 4], [10, 11, 12, 13, 13]]
    assert batch.from_reset.tolist() == [False, True]
    gb.save(gb.crop(gb.read(MAZE), stops=[2, 1, 1, 3, 1]), tmp_path / "cropped")
    batch = gb.read(tmp_path / "cropped", ends="timeouts")
    assert seen(batch) == [[0, 1, 2], [3, 4, 4], [10, 11, 12, 13, 13]]
    assert batch.from_reset.tolist() == [True, False, True]


def test_a_cropped_copy_of_an_unflagged_file_cannot_be_counted_through(tmp_path):
    batch = gb.read(d4rl_keys([0, 1, 10, 11, 20]))
    gb.save(gb.crop(batch, starts=1), tmp_path / "a")
    with pytest.raises(gb.StorageError, match="lacks its first rows"):
        gb.read(tmp_path / "a", max_episode_length=2)
    gb.save(gb.crop(batch, stops=4), tmp_path / "b")
    settled = gb.read(tmp_path / "b", max_episode_length=2)
    assert settled.to_time_steps().next_observations.tolist() == [1, 11]


@pytest.mark.parametrize("options", [{"ends": "timeouts"}, {"max_episode_length": 2}])
def test_no_runs_need_no_settling(tmp_path, options):
    gb.save(gb.read(MAZE)[:0], tmp_path)
    for source in (tmp_path, d4rl_keys([])):
        batch = gb.read(source, missing_final="drop", unknown_ending="cut", **options)
        assert (len(batch), batch.unknown) == (0, frozenset())
