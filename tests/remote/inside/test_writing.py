"""Writing at a URL: whole or not at all, with one writer, whatever the network does."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import os
import pickle
import subprocess
import sys
import threading
import time
import uuid

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from garage_batches.files.remote import leases, requests, uploads
from tests.remote.faulty_proxy import FaultyProxy
from tests.store.crashes import EPISODES
from tests.store.samples import assert_identical, everything, pictures

OLD, NEW = EPISODES[:2], EPISODES[2:]
slow = pytest.mark.slow


@pytest.fixture(params=["memory", *(pytest.param(x, marks=slow) for x in ("s3", "local"))])
def url(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").url()
    return f"local://{tmp_path}/data" if request.param == "local" else f"memory://{uuid.uuid4()}/a"


@pytest.fixture
def proxy(s3):
    with contextlib.closing(FaultyProxy(s3.endpoint)) as proxy:
        yield proxy


def shards_at(s3, url):
    return {name.split("/")[-2] for name in s3.fs.find(url) if "/shard-" in name}


def once_each(fault, methods=("PUT", "POST", "DELETE")):
    """Spoil so many attempts at each request that the S3 client's own retries do not suffice."""
    counts = {}

    def choose(method, path):
        counts[method, path] = counts.get((method, path), 0) + 1
        return fault if method in methods and counts[method, path] <= 2 else None

    return choose


def test_a_batch_of_any_type_comes_back(url):
    for batch in (everything(), OLD.to_time_steps()):
        gb.save(batch, url, metadata={"fps": 5})
        assert_identical(gb.load(url), batch)


def test_a_writer_continues_a_folder_and_readers_keep_their_runs(url):
    with gb.DatasetWriter(url, OLD.env_spec) as writer:
        assert len(gb.Dataset(url)) == 0
        writer.append(OLD)
    early = gb.Dataset(url)
    with gb.DatasetWriter(url, OLD.env_spec) as writer:
        assert len(writer) == 2
        writer.append(NEW)
    assert gb.load(url) == EPISODES
    assert pickle.loads(pickle.dumps(early))[:] == early[:] == OLD


@slow
def test_a_folder_is_saved_over_itself(s3):
    gb.save(pictures(), url := s3.url(), compression="zstd")
    first, old = shards_at(s3, url), gb.Dataset(url, cache=False)
    gb.save(gb.Dataset(url).select([2, 0]), url)
    assert (gb.load(url), old[:]) == (pictures()[[2, 0]], pictures())
    gb.save(OLD, url)
    assert len(shards_at(s3, url) - first) == len(shards_at(s3, url)) == 2


def test_values_are_compared_with_those_that_were_just_uploaded(url):
    def run(value):
        return EPISODES[0].evolve(env_infos={"n": np.full(2, value)})

    with gb.DatasetWriter(url, OLD.env_spec) as writer:
        writer.append(run(2**62 + 1))
        writer.flush()
        with pytest.raises(gb.BatchError, match="does not join"):
            writer.append(run(0.5))


@pytest.fixture
def impatient(monkeypatch):
    """Any lease that is found is taken for that of a writer that was killed."""
    monkeypatch.setattr(leases, "ABANDONED_SECONDS", 0)
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 1000)
    monkeypatch.setattr(leases, "_LOOKS", 100_000)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_writer_is_refused_before_it_takes_any_runs(url, overwrite, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.05)
    with gb.DatasetWriter(url, OLD.env_spec, overwrite=overwrite, shard_bytes=1) as first:
        first.append(OLD)
        for write in (lambda: gb.DatasetWriter(url, OLD.env_spec), lambda: gb.save(NEW, url)):
            with pytest.raises(gb.StorageError, match="is in use by another writer"):
                write()
    with gb.DatasetWriter(url, OLD.env_spec) as third:
        third.append(NEW)
    assert gb.load(url) == EPISODES


def test_writers_that_start_together_lose_nothing(url, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.2)
    put = uploads._Writer.put

    async def slow_put(*arguments):  # so that all would compare before any has put
        await asyncio.sleep(0.05)
        await put(*arguments)

    monkeypatch.setattr(uploads._Writer, "put", slow_put)
    gb.save(EPISODES[0], url)
    together = threading.Barrier(3)

    def append(number):
        together.wait()
        while True:
            try:
                writer = gb.DatasetWriter(url, OLD.env_spec)
            except gb.StorageError as error:
                if "in use by another writer" not in str(error):
                    raise
            else:
                writer.append(EPISODES[number])
                return writer.close()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(append, [1, 2, 3]))
    stored = list(gb.Dataset(url))
    assert [stored.count(EPISODES[number]) for number in range(5)] == [1, 1, 1, 1, 0]


