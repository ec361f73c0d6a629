"""A `File`, the pool of its handles, the JSON reader, and listings."""

import contextlib
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import garage_batches as gb
from garage_batches.files import file as file_module
from garage_batches.files import paths, pool
from garage_batches.files.file import File, read_json, read_json_lines

DATA = bytes(range(100))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    with contextlib.ExitStack() as stack:
        yield File(tmp_path / "a", stack)


def stream(file, stack):
    return stack.enter_context(file.stream())


def handle_of(file, weight=1):
    with file.opened(stream, weight) as handle:
        return handle


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("abc")


def test_ranges_are_clipped_to_the_file(file):
    ranges = [(90, 200), (3, 5), (5, 5), (7, 2), (300, 1 << 60)]
    assert file.read_ranges(ranges) == [DATA[90:], b"\3\4", b"", b"", b""]
    assert (file.size, file.read(), file.read(98)) == (100, DATA, b"bc")


def test_a_short_read_is_continued(file, monkeypatch):
    monkeypatch.setattr(file_module, "_MAX_READ_BYTES", 7)
    assert file.read(5, 50) == DATA[5:50]


def test_a_pickle_has_the_path_and_the_version(file, monkeypatch):
    monkeypatch.chdir(file.path.parent)
    data = pickle.dumps(File(file.path.relative_to(file.path.parent)))
    monkeypatch.chdir(file.path.anchor)
    assert len(data) < 300 + len(str(file.path))
    assert pickle.loads(data).read() == DATA
    file.path.write_bytes(DATA[1:])
    copy = pickle.loads(data)
    with pytest.raises(gb.StorageError, match="has changed"):
        copy.read()


@pytest.mark.posix("mkfifo")
def test_a_folder_or_a_pipe_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(gb.StorageError, match="is not a file"):
            File(path)


def test_a_handle_is_kept_until_the_file_is_closed(file):
    handle = handle_of(file)
    assert handle_of(file) is handle
    assert not handle.closed
    file.close()
    assert handle.closed


def test_a_handle_in_use_outlives_the_file_only_to_the_end_of_its_block(file):
    with file.opened(stream) as handle:
        file.close()
        assert handle.read() == DATA
    assert handle.closed


def test_a_handle_is_not_used_again_after_an_error(file):
    with pytest.raises(ZeroDivisionError), file.opened(stream) as handle:
        raise ZeroDivisionError
    assert handle.closed
    assert not handle_of(file).closed


@pytest.mark.parametrize(("weight", "closed"), [(1, [0, 1, 0, 0, 0]), (2, [0, 1, 1, 1, 0])])
def test_the_handles_that_were_used_longest_ago_are_closed(file, monkeypatch, weight, closed):
    monkeypatch.setattr(pool, "MAX_OPEN", 4)
    with contextlib.ExitStack() as stack:
        files, handles = [File(file.path, stack) for _ in range(5)], {}
        for i in (0, 1, 2, 3, 0, 4):
            handles[i] = handle_of(files[i], weight)
        assert [handles[i].closed for i in range(5)] == closed


def test_no_read_waits_for_another_or_loses_its_handle(file, monkeypatch):
    monkeypatch.setattr(pool, "MAX_OPEN", 1)
    together = threading.Barrier(3, timeout=30)

    def read(start):
        with file.opened(stream) as handle:
            handle.seek(start)
            together.wait()
            handle_of(file)
            return handle.read(1)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(read, [7, 8, 9])) == [b"\7", b"\10", b"\11"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_neither_uses_its_parents_handles_nor_waits_for_their_lock(file):
    def child():
        with ThreadPoolExecutor(1) as threads:
            assert threads.submit(handle_of, file).result().read() == DATA

    handle = handle_of(file)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    with pool.POOL._lock:
        process.start()
    process.join(30)
    assert (process.exitcode, handle.read()) == (0, DATA)


def test_json_is_read_by_the_file_or_by_the_line(tmp_path):
    (path := tmp_path / "a.json").write_text('{"x": -Infinity}')
    assert (read_json(path), read_json(path, finite=True)) == ({"x": -float("inf")}, {"x": None})
    path.write_text('{"x": 1}\n\n{"x": 2}\n')
    assert read_json_lines(path) == [{"x": 1}, {"x": 2}]


@pytest.mark.parametrize("text", [b"", b"[1]", b"{", b"\xff", b"[" * 100_000], ids=range(5))
def test_what_is_not_a_json_object_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_bytes(text)
    with pytest.raises(gb.StorageError, match=r"a\.json is not a valid JSON object"):
        read_json(tmp_path / "a.json")


def test_json_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_module, "MAX_JSON_BYTES", 7)
    (tmp_path / "a.json").write_text('{"x": 1}')
    with pytest.raises(gb.StorageError, match="over the limit of 7 bytes"):
        read_json(tmp_path / "a.json")


def test_suffixes_fit_in_any_case_and_hidden_files_never(tmp_path):
    touch(tmp_path, "e10.npz", "e2.NPZ", "._e2.npz", "e3.txt", ".cache/e4.npz", "in/e5.Npz")
    assert [path.name for path in paths.files_in(tmp_path, ".npz")] == ["e2.NPZ", "e10.npz"]
    assert paths.matching(tmp_path, "*.npz") == ["e10.npz", "e2.NPZ"]
    assert paths.matching(tmp_path, "*/*.npz") == ["in/e5.Npz"]


@pytest.mark.posix("symbolic links without a privilege")
def test_a_tree_is_listed_through_links_but_not_in_circles(tmp_path):
    touch(tmp_path, "a/.zarray", "a/._x", "a/.DS_Store", "a/.git/x", "b/0", "beside")
    for link, target in [("a/b", "../b"), ("a/up", ".."), ("b/a", "../a"), ("a/gone", "nowhere")]:
        (tmp_path / link).symlink_to(target)
    sizes = {name: version.size for name, version in paths.versions_in(tmp_path / "a").items()}
    assert sizes == {".zarray": 3, "b/0": 3, "gone": 0}
