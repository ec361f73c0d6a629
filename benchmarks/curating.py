"""Dropping episodes, relabelling and merging LeRobot sets, against lerobot 0.6.1's own tools.

The set repeats two episodes of a real arm, 412 frames of 640 x 480 in AV1, and lerobot's merge
joins them in one video. Each time includes opening the source, and each edit makes a new folder.

- Dropping removes every fourth episode. lerobot encodes the rest of their video again, with loss.
- Relabelling gives one episode another task. lerobot only does that in place, so its folder is
  copied first.
- Merging joins two such sets.

The peer is half of lerobot's time or three times a plain copy of the source's files, whichever is
more. Both leave their files in the page cache, while ours are flushed to the disk. So the plain
copy is flushed too, and the last row shows it unflushed.

It needs `make bench-lerobot` and GARAGE_BATCHES_REAL_DATA. EPISODES sets the size.
"""

import importlib.util
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import garage_batches as gb
from benchmarks.harness import Row, peak_bytes, report
from garage_batches.files.writing import sync
from tests.lerobot import reference

EPISODES = int(os.environ.get("EPISODES", 24))


def least_time(function, out, rounds=5):
    """Of writing a folder, whose removal is not counted."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
        shutil.rmtree(out)
    return min(times)


def plain_copy(sources, out):
    for number, source in enumerate(sources):
        shutil.copytree(source, out / str(number))
    for path in out.rglob("*"):
        sync(path)


def edits(real, scratch):
    from lerobot.datasets import dataset_tools as tools

    pair, a, b, out = (scratch / name for name in ("pair", "a", "b", "out"))
    gb.write(gb.Dataset(real / "lerobot/v21-cr5-part", on_invalid="skip"), pair, format="lerobot")
    tools.merge_datasets([reference.load(pair)] * (EPISODES // 2), "local/a", a)
    shutil.copytree(a, b)
    dropped = list(range(1, EPISODES, 4))

    def write(dataset):
        gb.write(dataset, out, format="lerobot")

    def drop():
        write(gb.Dataset(a).select([i for i in range(EPISODES) if i not in dropped]))

    def relabel():
        dataset = gb.Dataset(a)
        tasks = ["Stack the cubes.", *dataset.episode_infos_by_episode["task"][1:]]
        write(dataset.with_episode_infos(task=tasks))

    def merge():
        write(gb.Dataset.concatenate(gb.Dataset(a), gb.Dataset(b)))

    def their_drop():
        tools.delete_episodes(reference.load(a), dropped, out)

    def their_relabel():
        copy = reference.load(shutil.copytree(a, out))
        tools.modify_tasks(copy, episode_tasks={0: "Stack the cubes."})

    def their_merge():
        tools.merge_datasets([reference.load(a), reference.load(b)], "local/both", out)

    for work, ours, theirs, sources in (
        (f"Drop {len(dropped)} of {EPISODES} episodes", drop, their_drop, [a]),
        (f"Relabel one of {EPISODES} episodes", relabel, their_relabel, [a]),
        (f"Merge two sets of {EPISODES} episodes", merge, their_merge, [a, b]),
    ):
        mine, copy = least_time(ours, out), least_time(lambda x=sources: plain_copy(x, out), out)
        peer = least_time(theirs, out, 1 if theirs is their_drop else 5)
        by_copy = 3 * copy > peer / 2
        yield Row(work, mine, "lerobot", peer, None if by_copy else 0.5)
        yield Row(work, mine, "a plain copy", copy, 3 if by_copy else None)
    unflushed = least_time(lambda: [shutil.copytree(x, out / x.name) for x in (a, b)], out)
    yield Row(work, mine, "a plain copy, unflushed", unflushed, None)

    def peak(times):
        with gb.Dataset(a) as dataset:
            view = dataset.select([i for i in range(EPISODES) if i not in dropped] * times)
            size = peak_bytes(lambda: write(view))
        shutil.rmtree(out)
        return size

    yield Row("Memory to write ten times as much", peak(20), "the smaller set", peak(2), None, "B")


def run():
    real = os.environ.get("GARAGE_BATCHES_REAL_DATA")
    if real and importlib.util.find_spec("lerobot"):
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore", gb.DataWarning)
            os.environ |= {"HF_HOME": scratch, "SVT_LOG": "1"}
            yield from edits(Path(real), Path(scratch))


if __name__ == "__main__":
    report(run())
