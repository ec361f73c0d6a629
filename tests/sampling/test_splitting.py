import numpy as np
import pytest

import garage_batches as gb
from tests.builders import two_episodes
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
