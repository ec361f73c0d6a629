"""No row reaches a caller unless its block matches its checksum."""

import copy
import pickle
import re
import shutil
import zlib

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.files import maps
from garage_batches.store import access
from tests.store.samples import manifest_of, pictures, rewrite_manifest, write_shards

# An observation takes 1,000 bytes, so a block has 4 of them, and a run 50 blocks.
STEPS = 200
SPEC = gb.EnvSpec(spaces.Box(0, 2**16 - 1, (500,), np.uint16), spaces.Discrete(3))
ROWS = np.random.default_rng(0).integers(2**16, size=(3 * STEPS, 500), dtype=np.uint16)
RUNS = gb.EpisodeBatch(
    env_spec=SPEC,
    observations=ROWS,
    last_observations=ROWS[:3],
    actions=np.arange(3 * STEPS) % 3,
    rewards=np.arange(3.0 * STEPS),
    terminals=np.arange(3 * STEPS) % STEPS == STEPS - 1,
    lengths=np.array([STEPS] * 3),
)
MAPPED = pytest.param("Mapped", marks=pytest.mark.posix("maps side by side"))


@pytest.fixture(params=[MAPPED, "Copied", "Access"])
def way(request, monkeypatch):
    """Each way to a column's rows, by leaving no room for the others."""
    if request.param != "Mapped":
        monkeypatch.setattr(maps, "FILES", maps.Allowance(0))
    if request.param != "Copied":
        monkeypatch.setattr(access, "COPIED_BYTES", maps.Allowance(0))
    return request.param


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "data", [RUNS[0], RUNS[1:]])


def file_of(folder, shard, name="observations.0.npy"):
    return folder / manifest_of(folder)["shards"][shard]["name"] / name


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    return pytest.raises(gb.StorageError, match=re.escape(f"{file} is damaged"))


def as_version_1(folder):
    document = manifest_of(folder) | {"version": 1}
    for shard in document["shards"]:
        del shard["marked"]
        for file in (folder / shard["name"]).iterdir():
            file.write_bytes(file.read_bytes()[: 128 + np.load(file).nbytes])
    rewrite_manifest(folder, document)


def column(folder):
    return gb.Dataset(folder)._table.steps["observations"]


def test_the_trailer_is_as_the_format_says(folder):
    shard, data = manifest_of(folder)["shards"][0], file_of(folder, 0).read_bytes()
    end = 128 + 1000 * STEPS
    crc32 = zlib.crc32(data[:end])
    marks = [zlib.crc32(data[:stop]) ^ crc32 for stop in range(128 + 4000, end, 4000)]
    trailer = np.array(marks, "<u4").tobytes()
    assert (shard["marked"], shard["crc32"]["observations.0.npy"]) == (True, crc32)
    assert data[end:] == trailer + zlib.crc32(trailer, crc32).to_bytes(4, "little")
    assert np.array_equal(np.load(file_of(folder, 0)), ROWS[:STEPS])
    assert file_of(folder, 0, "rewards.0.npy").stat().st_size == 128 + 8 * STEPS  # one block


@pytest.mark.parametrize("is_old", [False, True])
def test_each_way_gives_the_rows(folder, way, is_old):
    if is_old:
        as_version_1(folder)
    stored, rng = column(folder), np.random.default_rng(0)
    for shape in [(1,), (0,), (3,), (2, 3), (40,), (500,)]:
        rows = rng.integers(len(ROWS), size=shape)
        assert np.array_equal(stored.take(rows), ROWS[rows])
    for start, stop in [(0, 0), (3, 5), (199, 201), (590, 600), (600, 600), (0, 600)]:
        assert np.array_equal(column(folder).take(slice(start, stop)), ROWS[start:stop])
    assert type(stored._access).__name__ == way
    assert gb.Dataset(folder)[:] == RUNS


def test_a_damaged_block_is_refused_each_time_and_its_neighbours_are_read(folder, way):
    refused = flip(file_of(folder, 1), 128 + 1000 * 9 + 77)  # in the rows from 208 to 211
    stored = column(folder)
    assert np.array_equal(stored.take(np.array([207, 212, 0])), ROWS[[207, 212, 0]])
    for rows in [np.array([211]), np.array([[0, 208]]), slice(190, 209)] * 5:
        with refused:
            stored.take(rows)


@pytest.mark.parametrize(("at", "row"), [(20, 0), (-8, 199), (128 + 1000 * STEPS, 0)])
def test_a_damaged_header_or_mark(folder, way, at, row):
    refused = flip(file_of(folder, 0), at)
    for read in (gb.load, lambda x: column(x).take(np.array([row]))):
        with refused:
            read(folder)


