"""The containers' conformance suite, on each kind of server."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.files.containers import mp4, video, zarr_store
from garage_batches.files.file import File
from garage_batches.files.paths import locate
from garage_batches.files.remote.ranges import MEMORY
from tests.files import test_containers as suite
from tests.files.test_containers import (  # noqa: F401
    KINDS,
    reads_right,
    test_a_fork_reads_beside_its_parent,
    test_a_pointer_says_how_to_fetch_the_file,
    test_closing_leaves_nothing_open_and_reads_no_more,
    test_threads_share_it_with_few_files_open,
)
from tests.formats.lerobot_files import SIZE, numbers_in, save_video

QUICK = {("hdf5", "s3"), ("parquet", "http"), ("video", "hf")}
CASES = [
    pytest.param(
        (name, scheme),
        id=f"{name}-{scheme}",
        marks=[pytest.mark.slow] * ((name, scheme) not in QUICK),
    )
    for name in KINDS
    for scheme in ("http", "hf", "s3", "moto")
    if not (scheme == "http" and "zarr" in name and "zipped" not in name)  # which needs a listing
]


@pytest.fixture(params=CASES)
def kind(request, tmp_path, server, monkeypatch):
    """As the suite's, but its files are opened at their URLs."""
    name, scheme = request.param
    path, open_ = KINDS[name](tmp_path / "data")

    def url_of(path):
        url = (
            request.getfixturevalue("s3").put(path)
            if scheme == "moto"
            else server.put(path, scheme)
        )
        return locate(url, None if scheme == "moto" else server.options(url), cache=False)

    store = zarr_store.Store
    monkeypatch.setattr(suite, "File", lambda path, stack: File(url_of(path), stack))
    monkeypatch.setattr(zarr_store, "Store", lambda path, *more: store(url_of(path), *more))
    with contextlib.ExitStack() as stack:
        yield path, lambda: open_(stack), stack


@pytest.mark.parametrize(
    "change",
    [Path.unlink, lambda path: path.write_bytes(b""), lambda path: os.utime(path, (1, 1))],
    ids=["deleted", "emptied", "rewritten"],
)
def test_a_file_that_changes_gives_its_old_rows_or_an_error(kind, change, request):
    path, open_, _ = kind
    name, scheme = request.node.callspec.params["kind"]
    take = open_()
    change(path)
    MEMORY.clear()
    # moto has its own copy, the hub's commits are not compared, and a stream is read on opening.
    if scheme in ("moto", "hf") or name in ("arrow stream", "compressed npz", "zipped zarr"):
        with contextlib.suppress(gb.StorageError):
            assert reads_right(take)
    else:
        with pytest.raises(gb.StorageError, match=f"{path.name} (is missing|has changed)"):
            reads_right(take)


VIDEOS = {
    "reordered": {},
    "index first": {"movflags": "faststart"},
    "uneven": {"times": np.cumsum(np.arange(40) % 3 + 1).tolist()},
    "late": {"times": list(range(5, 45))},
    "trimmed": {"times": list(range(-3, 37))},
    "fragments": {"movflags": "frag_keyframe+empty_moov"},
    "av1": {"codec": "libsvtav1", "g": "2"},
    "matroska": {},
}


@pytest.mark.parametrize("name", VIDEOS)
def test_a_video_has_the_timeline_and_frames_of_the_local_one(name, tmp_path, server):
    path = tmp_path / ("a.mkv" if name == "matroska" else "a.mp4")
    save_video(path, range(40), **VIDEOS[name])
    with contextlib.ExitStack() as stack:
        local, remote = (
            video.Video(File(x, stack)) for x in (path, locate(server.put(path, "http")))
        )
        assert (remote.size, remote.count, remote.rate) == (local.size, local.count, local.rate)
        np.testing.assert_equal(tuple(remote.timeline), tuple(local.timeline))
        count, rows = len(local.timeline.ticks), np.array([30, 2, 17, 3])
        column = video.VideoColumn([remote], np.zeros(count, int), np.arange(count), SIZE)
        assert numbers_in(column.take(rows)) == (rows + 40 - count).tolist()


def test_our_index_of_real_videos_is_ffmpegs(real_data):
    av = pytest.importorskip("av")
    paths = sorted(real_data.glob("lerobot/**/*.mp4"))[::3]
    indexes = {path: index for path in paths if (index := mp4.read_index(File(path)))}
    assert len(indexes) > len(paths) / 2
    for path, index in indexes.items():
        if index.stops.max() <= path.stat().st_size:
            with av.open(path) as container:
                packets = [(p.pos, p.size, p.pts) for p in container.demux(video=0) if p.size]
            starts, sizes, ticks = np.array(packets).T
            np.testing.assert_equal(index[:3], (starts, starts + sizes, ticks - ticks.min()))
