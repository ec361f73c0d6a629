"""Servers and disks that fail, and the secrets that must not be told."""

import contextlib
import errno
import gc
import multiprocessing
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from garage_batches import cli
from garage_batches.files.file import File
from garage_batches.files.paths import locate
from garage_batches.files.remote import cache as cache_module
from garage_batches.files.remote import ranges, requests
from garage_batches.files.remote.cache import BLOCK_BYTES
from garage_batches.files.remote.ranges import MEMORY
from tests.files.test_every_format import SETS
from tests.formats.lerobot_files import lerobot_set
from tests.remote.servers import Server

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")

DATA = np.random.default_rng(0).bytes(3_000_001)
SPANS = [(10, 20), (100_000, 130_000), (2_090_000, 2_110_000), (2_999_000, 3_000_001)]
WANTED = [DATA[start:stop] for start, stop in SPANS]
SECRET = "s3cr3t-w0rd"
SLOW = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    return tmp_path / "a"


@pytest.fixture
def opener(request, path, server):
    """Opens `path` anew at one URL, as another process would."""
    url = server.put(path, getattr(request, "param", "http"))

    def open_(**options):
        MEMORY.clear()
        return File(locate(url, server.options(url), **options))

    return open_


def on(*schemes):
    return pytest.mark.parametrize("opener", schemes, indirect=True)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@on("http", "hf", pytest.param("s3", marks=SLOW))
@pytest.mark.parametrize("fault", ["drop", "cut", 500, 503, pytest.param(429, marks=SLOW)])
def test_a_passing_fault_gives_the_right_data(opener, server, fault):
    file = opener()
    server.faults = [fault] * 3
    assert (file.read_ranges(SPANS), server.faults) == (WANTED, [])


