"""`read`, `Dataset`, the samplers and the command, at URLs."""

import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import garage_batches as gb
from benchmarks.harness import episode_arguments
from garage_batches import cli
from garage_batches.files.remote.ranges import MEMORY
from garage_batches.testing import assert_batches_equal
from tests.files.test_every_format import RUNS, SETS
from tests.formats import builders
from tests.formats.files import save_keys
from tests.formats.lerobot_files import CAMERA, edit_info, lerobot_set, video_file
from tests.marks import slow
from tests.remote.servers import PAGE

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")


def saved(compression):
    def build(folder):
        gb.save(RUNS, folder / "a", compression=compression)
        return folder / "a"

    return build


BUILDERS = SETS | {"dataset": saved(None), "dataset-zstd": saved("zstd")}
NEED_NO_LIST = ("minari", "dataset")
QUICK = {("lerobot-3", "hf"), ("minari", "http"), ("zarr-3", "s3"), ("dataset-zstd", "http")}
CASES = [
    pytest.param(name, scheme, marks=[pytest.mark.slow] * ((name, scheme) not in QUICK))
    for name in BUILDERS
    for scheme in ("http", "hf", "s3", "moto")
]


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_every_format_gives_what_its_local_copy_gives(name, scheme, tmp_path, server, request):
    (folder := tmp_path / "a set").mkdir()
    path, format = BUILDERS[name](folder), name.partition("-")[0]
    if scheme == "moto":
        url = request.getfixturevalue("s3").put(folder)
        url, options = f"{url}/{path.relative_to(folder)}".removesuffix("/."), None
    else:
        options = server.options(url := server.put(path, scheme))
    how = {"format": format} if format in ("ogbench", "table") else {}
    if scheme == "http" and path.is_dir() and format not in NEED_NO_LIST:
        with pytest.raises(gb.StorageError, match="a web server gives no"):
            gb.read(url, **how)
        return
    assert_batches_equal(gb.read(url, storage_options=options, **how), gb.read(path, **how))
    with (
        gb.Dataset(url, storage_options=options, **how) as remote,
        gb.Dataset(path, **how) as local,
    ):
        assert (remote.metadata, str(remote.path)) == (local.metadata, url)
        assert_batches_equal(pickle.loads(pickle.dumps(remote))[::-1], local[::-1])
        draws = (gb.TransitionSampler(x, seed=0).sample(8) for x in (remote, local))
        assert_batches_equal(*draws)


def real_sets(folder):
    """Each data set under a folder, with what reading it gives."""
    for path in sorted(folder.iterdir()):
        try:
            yield path, gb.read(path, on_invalid="skip")
        except gb.StorageError:
            yield from real_sets(path) if path.is_dir() and path.name[0] != "." else ()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::garage_batches.BoundsWarning")
def test_real_sets_give_what_their_local_copies_give(real_data, server):
    for path, local in real_sets(real_data):
        assert gb.read(server.put(path, "hf"), on_invalid="skip") == local, path


@pytest.fixture(scope="module")
def noise():
    """64 rows of 24 kB that no codec shrinks."""
    return np.random.default_rng(0).integers(0, 256, (64, 64, 128, 3), np.uint8)


