"""Every kind of column gives the rows that numpy would. A new kind adds a function to `KINDS`."""

import contextlib
import io
import itertools

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core import columns
from garage_batches.core.columns import Column, InMemory, Prefetched, RangeColumn
from garage_batches.core.layout import RowType
from garage_batches.core.nodes import Concat, Fill, Map, Ranges, Take, take_together, where
from garage_batches.files.containers import (
    hdf5,
    images,
    npz,
    parquet,
    tfrecord,
    video,
    video_encoder,
    zarr_store,
)
from garage_batches.files.file import File
from garage_batches.formats.lerobot.texts import Texts

X = np.arange(60).reshape(30, 2)
FRAMES = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
SLICES = [slice(3, 20), slice(20, 30), slice(0, 0), slice(30, 30), slice(1, 2), slice(None)]
INDICES = [[], [5], [2, 3, 4], [0, 9, 29], [9, 2, 9], [[29, 0], [7, 7]], [[1], [2]], [[], []]]


class Logged(Column):
    """A leaf that lists what it is asked for."""

    encoded = True

    def __init__(self, x):
        self.shape, self.dtype, self._x = x.shape, x.dtype, x
        self.gathered = []

    def gather(self, rows):
        assert rows.ndim == 1
        assert (np.diff(rows) > 0).all()
        self.gathered.append(rows.tolist())
        return self._x[rows]

    def stored_forms(self, rows):
        return np.array([b"%d" % row for row in rows], object)


class ReadOnly(RangeColumn):
    shape, dtype = X.shape, X.dtype

    def read(self, start, stop):
        return np.frombuffer(X[start:stop].tobytes(), X.dtype).reshape(-1, 2)


def in_npz(folder, stack, save=np.savez):
    save(folder / "a.npz", x=X)
    return npz.open_npz(File(folder / "a.npz", stack))["x"], X


def in_hdf5(folder, stack):
    with pytest.importorskip("h5py").File(folder / "a.h5", "w") as file:
        file["x"] = X
    return hdf5.Hdf5(File(folder / "a.h5", stack))["x"], X


def in_parquet(folder, stack):
    table = pytest.importorskip("pyarrow").table({"x": X.tolist()})
    pytest.importorskip("pyarrow.parquet").write_table(table, folder / "a", row_group_size=7)
    return parquet.Parquet(File(folder / "a", stack)).columns()["x"], X


def in_zarr(folder, stack):
    group = pytest.importorskip("zarr", "3").open_group(folder / "a", mode="w")
    group.create_array("x", shape=X.shape, dtype=X.dtype, chunks=(7, 2))[:] = X
    return zarr_store.Store(folder / "a", "", stack).column("x"), X


def in_tfrecord(folder, stack):
    (folder / "a").write_bytes(bytes(range(1, 61)))
    spans = X + np.array([0, 1])
    wanted = np.array([bytes([a + 1, b]) for a, b in spans], object)
    return tfrecord.Strings(File(folder / "a"), spans), wanted


def in_pngs(folder, stack):
    files = [io.BytesIO() for _ in FRAMES]
    for file, frame in zip(files, FRAMES, strict=True):
        pytest.importorskip("PIL.Image").fromarray(frame).save(file, "PNG")
    pngs = InMemory(np.array([file.getvalue() for file in files], object))
    return images.Images(pngs, "camera", "rlds"), FRAMES


def in_video(folder, stack):
    pytest.importorskip("av")
    encoder = video_encoder.Encoder(folder / "a.mp4", (8, 8), 10, video_encoder.LOSSLESS)
    encoder.add(FRAMES)
    encoder.close()
    videos = [video.Video(File(folder / "a.mp4", stack))]
    return video.VideoColumn(videos, np.zeros(30, int), np.arange(30)[::-1], (8, 8)), FRAMES[::-1]


def in_shards(folder, stack, compression=None):
    spec = gb.EnvSpec(spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2))
    with gb.DatasetWriter(folder / "a", spec, compression=compression) as writer:
        for frames in np.split(FRAMES, [4, 17]):
            count = len(frames)
            batch = gb.TrajectoryBatch.from_arrays(
                env_spec=spec,
                observations=frames,
                last_observations=frames[:1],
                actions=np.zeros(count, int),
                rewards=np.zeros(count),
                step_types=[0] + [1] * (count - 1),
                lengths=[count],
            )
            writer.append(batch)
            writer.flush()
    return stack.enter_context(gb.Dataset(folder / "a"))._table.steps["observations"], FRAMES


def in_records(folder, stack):
    pytest.importorskip("zstandard")
    return in_shards(folder, stack, "zstd")


