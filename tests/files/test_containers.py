"""What every container promises. A new one adds a function to `KINDS`.

Each function writes a file, and gives its path and a function that opens it. That gives a function
to read it with, and what that should give.
"""

import contextlib
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.files import pool
from garage_batches.files.containers import (
    arrow,
    hdf5,
    npz,
    parquet,
    tfrecord,
    video,
    video_encoder,
    zarr_store,
)
from garage_batches.files.file import File
from tests.files.changes import change_or_skip
from tests.formats import builders

X = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
POINTERS = {
    "git lfs pull": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "git annex get": "/annex/objects/SHA256E-s9--00\n",
}


def plain(path, copy=lambda file: file):
    path.write_bytes(X.tobytes())

    def open_(stack):
        file = copy(File(path, stack))
        stack.callback(file.close)
        return lambda rows: list(map(list, file.read_ranges(192 * np.c_[rows, rows + 1])))

    return path, open_


def in_npz(path, save=np.savez):
    with path.open("wb") as file:
        save(file, x=X)
    return path, lambda stack: npz.open_npz(File(path, stack))["x"].take


def in_hdf5(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["x"] = X
    return path, lambda stack: hdf5.Hdf5(File(path, stack))["x"].take


def arrow_table():
    pa = pytest.importorskip("pyarrow")
    field, array = arrow.to_arrow("x", X)
    return pa.Table.from_arrays([array], schema=pa.schema([field]))


def in_parquet(path):
    table = arrow_table()
    with parquet.create(path, table.schema, "parquet") as writer:
        writer.write_table(table, row_group_size=5)
    return path, lambda stack: parquet.Parquet(File(path, stack)).columns()["x"].take


def in_arrow_stream(path):
    table = arrow_table()
    with pytest.importorskip("pyarrow").ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)

    def open_(stack):
        (batch,) = arrow.map_stream(file := File(path, stack), "parquet")
        return arrow.Mapped(file, arrow.from_arrow(batch["x"], table.field("x"))).take

    return path, open_


def in_zarr(path, version=3, chunk="x/c/0/0/0/0", **options):
    group = pytest.importorskip("zarr").open_group(path, mode="w", zarr_format=version)
    group.create_array("x", data=X, **{"chunks": X.shape} | options)
    return path / chunk, lambda stack: zarr_store.Store(path, "", stack).column("x").take


def in_zipped_zarr(path):
    in_zarr(path, chunks=(2, 8, 8, 3), shards=(6, 8, 8, 3))
    path = builders.zipped(path, "top/")
    return path, lambda stack: zarr_store.Store(path, "top/", stack).column("x").take


def in_tfrecord(path):
    path.write_bytes(builders.record(builders.example({"x": [row.tobytes() for row in X]})))

    def open_(stack):
        (record,) = tfrecord.records(File(path, stack))
        strings = record.read().column("x")
        return lambda rows: list(map(list, strings.take(rows)))

    return path, open_


def in_video(path):
    pytest.importorskip("av")
    with contextlib.closing(
        video_encoder.Encoder(path, (8, 8), 10, video_encoder.LOSSLESS)
    ) as encoder:
        encoder.add(X)

    def open_(stack):
        videos = [video.Video(File(path, stack))]
        return video.VideoColumn(videos, np.zeros(12, int), np.arange(12), (8, 8)).take

    return path, open_


KINDS = {
    "file": plain,
    "unpickled file": lambda path: plain(path, lambda file: pickle.loads(pickle.dumps(file))),
    "npz": in_npz,
    "compressed npz": lambda path: in_npz(path, np.savez_compressed),
    "hdf5": in_hdf5,
    "parquet": in_parquet,
    "arrow stream": in_arrow_stream,
    "zarr 2": lambda path: in_zarr(path, 2, "x/0.0.0.0"),
    "zarr 3": in_zarr,
    "sharded zarr": lambda path: in_zarr(path, chunks=(2, 8, 8, 3), shards=X.shape),
    "zipped zarr": in_zipped_zarr,
    "tfrecord": in_tfrecord,
    "video": in_video,
}