def filmed(folder, frames):
    from garage_batches.files.containers.video_encoder import LOSSLESS, Encoder

    lerobot_set(folder, lengths=[16] * 4, camera=None)
    cameras = CAMERA, f"{CAMERA}2"
    for camera in cameras:
        for number, part in enumerate(np.split(frames, 2)):
            path = folder / str(video_file(folder, number).relative_to(folder)).replace(
                CAMERA, camera
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            encoder = Encoder(path, frames.shape[1:3], 10, LOSSLESS)
            encoder.add(part)
            encoder.close()
    edit_info(folder, lambda x: x["features"].update({c: {"dtype": "video"} for c in cameras}))
    return folder


def flat(path, frames, **options):
    keys = {"observations": frames, "actions": np.arange(64), "rewards": np.ones(64)}
    path = save_keys(path, terminals=np.arange(64) % 16 == 15, **keys)
    if options:
        with pytest.importorskip("h5py").File(path, "a") as file:
            del file["observations"]
            file.create_dataset("observations", data=frames, **options)
    return path


def compressed(folder, frames):
    gb.save(gb.read(flat(folder / "a.npz", frames)), folder / "a", compression="zstd")
    return folder / "a"


LARGE = {
    "video": filmed,
    "hdf5": lambda folder, x: flat(folder / "a.h5", x),
    "chunked hdf5": lambda folder, x: flat(folder / "a.h5", x, chunks=(1, 32, 128, 3)),
    "npz": lambda folder, x: flat(folder / "a.npz", x),
    "zstd": compressed,
}
SAMPLERS = {
    "transitions": lambda x: gb.TransitionSampler(x, seed=1),
    "windows": lambda x: gb.WindowSampler(
        x, offsets={"observations": [-1, 0], "actions": [0]}, seed=1
    ),
}


@pytest.mark.parametrize("sampler", ["transitions", *slow("windows")])
@pytest.mark.parametrize("name", LARGE)
def test_a_draw_fetches_only_its_rows_and_all_at_once(name, sampler, noise, tmp_path, server):
    path = LARGE[name](tmp_path, noise)
    remote, local = (SAMPLERS[sampler](gb.Dataset(x)) for x in (server.put(path, "hf"), path))
    assert remote.sample(4) == local.sample(4)
    size = sum(x.stat().st_size for x in ([path] if path.is_file() else path.rglob("*")))
    server.reset()
    server.latency = 0.3
    assert remote.sample(4) == local.sample(4)
    assert 0 < server.sent() < size / 3
    assert server.most_at_once == server.count("data")


OTHER_DRAWS = {
    "episodes": lambda x: gb.EpisodeSampler(x, seed=0),
    "segments": lambda x: gb.SegmentSampler(x, 10, seed=0),
    "sums": lambda x: gb.TransitionSampler(x, n_steps=3, gamma=0.9, seed=0),
    "stacks": lambda x: gb.TransitionSampler(x, frames=gb.FrameStack(3), seed=0),
    "padded": lambda x: gb.WindowSampler(x, 20, padding="zero", seed=0),
    "views": lambda x: gb.TransitionSampler(gb.Dataset.concatenate(x.select([3, 0]), x), seed=0),
    "mixture": lambda x: gb.Mixture(
        [gb.TransitionSampler(x.select(i)) for i in (0, 2)], [1, 1], seed=0
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("draw", OTHER_DRAWS)
@pytest.mark.parametrize("name", ["chunked hdf5", "zstd"])
def test_every_sampler_draws_what_it_does_from_a_local_copy(name, draw, noise, tmp_path, server):
    path = LARGE[name](tmp_path, noise)
    datasets = (gb.Dataset(x, unknown_ending="cut") for x in (server.put(path, "http"), path))
    assert_batches_equal(*(OTHER_DRAWS[draw](x).sample(4) for x in datasets))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [500, "cut"])
@pytest.mark.parametrize("name", [*LARGE, "parquet", "lerobot-images", "zarr-3", "rlds"])
def test_a_dataset_outlives_an_outage(name, fault, noise, tmp_path, server, capfd):
    path = LARGE[name](tmp_path, noise) if name in LARGE else SETS[name](tmp_path)
    remote, local = gb.Dataset(server.put(path, "hf"), cache=False), gb.Dataset(path)
    MEMORY.clear()
    server.faults = [fault] * 10_000
    with pytest.raises(gb.StorageError, match="Cannot read hf://"):
        remote[:]
    server.faults = []
    time.sleep(0.2)  # for the last attempts of the requests that were not waited for
    assert (remote[:], capfd.readouterr().err) == (local[:], "")


def test_a_second_opening_fetches_no_data_unless_there_is_no_cache(tmp_path, server):
    url = server.put(path := lerobot_set(tmp_path), "hf")
    for cache, fetches in [(tmp_path / ".c", True), (tmp_path / ".c", False), (False, True)]:
        MEMORY.clear()
        server.reset()
        assert gb.read(url, cache=cache) == gb.read(path)
        assert bool(server.count("data")) == fetches


def test_the_hubs_revision_is_held_even_by_a_pickle(tmp_path, server):
    old, new = lerobot_set(tmp_path / "old"), lerobot_set(tmp_path / "new", lengths=[2, 2])
    url = server.commit("held", old)
    dataset, first = gb.Dataset(url, cache=False), server.commits["held"]
    server.commit("held", new)
    MEMORY.clear()
    for opened in (dataset, pickle.loads(pickle.dumps(dataset)), gb.Dataset(f"{url}@{first}")):
        assert opened[:] == gb.read(old)
    assert gb.read(url) == gb.read(dataset.path) == gb.read(new)


def test_the_hub_is_asked_once_for_a_file_and_again_when_its_link_expires(noise, tmp_path, server):
    path = flat(tmp_path / "a.npz", noise)
    remote, local = (
        gb.TransitionSampler(gb.Dataset(x), seed=0) for x in (server.put(path, "hf"), path)
    )
    assert (remote.sample(4), server.count("resolve")) == (local.sample(4), 1)
    server.lease += 1
    assert (remote.sample(8), server.count("resolve")) == (local.sample(8), 2)


@pytest.mark.slow
def test_the_hubs_own_client_understands_our_server(tmp_path, server):
    api = pytest.importorskip("huggingface_hub").HfApi(server.endpoint)
    server.commit("own", folder := lerobot_set(tmp_path, lengths=[2] * PAGE))
    sha = api.dataset_info("owner/own", revision="main", expand=["sha"]).sha
    how = {"repo_type": "dataset", "revision": sha}
    listed = [entry.path for entry in api.list_repo_tree("owner/own", recursive=True, **how)]
    assert listed == [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*"))]
    (entry,) = api.get_paths_info("owner/own", "meta/info.json", **how)
    assert entry.size == (folder / "meta/info.json").stat().st_size


def test_a_file_in_an_archive_at_a_url_is_read(tmp_path, server):
    path = lerobot_set(tmp_path / "set")
    shutil.make_archive(tmp_path / "all", "zip", tmp_path, "set")
    assert gb.read(f"zip://set::{server.put(tmp_path / 'all.zip', 'http')}") == gb.read(path)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("scheme", ["hf", "s3"])
@pytest.mark.parametrize("method", ["fork", *slow("spawn")])
def test_workers_share_the_cache_and_leave_their_parent_connected(
    method, scheme, noise, tmp_path, server
):
    url = server.put(path := flat(tmp_path / "a.h5", noise), scheme)
    remote, local = gb.Dataset(url, storage_options=server.options(url)), gb.Dataset(path)
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=_compare, args=(remote, local, run)) for run in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0]
    server.reset()
    assert (remote[0], server.count("data")) == (local[0], 0)
    assert (remote[3], server.count("data") > 0) == (local[3], True)


def _compare(remote, local, run):
    assert remote[run] == local[run]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_torch_loader_gives_the_local_batches(method, noise, tmp_path, server, torch):
    from garage_batches.torch import BatchDataset

    def batches(path):
        source = BatchDataset(gb.TransitionSampler(gb.Dataset(path), seed=0), 8)
        how = {"num_workers": 2, "multiprocessing_context": method}
        return [
            x
            for _, x in zip(
                range(4), torch.utils.data.DataLoader(source, None, **how), strict=False
            )
        ]

    path = filmed(tmp_path, noise)
    assert batches(server.put(path, "hf")) == batches(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["d4rl", "parquet", "lerobot-3", "zarr-3"])
def test_a_program_that_leaves_a_dataset_open_ends_quietly(name, tmp_path, server):
    url = server.put(SETS[name](tmp_path), "s3")
    opening = f"gb.Dataset({url!r}, storage_options={server.options(url)})"
    code = f"import garage_batches as gb; x = {opening}; x[0]"
    done = subprocess.run([sys.executable, "-Wignore", "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_command_takes_a_url(tmp_path, server, capsys):
    url = server.put(path := builders.BUILDERS["robomimic"](tmp_path), "s3")
    options = ["--storage-options", json.dumps(server.options(url)), "--no-cache"]
    reports = []
    for source in ([url, *options], [str(path)]):
        assert cli.main(["info", *source, "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1] | {"path": url}
    assert cli.main(["show", url, *options, "--out", str(tmp_path / "a.png")]) == 0
    assert cli.main(["convert", url, *options, str(tmp_path / "copy")]) == 0
    assert gb.load(tmp_path / "copy") == gb.read(path)


@pytest.mark.slow
def test_small_episodes_in_one_file_do_not_take_a_request_each(tmp_path, server):
    gb.write(gb.EpisodeBatch(**episode_arguments([1000] * 100)), tmp_path / "a", format="minari")
    assert gb.read(server.put(tmp_path / "a", "hf")) == gb.read(tmp_path / "a")
    assert server.count("data") < 100
