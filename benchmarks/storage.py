"""The stored format against Minari's default HDF5 storage, on 1,000 episodes of 1,000 steps.

- save: `gb.save`, which sums and syncs every file, against `create_dataset_from_buffers` from
  ready-made buffers, which does neither. Both write to a new folder in the temporary directory.
- load: `gb.load`, with every checksum and every value checked, against reading all the episodes of
  `minari.load_dataset`. Both read from the page cache.
- open: `gb.Dataset` against `gb.load`.
- sample: 256 transitions, or 256 windows of 16 steps, from a `Dataset` in the page cache against
  the same sampler on the batch in memory. The data is in 1 shard, and then in 1,000.
- checked: the same transitions from a `Dataset` that has checked its blocks, against one whose
  checks are taken out. It is a view of half of 400 shards, so that some files are never checked.
- many shards: 256 transitions from 3,000,000 steps in 10,000 shards, against the same in 400.
  Writing them takes most of this module's time. `python -m benchmarks.storage 2000` has fewer.
- verify: `Dataset.verify` on 400 shards against 40, where a text info has another width in each.
  Linear cost gives a ratio of 10.
- wide text: the writer's peak memory for 25 MB of episodes and then one info of 2,000 characters,
  against its `shard_bytes`.
"""

import itertools
import os
import sys
import tempfile
import timeit
import warnings
from pathlib import Path
from unittest import mock

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

import garage_batches as gb
from benchmarks.harness import Row, episode_arguments, peak_bytes, race, report
from garage_batches.core.nest import leaves
from garage_batches.store.parts import Part


def minari_buffers(batch):
    return [
        EpisodeBuffer(
            observations=np.concatenate([episode.observations, episode.last_observations]),
            actions=episode.actions,
            rewards=episode.rewards,
            terminations=episode.terminals,
            truncations=episode.timeouts,
            infos={},
        )
        for episode in batch
    ]


def against_minari(batch, folder):
    buffers, spec = minari_buffers(batch), batch.env_spec
    ours, theirs = itertools.count(), itertools.count()

    def minari_save():
        with warnings.catch_warnings(action="ignore"):  # about metadata that is left out
            minari.create_dataset_from_buffers(
                f"bench-v{next(theirs)}",
                buffers,
                observation_space=spec.observation_space,
                action_space=spec.action_space,
            )

    def save():
        gb.save(batch, folder / str(next(ours)))

    def load():
        return gb.load(folder / "0")

    def minari_load():
        return list(minari.load_dataset("bench-v0").iterate_episodes())

    yield race("save 1M steps", save, "Minari", minari_save, 0.1, rounds=4)
    yield race("load 1M steps, all checked", load, "Minari", minari_load, 0.1, rounds=4)
    yield race("open a Dataset of 1M steps", lambda: gb.Dataset(folder / "0"), "load", load, 0.05)


def against_memory(batch, folder):
    samplers = {
        "transitions": lambda source: gb.TransitionSampler(source, seed=0),
        "windows of 16": lambda source: gb.WindowSampler(source, 16, seed=0),
    }
    for shards, shard_bytes in {"1 shard": 1 << 27, "1,000 shards": 1}.items():
        with gb.DatasetWriter(folder / shards, batch.env_spec, shard_bytes=shard_bytes) as writer:
            writer.append(batch)
        with gb.Dataset(folder / shards) as dataset:
            assert dataset[:] == batch  # which also touches every page
            first, in_memory = (samplers["transitions"](x) for x in (dataset, batch))
            times = [
                timeit.timeit(lambda x=x: x.sample(256), number=100) for x in (first, in_memory)
            ]
            work = f"the first 100 draws from a Dataset of {shards}, which check its blocks"
            yield Row(work, times[0], "in memory", times[1], None)
            draw_from(dataset)
            for name, make in samplers.items():
                stored, in_memory = make(dataset), make(batch)
                yield race(
                    f"sample 256 {name} from a Dataset of {shards}",
                    lambda sampler=stored: sampler.sample(256),
                    "in memory",
                    lambda sampler=in_memory: sampler.sample(256),
                    2,
                )


def in_shards(batch, folder, shards):
    """A `Dataset` of equal shards. Syncing so many files would take minutes."""
    options = {"shard_bytes": Part.of(batch[: len(batch) // shards]).size}
    with mock.patch("os.fsync"), gb.DatasetWriter(folder, batch.env_spec, **options) as writer:
        writer.append(batch)
    dataset = gb.Dataset(folder)
    assert repr(dataset).endswith(f"shards={shards})")
    return dataset


def draw_from(dataset):
    sampler = gb.TransitionSampler(dataset, seed=0)
    for _ in range(300):  # as in the first seconds of training, which touch every file
        sampler.sample(4096)
    return lambda: sampler.sample(256)


def by_shards(folder, shards):
    batch = gb.EpisodeBatch(**episode_arguments([300] * shards))
    few, many = (in_shards(batch, folder / f"{n} shards", n) for n in (400, shards))
    halves = [gb.Dataset(few.path).select(slice(shards // 2)) for _ in range(2)]
    checked, unchecked = map(draw_from, halves)
    for _, column in leaves({**halves[1]._table.steps, **halves[1]._table.runs}):
        if column is not None:
            column._access._all_whole = True
    yield race("sample 256 transitions, every row checked", checked, "unchecked", unchecked, 1.1)
    work = f"sample 256 transitions from {shards:,} shards"
    yield race(work, draw_from(many), "400 shards", draw_from(few), 3)


def with_text(batch, width):
    return batch.evolve(env_infos={"note": np.full(batch.num_steps, "x" * width)})


def verify_by_size(folder):
    episode = gb.EpisodeBatch(**episode_arguments([5]))

    def stored(shards):
        with gb.DatasetWriter(folder / f"widths {shards}", episode.env_spec, shard_bytes=1) as out:
            for width in range(1, shards + 1):
                out.append(with_text(episode, width))
        return lambda: gb.Dataset(folder / f"widths {shards}").verify()

    work = "verify 400 shards whose text widths differ"
    yield race(work, stored(400), "40 shards", stored(40), 13, rounds=3)


def wide_text_memory(folder):
    episode, shard_bytes = gb.EpisodeBatch(**episode_arguments([1000])), 1 << 25

    def write():
        options = {"fill_missing": True, "shard_bytes": shard_bytes}
        with gb.DatasetWriter(folder / "wide", episode.env_spec, **options) as writer:
            for _ in range(250):
                writer.append(episode[[0]])
            writer.append(with_text(episode, 2000))

    work = "writer's memory with one wide text info"
    yield Row(work, peak_bytes(write), "shard_bytes", shard_bytes, 2, "B")


def run(shards=10_000):
    batch = gb.EpisodeBatch(**episode_arguments())
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder):
            yield from against_minari(batch, Path(folder))
        yield from against_memory(batch, Path(folder))
        yield from by_shards(Path(folder), shards)
        yield from verify_by_size(Path(folder))
        yield from wide_text_memory(Path(folder))


if __name__ == "__main__":
    report(run(*map(int, sys.argv[1:])))
