"""Bytes that go bad, or are mended, while the server states the same version."""

import os

import numpy as np
import pytest

import garage_batches as gb
from garage_batches import cli
from garage_batches.files.remote.ranges import MEMORY


def flip(path, position):
    """Calling it again mends the file."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def batch():
    frames = np.random.default_rng(0).integers(0, 256, (41, 32, 32, 3), np.uint8)
    steps = {"obs": frames, "actions": np.zeros(40), "rewards": np.ones(40), "terminated": True}
    return gb.read([steps])


@pytest.fixture(params=["none", "zstd", "d4rl"])
def stored(request, batch, tmp_path, server):
    """The URL of the batch, and what flips a bit of one of its frames."""
    if request.param == "d4rl":
        gb.write(batch, path := tmp_path / "a.hdf5", format="d4rl")
    else:
        gb.save(batch, path := tmp_path / "a", compression=request.param)
    file = max([path] if path.is_file() else path.glob("*/*"), key=lambda x: x.stat().st_size)
    position = file.read_bytes().index(batch.observations[20].tobytes()[:32])
    return server.put(path, "http"), lambda: flip(file, position)


def test_damaged_bytes_are_not_kept(stored, batch):
    url, toggle = stored
    toggle()
    with pytest.raises(gb.StorageError):
        gb.Dataset(url)[:]
    toggle()
    assert gb.Dataset(url)[:] == batch


def test_a_damaged_manifest_is_not_kept(batch, tmp_path, server):
    gb.save(batch, tmp_path / "a")
    url = server.put(tmp_path / "a", "http")
    flip(tmp_path / "a/manifest.json", 100)
    with pytest.raises(gb.StorageError, match="damaged"):
        gb.load(url)
    flip(tmp_path / "a/manifest.json", 100)
    assert gb.load(url) == batch


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.select([0])])
def test_verify_looks_at_what_is_stored(stored, view):
    url, toggle = stored
    dataset = view(gb.Dataset(url))
    dataset.verify()
    toggle()
    with pytest.raises(gb.StorageError):
        dataset.verify()


def test_check_looks_at_what_is_stored(stored):
    url, toggle = stored
    gb.read(url)
    assert cli.main(["check", url]) == 0
    toggle()
    MEMORY.clear()  # as in a new process
    assert cli.main(["check", url]) == 1
