import itertools
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches.store.codecs import ZSTD
from tests.builders import MID, TERMINAL, TIMEOUT, runs, two_episodes
from tests.sampling.plain import numbered, segment


@pytest.mark.parametrize(
    ("fraction", "held_out"), [(0, 0), (0.01, 1), (0.3, 3), (0.38, 4), (0.99, 9), (1, 10)]
)
def test_each_run_goes_whole_to_one_side(fraction, held_out):
    batch = numbered(range(1, 11))
    train, val = gb.train_val_split(batch, fraction, seed=0)
    chosen = np.isin(batch.lengths, val.lengths)
    assert len(val) == held_out
    assert (train, val) == (batch[~chosen], batch[chosen])


def test_the_seed_decides():
    first, same, other = (gb.train_val_split(numbered([1] * 20), 0.5, seed=s) for s in (0, 0, 1))
    assert first == same != other


def test_the_type_is_kept_and_a_segment_gives_trajectories():
    assert type(gb.train_val_split(two_episodes(), 0.5, seed=0)[1]) is gb.EpisodeBatch
    assert [len(side) for side in gb.train_val_split(segment(), 0.3, seed=0)] == [2, 1]


def test_bad_requests():
    with pytest.raises(ValueError, match="at least 2 runs"):
        gb.train_val_split(numbered([5]), 0.2, seed=0)
    with pytest.raises(ValueError, match="val_fraction must be"):
        gb.train_val_split(two_episodes(), 20, seed=0)
    with pytest.raises(TypeError, match="no order"):
        gb.train_val_split(two_episodes().to_time_steps(), 0.5, seed=0)


def test_a_lazy_split_of_a_dataset_has_the_same_runs(tmp_path):
    batch = numbered(range(1, 11))
    gb.save(batch, tmp_path)
    sides = gb.train_val_split(gb.Dataset(tmp_path), 0.3, seed=0, lazy=True)
    assert [type(side) for side in sides] == [gb.Dataset] * 2
    assert tuple(side[:] for side in sides) == gb.train_val_split(batch, 0.3, seed=0)
    with pytest.raises(TypeError, match="lazy=True is for a Dataset"):
        gb.train_val_split(batch, 0.3, seed=0, lazy=True)


