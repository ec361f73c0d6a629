"""Readers in threads, beside a writer."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC, TERMINAL, runs
from tests.store.samples import write_shards

# Run i sees 10 i and 10 i + 1, and then 10 i + 2. Each step's reward is what it saw.
SEEN = np.arange(0, 400, 10)[:, None] + np.arange(3)
NUMBERED = runs(SEEN, [TERMINAL] * len(SEEN), SEEN[:, :2].ravel())


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def read(dataset, seed):
    steps = gb.TransitionSampler(dataset, seed=seed).sample(16)
    assert np.array_equal(steps.rewards, steps.observations)
    assert np.array_equal(steps.next_observations, steps.observations + 1)
    chosen = np.random.default_rng(seed).integers(len(dataset), size=4)
    assert dataset[chosen] == NUMBERED[chosen]


@pytest.mark.parametrize("shared", [True, False])
def test_threads_read_the_right_rows_while_a_writer_appends(tmp_path, shared):
    write_shards(tmp_path, [NUMBERED[:20]], shard_bytes=1)
    datasets, together = [gb.Dataset(tmp_path) for _ in range(10)], threading.Barrier(4)

    def reader(seed):
        for dataset in datasets:  # each is new, so the threads race to map its files
            together.wait(30)
            read(dataset if shared else gb.Dataset(tmp_path), seed)

    with ThreadPoolExecutor(4) as pool, gb.DatasetWriter(tmp_path, SCALAR_SPEC) as writer:
        readers = pool.map(reader, range(4))
        for run in NUMBERED[20:]:
            writer.append(run)
            writer.flush()
        list(readers)
    assert gb.load(tmp_path) == NUMBERED