@pytest.fixture(params=KINDS)
def kind(request, tmp_path):
    path, open_ = KINDS[request.param](tmp_path / "data")
    with contextlib.ExitStack() as stack:
        yield path, lambda: open_(stack), stack


def reads_right(take, seed=0):
    draws = np.random.default_rng(seed).integers(12, size=(4, 3))
    return all(np.array_equal(np.ravel(take(rows)), X[rows].ravel()) for rows in draws)


def open_files(folder):
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return sum(link.startswith(str(folder)) for link in links)


def test_threads_share_it_with_few_files_open(kind, monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "MAX_OPEN", 2)
    takes = [kind[1]() for _ in range(3)]
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(reads_right, takes * 3, range(9)))
    assert open_files(tmp_path) <= 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_reads_beside_its_parent(kind):
    take = kind[1]()
    assert reads_right(take)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: os._exit(not reads_right(take, 1)), daemon=True)
    child.start()
    assert reads_right(take, 2)
    child.join(60)
    assert (child.exitcode, reads_right(take, 3)) == (0, True)


def test_closing_leaves_nothing_open_and_reads_no_more(kind, tmp_path):
    _, open_, stack = kind
    take = open_()
    assert reads_right(take)
    stack.close()
    assert open_files(tmp_path) == 0
    with pytest.raises(gb.StorageError, match="is closed"):
        reads_right(take)


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        pytest.param(Path.unlink, "is missing", marks=pytest.mark.posix("deleting of open files")),
        (lambda path: path.write_bytes(b""), "has changed"),
        (lambda path: os.utime(path, (1, 1)), "has changed"),
    ],
    ids=["deleted", "emptied", "rewritten"],
)
def test_a_file_that_changes_is_refused(kind, change, message, was_read):
    path, open_, _ = kind
    take = open_()
    assert not was_read or reads_right(take)
    change_or_skip(change, path)
    with pytest.raises(gb.StorageError, match=f"{path.name} {message}"):
        reads_right(take)


@pytest.mark.parametrize("advice", POINTERS)
def test_a_pointer_says_how_to_fetch_the_file(kind, advice):
    path, open_, _ = kind
    path.write_text(POINTERS[advice])
    with pytest.raises(gb.StorageError, match=f"{path.name}: .*{advice}"):
        reads_right(open_())


@pytest.mark.posix("symbolic links without a privilege")
@pytest.mark.parametrize(
    ("target", "message"), [("blob", "is a link to"), (".git/annex/objects/x", "git annex get")]
)
def test_a_link_is_followed_and_a_broken_one_is_explained(kind, tmp_path, target, message):
    path, open_, _ = kind
    (target := tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(path.rename(target))
    assert reads_right(open_())
    target.unlink()
    with pytest.raises(gb.StorageError, match=message):
        reads_right(open_())


@pytest.mark.parametrize(
    "value", ["", "été", np.bytes_("a"), 7, np.uint64(2**64 - 1), 0.5, True, [1, 2], ["a"]]
)
def test_an_hdf5_attribute_is_what_h5py_gives(tmp_path, value):
    with pytest.importorskip("h5py").File(tmp_path / "a", "w") as file:
        file.create_group("g").attrs["x"] = value
        wanted = file["g"].attrs["x"]
    with contextlib.ExitStack() as stack:
        opened = hdf5.Hdf5(File(tmp_path / "a", stack))
        assert (repr(opened.attribute("g", "x")), opened.attribute("g", "y")) == (
            repr(wanted),
            None,
        )


@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "<i4", "f2", ">f8", "c8", "S3"])
def test_an_hdf5_array_keeps_its_dtype(tmp_path, dtype):
    with pytest.importorskip("h5py").File(tmp_path / "a", "w") as file:
        file.update(x=(wanted := np.arange(5).astype(dtype)), other=np.arange(5, dtype="<i4"))
    with contextlib.ExitStack() as stack:
        opened = dict(hdf5.Hdf5(File(tmp_path / "a", stack)))
        assert opened["other"].take(slice(None)).tolist() == [0, 1, 2, 3, 4]
        for rows in (slice(None), slice(1, 3)):
            assert repr(opened["x"].take(rows)) == repr(wanted[rows])
