"""Paths and files at URLs, on each kind of server."""

import os
import pickle

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.files import paths
from garage_batches.files.file import File, files_at
from garage_batches.files.paths import locate
from tests.marks import slow

DATA = np.random.default_rng(0).bytes(100_000)
NAMES = ["a b+é%41.bin", "e10.npz", "e2.NPZ", "._e2.npz", ".cache/e4.npz", "in/e5.Npz", "in/.z"]


@pytest.fixture
def folder(tmp_path):
    for name in [*NAMES, "manifest.json", *(f"many/{i}" for i in range(25))]:
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(DATA if name == NAMES[0] else name.encode())
    return tmp_path / "set"


@pytest.fixture(params=["http", "hf", "s3", "local", *slow("moto")])
def url(request, folder, server):
    if request.param == "moto":
        return locate(request.getfixturevalue("s3").put(folder))
    text = f"local://{folder}" if request.param == "local" else server.put(folder, request.param)
    return locate(text, server.options(text))


def test_ranges_are_those_of_the_local_file(url):
    file = File(url / NAMES[0])
    ranges = [(99_990, 200_000), (3, 5), (5, 5), (7, 2), (4090, 12_290), (300_000, 1 << 60)]
    assert file.read_ranges(ranges) == [DATA[start:stop] for start, stop in ranges]
    with pickle.loads(pickle.dumps(file)).stream() as stream:
        stream.seek(-70_000, os.SEEK_END)
        assert (stream.read(50_000), stream.read()) == (DATA[30_000:80_000], DATA[80_000:])
    assert [x.read() for x in files_at([url / "e10.npz", url / "in/.z"])] == [b"e10.npz", b"in/.z"]


def test_files_and_folders_are_told_apart(url):
    assert (paths.is_folder(url), paths.is_file(url)) == (True, False)
    assert (paths.is_file(url / "e10.npz"), paths.is_folder(url / "e10.npz")) == (True, False)
    assert not any(map(paths.exists, [url / "e1", url / "e10.npz" / "x"]))
    with pytest.raises(gb.StorageError, match="/e1 is missing"):
        File(url / "e1")


def test_listings_are_those_of_the_local_folder(url, folder):
    if not paths.can_list(url):
        with pytest.raises(gb.StorageError, match="a web server gives none"):
            paths.names_in(url)
        return
    assert sorted(paths.names_in(url)) == sorted(os.listdir(folder))
    assert [path.name for path in paths.files_in(url, ".npz")] == ["e2.NPZ", "e10.npz"]
    assert paths.matching(url, "*/*.npz") == ["in/e5.Npz"]
    sizes = [{n: x.size for n, x in paths.versions_in(at).items()} for at in (url, folder)]
    assert sizes[0] == sizes[1]
