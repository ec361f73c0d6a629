"""What a newcomer tries on a stored folder."""

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import MID, SCALAR_SPEC, TERMINAL, runs, two_episodes


def test_total_rewards_across_shards(tmp_path):
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC) as writer:
        assert gb.Dataset(tmp_path).total_rewards.tolist() == []
        writer.append(two_episodes())
        writer.flush()
        writer.append(runs([[0, 1, 2], [0, 1]], [TERMINAL, MID], np.uint8([200, 100, 7])))
    with gb.Dataset(tmp_path) as dataset:
        assert dataset.total_rewards.tolist() == [4, 3, 300, 7]
        assert dataset[dataset.total_rewards > 100].rewards.tolist() == [200, 100]


def test_another_librarys_file_points_to_read(tmp_path):
    np.savez(tmp_path / "expert.npz", rewards=[1])
    for path in (tmp_path / "expert.npz", tmp_path):
        with pytest.raises(gb.StorageError, match=r"read\(\) and Dataset take other"):
            gb.load(path)


def test_a_function_that_needs_a_batch_says_how_to_get_one(tmp_path):
    gb.save(two_episodes(), tmp_path)
    with gb.Dataset(tmp_path) as dataset:
        with pytest.raises(TypeError, match=r"dataset\[:\]"):
            gb.minibatches(dataset, 7)
        assert [len(x) for x in gb.minibatches(dataset[:], 7)] == [7]