ORDER, MASK = np.arange(30) * 7 % 11, np.arange(30) % 7 < 3
KINDS = {
    "leaf": lambda *_: (Logged(X), X),
    "ranges": lambda *_: (ReadOnly(), X),
    "memory": lambda *_: (InMemory(X), X),
    "prefetched": lambda *_: (Prefetched(Logged(X), np.arange(30)), X),
    "texts": lambda *_: (Texts(ORDER % 2, ["a", "bc"]), np.array(["a", "bc"])[ORDER % 2]),
    "take": lambda *_: (Take(Logged(X), ORDER), X[ORDER]),
    "take of an array": lambda *_: (Take(X, slice(None)), X),
    "take of takes": lambda *_: (Take(Take(ReadOnly(), slice(5, 20)), ORDER), X[5:20][ORDER]),
    "concat": lambda *_: (Concat([Logged(X[:4]), X[:0], X[4:9].astype("i1"), X[9:]]), X),
    "concat of nodes": lambda *_: (
        Concat([Take(Concat([X[:9], Logged(X[9:])]), ORDER[:20]), Concat([X[:3], X[3:10]])]),
        np.concatenate([X[ORDER[:20]], X[:10]]),
    ),
    "where": lambda *_: (where(MASK, Logged(-X), ReadOnly()), np.where(MASK[:, None], -X, X)),
    "map": lambda *_: (Map(np.add, RowType.of(X), Logged(X), X), 2 * X),
    "map that changes nothing": lambda *_: (Map(lambda x: x, RowType.of(X), ReadOnly()), X),
    "fill": lambda *_: (Fill((30, 2), int, 7), np.full((30, 2), 7)),
    "npz": in_npz,
    "compressed npz": lambda *where: in_npz(*where, np.savez_compressed),
    "hdf5": in_hdf5,
    "parquet": in_parquet,
    "zarr": in_zarr,
    "tfrecord": in_tfrecord,
    "images": in_pngs,
    "video": in_video,
    "shards": in_shards,
    "records": in_records,
}


@pytest.mark.parametrize("kind", KINDS)
def test_conformance(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_BLOCK_BYTES", 64)
    with contextlib.ExitStack() as stack:
        column, wanted = KINDS[kind](tmp_path, stack)
        wanted = wanted.copy()
        assert isinstance(column, Column)
        assert (column.shape, column.dtype) == (wanted.shape, wanted.dtype)
        for rows in (*SLICES, *(np.array(x, np.int64) for x in INDICES), *reversed(SLICES)):
            x = column.take(rows)
            np.testing.assert_array_equal(x, wanted[rows], strict=True)
            if not isinstance(rows, slice):
                x[...] = np.zeros((), x.dtype)  # which must not reach a later read
        assert column.stored_forms(np.array([7, 2, 7])).shape == (3,)


NODES = {
    "take": (lambda x: Take(x, np.arange(30)[::-1]), [29, 24]),
    "concat": (lambda x: Concat([X[:3], Take(x, slice(0, 2)), x]), [0]),
    "map": (lambda x: Map(np.negative, RowType.of(X), x), [0, 5]),
    "where": (lambda x: where(np.arange(30) > 2, x, X), [5]),
}


@pytest.mark.parametrize("node", NODES)
def test_a_node_forwards_to_its_leaves(node):
    (make, rows), leaf = NODES[node], Logged(X)
    column = make(leaf)
    assert column.encoded
    assert not make(X).encoded
    assert list(filter(None, column.stored_forms(np.array([0, 5])))) == [b"%d" % i for i in rows]
    assert leaf.gathered == []
    column.take(np.array([[5, 0], [5, 5]]))
    assert leaf.gathered == [sorted(rows)]


def test_nodes_of_any_depth_read_each_leaf_once():
    rng, leaf = np.random.default_rng(0), Logged(X)
    column, wanted = leaf, X
    for _ in range(1100):  # past Python's limit on recursion
        rows = rng.integers(0, len(wanted) + 30, 20)
        column, wanted = Take(Concat([column, leaf]), rows), np.concatenate([wanted, X])[rows]
    for _ in range(1100):
        column = Map(np.negative, RowType.of(X), column)
    np.testing.assert_array_equal(column.take(slice(None)), wanted)
    assert len(leaf.gathered) == 1


def test_every_slice_of_ranges():
    rows = [4, 5, 6, 7, 8, 20, 0, 1]
    column = Take(X, Ranges(np.array([4, 9, 6, 20, 0]), np.array([2, 0, 3, 1, 2])))
    for start, stop in itertools.combinations_with_replacement(range(9), 2):
        for x in (column.take(slice(start, stop)), Take(column, slice(start, stop)).take(slice(9))):
            np.testing.assert_array_equal(x, X[rows[start:stop]])


def test_concat_keeps_nulls_and_the_longest_text():
    nulls = Concat([np.array([1]), np.ma.masked_array([2, 3], [True, False])])
    assert nulls.take(np.array([2, 1, 0])).tolist() == [3, None, 1]
    texts = Concat([np.array(["a"]), np.array(["long"])], RowType(np.dtype(str), ()))
    assert texts.take(slice(None)).tolist() == ["a", "long"]


def test_final_observations_are_read_along_with_the_others():
    leaf, finals = Logged(X), np.array([4, 5, 29])
    steps, lasts = take_together(Take(leaf, np.delete(np.arange(30), finals)), Take(leaf, finals))
    assert (steps.tolist(), lasts.tolist()) == (
        np.delete(X, finals, 0).tolist(),
        X[finals].tolist(),
    )
    assert leaf.gathered == [list(range(30))]