def test_a_sound_file_in_the_place_of_another(tmp_path, way):
    folder = write_shards(tmp_path, RUNS.split())
    shutil.copy(file_of(folder, 0), file_of(folder, 1))
    with pytest.raises(gb.StorageError, match="checksum"):
        column(folder).take(np.array([300]))


def test_a_file_of_an_older_folder_is_checked_whole_when_it_is_first_touched(folder, way):
    as_version_1(folder)
    refused = flip(file_of(folder, 1), -1)
    stored = column(folder)
    assert np.array_equal(stored.take(np.array([5])), ROWS[[5]])
    with refused:
        stored.take(np.array([STEPS]))


def test_an_older_folder_is_appended_to(folder, way):
    as_version_1(folder)
    write_shards(folder, [RUNS[:1]])
    document = manifest_of(folder)
    assert (document["version"], ["marked" in x for x in document["shards"]]) == (3, [0, 0, 1])
    assert gb.Dataset(folder)[:] == gb.load(folder) == RUNS[[0, 1, 2, 0]]


@pytest.mark.parametrize("way", [MAPPED, "Copied"], indirect=True)
def test_checking_ends(folder, way, monkeypatch):
    sizes, crc32 = [], zlib.crc32

    def counted(data, start=0):
        sizes.append(len(data))
        return crc32(data, start)

    stored = column(folder)
    monkeypatch.setattr(zlib, "crc32", counted)
    for _ in range(100):
        stored.take(np.array([9]))
    assert sorted(sizes) == [49 * 4, 4000, 128 + 50 * 4000]  # the marks, one block, the file


def export(dataset):
    pytest.importorskip("pyarrow")
    gb.write(dataset, dataset.path.parent / "copy.parquet", format="parquet")


def extend_a_buffer(dataset):
    gb.TrajectoryBuffer(SPEC, 1000).extend(dataset)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: gb.TransitionSampler(x)[[205]],
        lambda x: gb.TransitionSampler(x)[[203]],  # whose next observation is in the block
        lambda x: gb.WindowSampler(x, 8)[:],
        lambda x: gb.EpisodeSampler(x, seed=0).sample(20),
        lambda x: x[1],
        lambda x: x[[2, 1]],
        lambda x: list(x),
        lambda x: x.select([1])[0],
        lambda x: x.select([1]).verify(),
        lambda x: gb.Dataset.concatenate(x, x)[4],
        lambda x: pickle.loads(pickle.dumps(x))[1],
        lambda x: copy.copy(x)[1],
        lambda x: gb.load(x.path),
        lambda x: gb.read(x.path),
        lambda x: gb.save(x, x.path.parent / "copy"),
        lambda x: gb.save(x.select([1]), x.path.parent / "copy"),
        export,
        lambda x: gb.Normalizer.fit(x, "observations"),
        extend_a_buffer,
    ],
)
def test_no_route_gives_a_changed_row(folder, read):
    with flip(file_of(folder, 1), 128 + 1000 * 5 + 1):
        read(gb.Dataset(folder))


@pytest.mark.parametrize(
    "name", ["actions", "rewards", "step_types", "last_observations", "lengths"]
)
def test_nor_of_another_field(folder, name):
    with flip(file_of(folder, 1, f"{name}.0.npy"), 129):
        gb.TransitionSampler(gb.Dataset(folder))[:]


@pytest.mark.parametrize("compression", ["zstd", "jpeg"])
def test_nor_a_frame_that_is_copied_as_it_is_stored(tmp_path, compression):
    for module in ("zstandard", "simplejpeg"):
        pytest.importorskip(module)
    gb.save(pictures(), folder := tmp_path / "data", compression=compression)
    with flip(file_of(folder, 0, "observations.0.bin"), -20):
        gb.save(gb.Dataset(folder), tmp_path / "copy")


def test_nor_of_a_saved_buffer(tmp_path):
    buffer = gb.TrajectoryBuffer(SPEC, 1000)
    buffer.extend(RUNS)
    buffer.save(tmp_path)
    with flip(max(tmp_path.glob("*/*.npy"), key=lambda x: x.stat().st_size), 5000):
        gb.TrajectoryBuffer.load(tmp_path)


def test_room_is_given_back(folder, monkeypatch):
    monkeypatch.setattr(maps, "FILES", room := maps.Allowance(3))
    first, second = column(folder), column(folder)
    if type(first._access).__name__ != "Mapped":
        pytest.skip("this system cannot map files side by side")
    assert (type(second._access).__name__, room.has(2)) == ("Copied", False)
    del first
    assert room.has(3)
