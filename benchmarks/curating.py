"""Dropping episodes, relabelling and merging LeRobot sets, against lerobot 0.6.1's own tools.

Each set repeats a few real episodes in AV1, which lerobot's merge joins in one video: 24 of an arm
at 640 x 480 (53 MB), and 192 of PushT at 96 x 96 (11 MB). Each time includes opening the source,
and each edit makes a new folder.

- Dropping removes every fourth episode. lerobot encodes the rest of their video again, with loss.
- Relabelling gives one episode another task. lerobot only does that in place, so its folder is
  copied first.
- Merging joins two such sets.

The peer is half of lerobot's time or three times a plain copy of the source's files, whichever is
more. Both leave their files in the page cache, while ours are flushed to the disk. So the plain
copy is flushed too, and the last row shows it unflushed.

It needs `make bench-lerobot` and GARAGE_BATCHES_REAL_DATA. REPEATS scales both sets.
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

REPEATS = int(os.environ.get("REPEATS", 4))
SETS = {"640 x 480": ("v21-cr5-part", 3), "96 x 96": ("derived-v30-video", 16)}
"""By the size of the frames, the real set and its copies in each repeat."""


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


def edits(size, real, copies, scratch):
    from lerobot.datasets import dataset_tools as tools

    few, some, a, b, out = (scratch / name for name in ("few", "some", "a", "b", "out"))
    gb.write(gb.Dataset(real, on_invalid="skip"), few, format="lerobot")
    repeat = tools.merge_datasets([reference.load(few)] * copies, "local/some", some)
    count = tools.merge_datasets([repeat] * REPEATS, "local/a", a).num_episodes
    shutil.copytree(a, b)
    dropped = list(range(1, count, 4))

    def write(dataset):
        gb.write(dataset, out, format="lerobot")

    def drop():
        write(gb.Dataset(a).select([i for i in range(count) if i not in dropped]))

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
        (f"Drop {len(dropped)} of {count} episodes at {size}", drop, their_drop, [a]),
        (f"Relabel one of {count} episodes at {size}", relabel, their_relabel, [a]),
        (f"Merge two sets of {count} episodes at {size}", merge, their_merge, [a, b]),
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
            view = dataset.select([i for i in range(count) if i not in dropped] * times)
            most = peak_bytes(lambda: write(view))
        shutil.rmtree(out)
        return most

    yield Row(
        f"Memory to write ten times as much at {size}", peak(20), "a tenth", peak(2), None, "B"
    )


def run():
    real = os.environ.get("GARAGE_BATCHES_REAL_DATA")
    if real and importlib.util.find_spec("lerobot"):
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore", gb.DataWarning)
            os.environ |= {"HF_HOME": scratch, "SVT_LOG": "1"}
            for size, (name, copies) in SETS.items():
                yield from edits(size, Path(real, "lerobot", name), copies, Path(scratch, name))


if __name__ == "__main__":
    report(run())