def test_a_writer_that_lost_its_lease_does_not_overwrite(url, impatient):
    first = gb.DatasetWriter(url, OLD.env_spec)
    first.append(NEW)
    gb.save(OLD, url)
    with pytest.raises(gb.StorageError, match="Another writer has changed"):
        first.close()
    assert gb.load(url) == OLD


def test_a_writer_that_is_open_when_the_program_ends_is_flushed(tmp_path):
    url = f"local://{tmp_path}/data"
    code = (
        "import garage_batches as gb; from tests.store.crashes import EPISODES; "
        f"writer = gb.DatasetWriter({url!r}, EPISODES.env_spec); writer.append(EPISODES)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.stderr, gb.load(url)) == ("", EPISODES)
    assert not list((tmp_path / "data" / leases.FOLDER).iterdir())


def test_a_writer_may_be_collected_in_the_thread_of_requests():
    writers = [gb.DatasetWriter(url := f"memory://{uuid.uuid4()}/a", OLD.env_spec)]
    writers[0].append(OLD)

    async def drop():
        writers.clear()

    requests.start(drop()).result(30)
    with gb.DatasetWriter(url, OLD.env_spec) as writer:  # which waits for the lease
        assert len(writer) == 2


@pytest.mark.parametrize("exists", [pytest.param(False, marks=slow), True])
def test_a_writer_that_commits_at_the_last_moment_is_not_overwritten(s3, proxy, exists, impatient):
    url = s3.url()
    if exists:
        gb.save(EPISODES[0], url)

    def get_in_first(method, path):
        if method == "PUT" and path.endswith("manifest.json"):
            proxy.fault = lambda *_: None
            gb.save(OLD, url)

    proxy.fault = get_in_first
    with pytest.raises(gb.StorageError, match="Another writer"):
        gb.save(NEW, url, storage_options=proxy.options)
    assert gb.load(url) == OLD


@slow
def test_a_reader_that_opens_during_a_commit_gets_the_new_data(s3, proxy):
    gb.save(OLD, url := s3.url())

    def get_in_first(method, path):
        if method == "GET" and path.endswith("manifest.json"):
            proxy.fault = lambda *_: None
            gb.save(NEW, url)

    proxy.fault = get_in_first
    assert gb.Dataset(url, storage_options=proxy.options)[:] == NEW


@pytest.mark.parametrize("fault", [503, *(pytest.param(x, marks=slow) for x in ("drop", "lose"))])
def test_passing_faults_are_outlasted(s3, proxy, fault):
    proxy.fault = once_each(fault)
    gb.save(OLD, url := s3.url(), storage_options=proxy.options)
    assert gb.load(url) == OLD


@slow
@pytest.mark.parametrize("fault", [500, "drop", "stall"])
@pytest.mark.parametrize("at", ["rewards.0.npy", "manifest.json"])
def test_a_lasting_fault_is_an_error_and_the_flush_can_be_repeated(
    s3, proxy, fault, at, monkeypatch
):
    monkeypatch.setattr(requests, "ATTEMPT_SECONDS", 1)
    gb.save(OLD, url := s3.url())
    writer = gb.DatasetWriter(url, OLD.env_spec, storage_options=proxy.options)
    writer.append(NEW)
    proxy.fault = lambda method, path: fault if method == "PUT" and path.endswith(at) else None
    start = time.monotonic()
    with pytest.raises(gb.StorageError, match="Cannot write s3://moto/"):
        writer.close()
    assert time.monotonic() - start < 30
    assert gb.load(url) == OLD
    proxy.fault = lambda *_: None
    writer.close()
    assert gb.load(url) == EPISODES


@slow
def test_a_commit_that_was_made_but_not_confirmed_is_built_on(s3, proxy):
    url, faults = s3.url(), itertools.chain(["lose"], itertools.repeat(403))
    with gb.DatasetWriter(url, OLD.env_spec, storage_options=proxy.options) as writer:
        writer.append(OLD)
        proxy.fault = lambda verb, x: next(faults) if (verb, x[-4:]) == ("PUT", "json") else None
        with pytest.raises(gb.StorageError, match="Cannot write"):
            writer.flush()
        proxy.fault = lambda *_: None
        writer.append(NEW)
    assert gb.load(url) == EPISODES


def killed(proxy, at, code):
    """Run code in a process that is killed while it puts a file whose name ends with `at`."""
    reached = threading.Event()

    def stall(method, path):
        if method == "PUT" and path.endswith(at):
            reached.set()
            return "stall"
        return None

    proxy.fault = stall
    code = f"import garage_batches as gb; from tests.store.crashes import EPISODES; {code}"
    env = os.environ | {"AWS_ENDPOINT_URL": proxy.options["endpoint_url"]}
    with subprocess.Popen([sys.executable, "-c", code], env=env) as process:
        assert reached.wait(120)
        process.kill()


@slow
@pytest.mark.parametrize("at", ["rewards.0.npy", "manifest.json"])
def test_a_kill_leaves_the_old_data_and_the_next_writer_clears_up(s3, proxy, at, impatient):
    gb.save(OLD, url := s3.url())
    killed(proxy, at, f"gb.save(EPISODES, {url!r})")
    assert gb.load(url) == OLD
    time.sleep(0.5)  # for the puts that were under way
    with gb.DatasetWriter(url, OLD.env_spec) as writer:
        writer.append(NEW)
    assert (gb.load(url), len(shards_at(s3, url))) == (EPISODES, 2)


@slow
def test_a_kill_in_the_first_save_does_not_keep_out_the_next_writer(s3, proxy, impatient):
    killed(proxy, "manifest.json", f"gb.save(EPISODES, {(url := s3.url())!r})")
    with pytest.raises(gb.StorageError, match=r"manifest\.json"):
        gb.Dataset(url)
    with gb.DatasetWriter(url, OLD.env_spec) as writer:
        writer.append(OLD)
    assert (gb.load(url), len(shards_at(s3, url))) == (OLD, 2)  # with the first, empty one


@slow
def test_an_export_that_was_killed_is_neither_read_nor_added_to(s3, proxy):
    url = s3.url()
    killed(proxy, "info.json", f"gb.write(EPISODES, {url!r}, format='lerobot', metadata={FPS})")
    for use in (gb.Dataset, gb.read, lambda x: gb.save(OLD, x), lambda x: export(x, "minari")):
        with pytest.raises(gb.StorageError, match="its upload was cut off"):
            use(url)


FPS = {"fps": 10}


def export(url, format, **options):
    gb.write(EPISODES, url, format=format, metadata=FPS, **options)


@pytest.mark.parametrize(
    "format", ["parquet", "minari", *(pytest.param(x, marks=slow) for x in ("d4rl", "lerobot"))]
)
def test_every_export_is_read_as_a_local_one(url, tmp_path, format):
    suffix = {"parquet": ".parquet", "d4rl": ".hdf5"}.get(format, "-v0")
    for path in (url + suffix, tmp_path / f"local{suffix}"):
        export(path, format)
    assert gb.read(url + suffix) == gb.read(path)


@slow
def test_an_export_replaces_a_file_but_no_folder(s3):
    gb.write(OLD, file := s3.url("a.parquet"), format="parquet")
    export(file, "parquet")
    assert len(gb.Dataset(file)) == 5
    with pytest.raises(gb.StorageError, match="exists already"):
        export(folder := file.rpartition("/")[0], "minari")
    with pytest.raises(gb.StorageError, match="is not a file"):
        export(folder, "parquet")
    export(folder := s3.url("a-v0"), "minari")
    with pytest.raises(gb.StorageError, match="'minari', which ours would hide"):
        gb.save(OLD, folder)


def test_an_export_that_fails_leaves_nothing(s3, proxy):
    proxy.fault = lambda method, path: 403 if method == "PUT" and "metadata.json" in path else None
    with pytest.raises(gb.StorageError, match="Cannot write"):
        export(url := s3.url("a-v0"), "minari", storage_options=proxy.options)
    assert s3.fs.find(url) == []


@slow
def test_two_exports_do_not_mix(s3, proxy):
    url, refusals = s3.url("a-v0"), []

    def try_too(method, path):
        if method == "PUT" and path.endswith("hdf5"):
            with pytest.raises(gb.StorageError, match="by another writer") as refusal:
                gb.write(OLD, url, format="minari")
            refusals.append(refusal)

    proxy.fault = try_too
    export(url, "minari", storage_options=proxy.options)
    assert (len(refusals), len(gb.Dataset(url))) == (1, 5)


@slow
def test_a_large_file_goes_in_parts_of_which_only_a_failed_one_is_repeated(s3, proxy, tmp_path):
    (file := tmp_path / "a").write_bytes(data := os.urandom(2 * uploads.PART_BYTES + 5))
    target = gb.files.paths.locate(url := s3.url(), proxy.options)
    second = once_each(500)
    proxy.fault = lambda method, path: second(method, path) if "partNumber=2" in path else None
    uploads.upload({target: file})
    assert s3.fs.cat_file(url) == data
    assert sum(method == "PUT" for method, _ in proxy.log) == 5
    proxy.fault = lambda method, path: 403 if "partNumber=2" in path else None
    with pytest.raises(gb.StorageError, match="Cannot write"):
        uploads.upload({target: file})
    assert (s3.fs.cat_file(url) == data, s3.fs.list_multipart_uploads("moto")) == (True, [])


@slow
def test_a_buffer_is_saved_and_loaded(s3, proxy):
    buffer, options = gb.TrajectoryBuffer(OLD.env_spec, 50), {"storage_options": proxy.options}
    buffer.extend(EPISODES)
    buffer.save(url := s3.url(), **options)
    assert gb.TrajectoryBuffer.load(url, **options).to_trajectories() == buffer.to_trajectories()
    assert {method for method, _ in proxy.log} >= {"PUT", "GET"}
    with pytest.raises(gb.StorageError, match="holds a saved TrajectoryBuffer"):
        gb.save(OLD, url)


@slow
def test_steps_are_recorded_as_they_come(s3):
    run = pictures()[0]
    with gb.DatasetWriter(url := s3.url(), run.env_spec, compression="zstd") as writer:
        steps = run.to_time_steps()
        writer.start({key: x[0] for key, x in steps.observations.items()})
        for i in range(2):
            seen = {key: x[i] for key, x in steps.next_observations.items()}
            writer.add(steps.actions[i], seen, steps.rewards[i], i == 1, False)
    assert np.array_equal(gb.load(url).observations["image"], run.observations["image"])


@slow
def test_the_commands_outputs(s3, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours, flat, picture = s3.url(), s3.url("a.parquet"), s3.url("a.png")
    assert main(["collect", "CartPole-v1", "--out", ours, "--episodes", "2", "--seed", "0"]) == 0
    assert main(["collect", "CartPole-v1", "--out", flat, "--episodes", "2", "--seed", "0"]) == 0
    assert main(["convert", flat, copy := s3.url()]) == 0
    assert np.array_equal(gb.load(copy).observations, gb.load(ours).observations)
    assert main(["convert", flat, copy]) != 0
    assert "exists already" in capsys.readouterr().err
    assert main(["info", ours, "--plot", picture]) == 0
    assert s3.fs.cat_file(picture).startswith(b"\x89PNG")
    assert main(["show", ours, "--out", picture := s3.url("b.png")]) == 0
    assert s3.fs.cat_file(picture).startswith(b"\x89PNG")
    assert not list(tmp_path.iterdir())


@slow
def test_the_commands_options_go_to_the_destination_unless_they_are_for_the_source(
    s3, proxy, server, tmp_path
):
    gb.save(OLD, tmp_path / "a")
    server.token, on_hub = "hub-token", server.put(tmp_path / "a", "hf")
    for source, options in ((on_hub, {"token": server.token}), (tmp_path / "a", proxy.options)):
        assert proxy.log == []
        assert (
            main(
                ["convert", str(source), url := s3.url(), "--storage-options", json.dumps(options)]
            )
            == 0
        )
        assert gb.read(url) == OLD.to_trajectories()
    assert any(method == "PUT" for method, _ in proxy.log)


def test_lerobot_is_not_recorded_at_a_url(s3):
    with pytest.raises(gb.StorageError, match="Record in a local folder"):
        gb.DatasetWriter(s3.url(), OLD.env_spec, format="lerobot", metadata=FPS)


@slow
def test_batches_are_streamed(url):
    gb.save(iter([OLD, NEW]), url)
    gb.write(iter([OLD, NEW]), f"{url}.parquet", format="parquet")
    assert gb.read(f"{url}.parquet") == gb.load(url).to_trajectories() == EPISODES.to_trajectories()


@pytest.mark.parametrize("scheme", ["http", "hf"])
def test_a_place_that_is_only_read_is_refused_at_once(server, scheme):
    url = f"{server.endpoint}/bucket/a" if scheme == "http" else "hf://datasets/owner/name"
    buffer = gb.TrajectoryBuffer(OLD.env_spec, 50)
    writes = (buffer.save, lambda x: gb.DatasetWriter(x, OLD.env_spec), lambda x: export(x, "d4rl"))
    for write in (*writes, lambda x: gb.save(OLD, x)):
        with pytest.raises(gb.StorageError, match="Write to a local path, and upload that"):
            write(url)
    assert server.log == []


@slow
def test_a_missing_bucket_is_named_and_no_secret_is(s3):
    options = {"key": "some-key", "secret": "some-secret"}
    with pytest.raises(gb.StorageError, match=r"Cannot write s3://absent/a.*bucket does not exist"):
        gb.save(OLD, "s3://absent/a", storage_options=options)
    gb.save(OLD, url := s3.url(), storage_options=options)
    assert "some-" not in json.dumps(s3.fs.cat_file(f"{url}/manifest.json").decode())