@on("http", "hf", pytest.param("s3", marks=SLOW))
@pytest.mark.parametrize("fault", ["drop", "cut", 502, 403, pytest.param("stall", marks=SLOW)])
def test_a_lasting_fault_is_an_error_and_leaves_no_trace(opener, server, fault, monkeypatch, cache):
    monkeypatch.setattr(requests, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(requests, "RETRY_SECONDS", 2)
    file, start = opener(), time.monotonic()
    server.faults = [fault] * 1000
    with pytest.raises(gb.StorageError, match=r"^Cannot read \w+://.*/a: \S"):
        file.read(*SPANS[1])
    assert (time.monotonic() - start < 30, size_of(cache)) == (True, 0)
    server.faults = []
    assert file.read_ranges(SPANS) == WANTED


def test_only_a_few_large_requests_share_the_line(opener, server, monkeypatch):
    monkeypatch.setattr(ranges, "_SMALL_BLOCKS", 8)
    monkeypatch.setattr(ranges, "_REQUEST_BLOCKS", 16)
    file = opener()
    server.latency = 0.03
    assert (file.read(), 1 < server.most_at_once <= 12) == (DATA, True)


def test_a_rate_limit_is_waited_for_only_so_long(opener, server, monkeypatch):
    monkeypatch.setattr(requests, "MAX_THROTTLED_SECONDS", 0.5)
    file = opener()
    server.faults = [429]
    with pytest.raises(gb.StorageError, match="rate limit is reached, for another 1 seconds"):
        file.read()


def test_an_outage_is_not_taken_for_damage_that_can_be_skipped(tmp_path, server):
    url = server.put(path := lerobot_set(tmp_path), "hf")
    server.broken = "file-001.mp4"
    with pytest.raises(gb.StorageError, match=r"file-001\.mp4: Its server answers 500"):
        gb.Dataset(url, on_invalid="skip")
    server.broken = None
    assert gb.read(url, on_invalid="skip") == gb.read(path)


@on("http", "hf", "s3")
def test_a_server_that_ignores_ranges_gives_small_files_whole(opener, server, monkeypatch):
    server.obeys_ranges = False
    assert opener(cache=False).read_ranges(SPANS) == WANTED
    monkeypatch.setattr(ranges, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(gb.StorageError, match=r"ignores requests for ranges.*Download"):
        opener(cache=False).read_ranges(SPANS)


@on("http", "s3", "local")
def test_a_changed_file_is_never_mixed_with_its_old_self(opener, path):
    old = opener()
    assert old.read(*SPANS[1]) == WANTED[1]
    path.write_bytes(DATA[::-1])
    assert old.read(*SPANS[1]) == WANTED[1]
    with pytest.raises(gb.StorageError, match="a has changed since it was opened"):
        old.read(*SPANS[2])
    assert opener().read(*SPANS[1]) == DATA[::-1][slice(*SPANS[1])]


def test_a_file_with_no_version_is_not_taken_from_an_earlier_opening(opener, path, server):
    server.tags = False
    assert opener().read_ranges(SPANS) == WANTED
    path.write_bytes(bytes(len(DATA)))
    assert opener().read(*SPANS[1]) == bytes(len(WANTED[1]))


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped"])
def test_a_damaged_cache_is_not_believed(opener, server, cache, damage):
    opener().read()
    first, second = entries = sorted(cache.glob("*.blocks"))
    contents = [np.fromfile(entry, np.uint8) for entry in entries]
    if damage == "flipped":
        contents[0][26 * BLOCK_BYTES + 5] ^= 1
    for entry, x in zip((second, first) if damage == "swapped" else entries, contents, strict=True):
        x[: 26 * BLOCK_BYTES + 9 if damage == "cut" else None].tofile(entry)
    file = opener()
    server.reset()
    assert (file.read_ranges(SPANS), server.sent() > 0) == (WANTED, True)


@pytest.mark.parametrize("full_after", [0, 1, 2, 3])
def test_a_full_cache_disk_changes_nothing(opener, monkeypatch, full_after):
    writes = iter(range(1000))

    class Filling(cache_module.FileIO):
        def write(self, data):
            if next(writes) < full_after:
                return super().write(data)
            super().write(data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_module, "FileIO", Filling)
    assert [opener().read_ranges(SPANS) for _ in range(2)] == [WANTED] * 2
    assert next(writes) > full_after


def test_a_cache_that_cannot_be_made_changes_nothing(opener, path):
    assert opener(cache=path / "under a file").read_ranges(SPANS) == WANTED


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_keep_the_cache_within_its_limit(opener, cache, monkeypatch):
    monkeypatch.setenv("GARAGE_BATCHES_CACHE_GB", "0.0003")
    (cache / "notes.txt").touch()
    file = opener()

    def read(seed):
        for start in np.random.default_rng(seed).integers(len(DATA), size=40).tolist():
            MEMORY.clear()
            assert file.read(start, start + 30_000) == DATA[start : start + 30_000]
            with cache_module.Cache(str(cache), 0)._turn():
                assert size_of(cache) <= 300_000

    workers = [multiprocessing.get_context("fork").Process(target=read, args=(i,)) for i in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert ([x.exitcode for x in workers], file.read() == DATA) == ([0, 0], True)
    assert (0 < size_of(cache) <= 300_000, (cache / "notes.txt").exists()) == (True, True)


def told(error):
    return "".join(traceback.format_exception_only(error)) + repr(
        (error.__cause__, error.__context__)
    )


def test_a_signed_query_and_a_password_are_used_and_never_shown(tmp_path, server, cache, capsys):
    server.token, path = SECRET, SETS["minari"](tmp_path)
    plain = server.put(path, "http")
    url = plain.replace("://", f"://me:{SECRET}@") + f"?signature={SECRET}"
    dataset = gb.Dataset(url)
    assert (dataset[:], str(dataset.path)) == (gb.read(path), plain)
    shown = [repr(dataset), repr(dataset.path), str(dataset.metadata)]
    shown += [f"{entry.name} {entry.read_bytes()}" for entry in cache.iterdir()]
    for command in ("info", "check"):
        cli.main([command, url])
        cli.main([command, url, "--json"])
    for fault in (500, "drop", 403):
        server.faults = [fault] * 1000
        cli.main(["check", url, "--json"])
        for given in (url, Path(url), f" {url}"):
            with pytest.raises(gb.StorageError) as caught:
                gb.read(given)
            shown.append(told(caught.value))
    for misuse in ([url], ["info", url, url]):
        with contextlib.suppress(SystemExit):
            cli.main(misuse)
    assert SECRET not in str([shown, capsys.readouterr()])


def test_the_hubs_token_goes_only_to_the_hub(tmp_path, server, monkeypatch):
    server.token, url = SECRET, server.put(path := SETS["table"](tmp_path), "hf")
    with pytest.raises(gb.StorageError, match=r"401.*HF_TOKEN"):
        gb.read(url)
    assert gb.read(url, storage_options={"token": SECRET}, cache=False) == gb.read(path)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    MEMORY.clear()
    assert gb.read(url) == gb.read(path)
    sent = [x.headers["Authorization"] for x in server.log if x.path.startswith("/cdn")]
    assert set(sent) == {None}


def test_no_header_stays_in_the_session_that_follows_redirects(tmp_path, server):
    url = server.put(SETS["table"](tmp_path), "http")
    options = {"headers": {"X-One": "1"}, "client_kwargs": {"headers": {"X-Key": SECRET}}}
    dataset = gb.Dataset(url, storage_options=options)
    assert {(x.headers["X-One"], x.headers["X-Key"]) for x in server.log} == {("1", SECRET)}
    assert "headers" not in dataset.path.filesystem.client_kwargs


def test_an_option_that_a_client_repeats_is_not_shown():
    with (
        pytest.raises(gb.StorageError) as caught,
        requests.explaining("read", "a", {"secret": SECRET}),
    ):
        raise ValueError(f"{SECRET} is wrong for https://me:pw@host/a?sig=1&b=2 today")
    assert str(caught.value) == "Cannot read a: ... is wrong for https://host/a today."
    assert caught.value.__context__ is None


@pytest.mark.parametrize("scheme", ["http", "hf", "s3"])
def test_a_url_at_which_there_is_nothing_is_named(scheme, tmp_path, server):
    url = server.put(tmp_path, scheme) + "/nothing"
    with pytest.raises(gb.StorageError, match=f"^{url} does not exist"):
        gb.Dataset(url, storage_options=server.options(url))


def test_a_server_that_is_down_is_an_error(tmp_path):
    (server := Server(tmp_path)).close()
    with pytest.raises(gb.StorageError, match=r"Cannot read http://.*/a\.h5: Cannot connect"):
        gb.read(f"{server.endpoint}/a.h5")


def test_offline_means_offline(tmp_path, server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(gb.StorageError, match="HF_HUB_OFFLINE is set"):
        gb.read(server.put(tmp_path, "hf"))
    assert server.log == []


def test_h5py_and_the_garbage_collector_do_not_wait_for_each_other(tmp_path, server, monkeypatch):
    """A collection in the thread of requests would, if it freed one of h5py's objects."""
    path, fetch, enabled = SETS["d4rl"](tmp_path), ranges.Contents._fetch, []

    def noting(*arguments):
        if any("/h5py/" in frame.filename for frame in traceback.extract_stack()):
            enabled.append(gc.isenabled())
        return fetch(*arguments)

    monkeypatch.setattr(ranges.Contents, "_fetch", noting)
    assert gb.read(server.put(path, "http")) == gb.read(path)
    assert (set(enabled), gc.isenabled()) == ({False}, True)