def episodes_in(side):
    """Of runs from `numbered`."""
    return {int(x) // 1000 for x in side[:].observations.tolist()}


def assert_apart(batch, fraction=0.5, **options):
    """No episode is on both sides. Gives the numbers of validation runs."""
    counts = set()
    for seed in range(8):
        train, val = gb.train_val_split(batch, fraction, seed=seed, **options)
        assert episodes_in(train).isdisjoint(episodes_in(val))
        assert len(train) + len(val) == len(batch) and len(train) and len(val)
        counts.add(len(val))
    return counts


def test_copies_stay_on_one_side_whatever_their_rewards_and_infos(device):
    once = numbered([3] * 10).with_episode_infos(copy=np.zeros(10))
    again = once.evolve(rewards=-once.rewards).with_episode_infos(copy=np.ones(10))
    twice = gb.TrajectoryBatch.concatenate(once, again)
    assert assert_apart(twice, 0.2) == assert_apart(twice.to(device), 0.2) == {4}


def test_copies_in_a_dataset_stay_on_one_side(tmp_path):
    gb.save(numbered([3] * 10), tmp_path)
    dataset = gb.Dataset(tmp_path)
    for twice in (gb.Dataset.concatenate(dataset, dataset), dataset.select([*range(10)] * 2)):
        assert assert_apart(twice, 0.2, lazy=True) == assert_apart(twice, 0.2) == {4}


@given(st.data())
def test_pieces_that_touch_or_overlap_stay_on_one_side_in_any_order(data):
    whole, pieces = numbered([6] * 4), []
    for episode in whole:
        cuts = sorted({0, 6, *data.draw(st.sets(st.integers(1, 5)))})
        spans = list(itertools.pairwise(cuts))
        extra = st.sets(st.integers(0, 6), min_size=2, max_size=2).map(sorted)
        for start, stop in spans + data.draw(st.lists(extra, max_size=2)):
            start = data.draw(st.integers(0, start))
            pieces.append(gb.crop(episode, starts=start, stops=stop))
    assert_apart(gb.TrajectoryBatch.concatenate(*data.draw(st.permutations(pieces))))


def test_pieces_with_a_gap_between_them_stay_on_one_side():
    spans = (0, 2), (3, 5), (6, 8)
    pieces = [gb.crop(x, starts=a, stops=b) for x in numbered([8] * 4) for a, b in spans]
    assert assert_apart(gb.TrajectoryBatch.concatenate(*pieces)) == {6}


def test_pieces_of_different_episodes_are_not_tied_together():
    assert assert_apart(gb.crop(numbered([5] * 10), starts=1, stops=4), 0.3) == {3}


def test_successive_segments_are_split_by_episode():
    collector = gb.Collector(gym.make_vec("CartPole-v1", 4), lambda _: [0, 1, 0, 1], seed=0)
    parts = [collector.segment(4).to_trajectories() for _ in range(12)]
    batch = gb.TrajectoryBatch.concatenate(*parts)
    train, val = gb.train_val_split(batch, 0.3, seed=0)
    a, b = ({*map(bytes, np.r_[x.observations, x.last_observations])} for x in (train, val))
    assert a.isdisjoint(b)
    assert abs(len(val) - 0.3 * len(batch)) <= 2


def test_episodes_of_few_states_share_steps_and_are_still_split():
    envs, rng = gym.make_vec("FrozenLake-v1", 8), np.random.default_rng(0)
    collector = gb.Collector(envs, lambda _: rng.integers(4, size=8), seed=0)
    parts = [collector.segment(8).to_trajectories() for _ in range(30)]
    batch = gb.TrajectoryBatch.concatenate(*parts)
    for seed in range(3):
        assert 0.18 < len(gb.train_val_split(batch, 0.2, seed=seed)[1]) / len(batch) < 0.22


def test_an_episode_that_ended_is_no_piece_of_a_longer_one():
    batch = runs([range(3), range(5)], [TERMINAL, TIMEOUT])
    assert [len(side) for side in gb.train_val_split(batch, 0.5, seed=0)] == [1, 1]
    with pytest.raises(ValueError, match="all 2 runs are copies or pieces of one"):
        gb.train_val_split(runs([range(3), range(5)], [MID, TIMEOUT]), 0.5, seed=0)


def test_episodes_that_differ_only_in_rewards_are_split():
    batch = runs([[0, 0, 0]] * 4, [TERMINAL] * 4, [0.0, 1, 0, 2, 0, 1, 0, 2])
    sides = gb.train_val_split(batch, 0.5, seed=0)
    assert sorted(side.total_rewards.tolist() for side in sides) == [[1, 1], [2, 2]]


def test_rewards_and_endings_may_be_unknown():
    seen = np.float32([0, 1, 2, 1000, 1001, 1002, 2000, 2001, 2002] * 2)
    ends = {"indices": np.arange(2, 12, 2), "terminal": np.ones(6, bool)}
    dataset = gb.Dataset({"obs": seen, "acts": np.arange(12) % 2} | ends, format="imitation")
    assert {"rewards", "endings"} <= dataset.unknown
    assert assert_apart(dataset, 0.3, lazy=True) == assert_apart(dataset[:], 0.3) == {2}


@pytest.mark.parametrize("has_state", [False, True])
def test_frames_are_decoded_only_where_nothing_else_tells_runs_apart(tmp_path, has_state):
    pytest.importorskip("zstandard")
    numbers = np.repeat([0, 1, 2, 3, 0, 1, 2, 3], 10) * 11 + np.tile(np.arange(10), 8)

    def seen(x):
        image = np.zeros((len(x), 8, 8), np.uint8) + x[:, None, None].astype(np.uint8)
        return {"image": image, "state": np.float32(x * has_state)}

    space = spaces.Dict(image=spaces.Box(0, 255, (8, 8), np.uint8), state=spaces.Box(0, 99, ()))
    batch = numbered([10] * 8).evolve(
        env_spec=gb.EnvSpec(space, spaces.Discrete(2)),
        observations=seen(numbers),
        last_observations=seen(numbers[9::10] + 1),
    )
    gb.save(batch, tmp_path, compression="zstd")
    with mock.patch.object(ZSTD, "decode_into", wraps=ZSTD.decode_into) as decode:
        sides = gb.train_val_split(gb.Dataset(tmp_path), 0.25, seed=0, lazy=True)
    assert decode.call_count == (0 if has_state else 16)  # each run's first and last
    train, val = ({*x[:].observations["image"][:, 0, 0]} for x in sides)
    assert (len(train), len(val)) == (30, 10)
