"""Every format, with files that change while they are open, are links, or have been on a Mac."""

import os
import shutil
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.files.pool import POOL
from garage_batches.formats.registry import FORMATS
from garage_batches.testing import assert_batches_equal
from tests.files.changes import change_or_skip
from tests.formats import builders
from tests.formats.files import save_keys
from tests.formats.lerobot_files import lerobot_set

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")

FRAMES = builders.frames(range(7))
RUNS = gb.TrajectoryBatch(
    env_spec=gb.EnvSpec(spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(5)),
    observations=FRAMES[:5],
    last_observations=FRAMES[5:],
    actions=np.arange(5),
    rewards=np.ones(5),
    step_types=np.int8([0, 1, 2, 0, 2]),
    lengths=np.array([3, 2]),
)
ENDS = np.array([0, 0, 1, 0, 1], bool)
APPLE_DOUBLE = b"\0\5\26\7\0\2\0\0Mac OS X        "


def written(format, module):
    def build(folder):
        pytest.importorskip(module)
        gb.write(RUNS, folder / "a", format=format)
        return folder / "a"

    return build


def flat(name, **keys):
    return lambda folder: save_keys(folder / name, actions=np.arange(5), **keys)


def lerobot(version, camera):
    def build(folder):
        pytest.importorskip("pyarrow")
        pytest.importorskip("av" if camera == "video" else "PIL")
        return lerobot_set(folder, version, camera=camera)

    return build


def imitation(folder):
    pa, episodes = pytest.importorskip("pyarrow"), [FRAMES[:4].tolist(), FRAMES[4:].tolist()]
    seen = pa.array(episodes, pa.list_(pa.list_(pa.list_(pa.list_(pa.uint8())))))
    table = pa.table({"obs": seen, "acts": [[0, 1, 2], [3, 4]], "terminal": [True, True]})
    with pa.ipc.new_stream(str(folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    (folder / "state.json").write_text('{"_data_files": [{"filename": "a.arrow"}]}')
    return folder


def episodes(folder):
    for number in range(2):
        (folder / f"episode_{number}").mkdir()
        save_keys(folder / f"episode_{number}/steps.npz", obs=FRAMES[:6], actions=np.arange(5))
    return folder


OUTCOMES = {"rewards": np.ones(5), "terminals": ENDS}
# All have images, which a Dataset leaves in the files.
SETS = builders.BUILDERS | {
    "minari": written("minari", "h5py"),
    "d4rl": written("d4rl", "h5py"),
    "parquet": written("parquet", "pyarrow"),
    "lerobot-2": lerobot("v2.1", "video"),
    "lerobot-3": lerobot("v3.0", "video"),
    "lerobot-images": lerobot("v3.0", "image"),
    "imitation": imitation,
    "ogbench": flat("a.npz", observations=FRAMES[:5], terminals=ENDS),
    "pymarl": lambda folder: (
        save_keys(
            folder / "part_0.h5",
            obs=FRAMES[:6].reshape(2, 3, 8, 8, 3),
            actions=np.ones((2, 3, 2, 1), int),
            filled=np.ones((2, 3, 1)),
            terminated=np.zeros((2, 3, 1)),
        ).parent
    ),
    "d3rlpy": flat("a.h5", observations=FRAMES[:5], episode_terminals=ENDS, **OUTCOMES),
    "table": flat("a.npz", obs=FRAMES[:5], **OUTCOMES),
    "dm_env": flat("a.npz", observation=FRAMES[:5], step_type=[0, 1, 1, 1, 2]),
    "episodes": episodes,
    "sb2": flat(
        "a.npz",
        obs=FRAMES[:5],
        rewards=np.ones(5),
        episode_starts=np.roll(ENDS, 1),
        episode_returns=[3.0, 2.0],
    ),
}


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.fixture(params=SETS)
def data(request, tmp_path):
    """The folder that holds a data set, its path and its format."""
    (folder := tmp_path / "set").mkdir()
    return folder, SETS[request.param](folder), request.param.partition("-")[0]


def test_no_format_is_left_out():
    assert {name.partition("-")[0] for name in SETS} == FORMATS.keys() - {"dataset"}


def test_no_file_stays_open_after_reading_or_closing(data):
    folder, path, format = data
    batch = gb.read(path, format=format)
    with gb.Dataset(path, format=format) as dataset:
        assert dataset[:] == batch
    assert not [x for x in POOL._idle.values() if x.file.path.is_relative_to(folder)]
    shutil.rmtree(folder)  # which Windows would refuse


def rewrite(folder):
    for path in files_of(folder):
        later = path.stat().st_mtime_ns + 10**9
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(later, later))


@pytest.mark.parametrize("change", [lambda folder: folder.rename(f"{folder}2"), rewrite])
def test_files_that_change_under_a_dataset_are_refused(data, change):
    folder, path, format = data
    with gb.Dataset(path, format=format) as dataset:
        assert len(dataset[:]) == len(dataset) > 0
        change_or_skip(change, folder)
        with pytest.raises(gb.StorageError, match=r"is missing|has changed"):
            dataset[:]


@pytest.mark.posix("symbolic links without a privilege")
def test_links_and_a_macs_hidden_files_change_nothing(data, tmp_path):
    folder, path, format = data
    wanted = gb.read(path, format=format)
    for i, entry in enumerate(sorted(folder.rglob("*"), reverse=True)):
        entry.with_name(f"._{entry.name}").write_bytes(APPLE_DOUBLE)
        entry.with_name(".DS_Store").write_bytes(APPLE_DOUBLE)
        entry.symlink_to(entry.rename(tmp_path / str(i)))
    assert_batches_equal(gb.read(path, format=format), wanted)


@pytest.mark.parametrize("name", ["episode_npz", "aloha", "lerobot-2", "lerobot-3"])
def test_suffixes_may_be_in_capitals(tmp_path, name):
    wanted = gb.read(SETS[name](tmp_path))
    for suffix in (".npz", ".hdf5", ".parquet", ".mp4"):
        for path in sorted(tmp_path.rglob(f"*{suffix}"))[::2]:
            path.rename(path.with_suffix(suffix.upper()))
    assert_batches_equal(gb.read(tmp_path), wanted)


def test_a_zip_file_from_a_mac_has_no_extra_arrays(tmp_path):
    wanted = gb.read(path := SETS["table"](tmp_path))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._obs.npy", APPLE_DOUBLE)
    assert_batches_equal(gb.read(path), wanted)


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(("version", "name"), [(2, ".zarray"), (3, "zarr.json")])
def test_a_zarr_array_that_has_lost_its_description_is_refused(tmp_path, version, name, is_zipped):
    path = builders.zarr_store(tmp_path, version)
    (path / "data/img" / name).unlink()
    path = builders.zipped(path) if is_zipped else path
    with pytest.raises(gb.StorageError, match=r"data/img has chunks, but no \.zarray.*columns="):
        gb.read(path)
    states = gb.read(path, columns={"observations": "state"}).observations
    assert states.ravel().tolist() == [0, 1, 2, 10, 11]


@pytest.mark.posix("symbolic links without a privilege")
def test_a_zarr_array_behind_a_broken_link_is_refused(tmp_path):
    path = builders.zarr_store(tmp_path)
    shutil.rmtree(path / "data/img")
    (path / "data/img").symlink_to(tmp_path / "other-disk")
    with pytest.raises(gb.StorageError, match=r"data/img is a link to .*other-disk, which is"):
        gb.read(path)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_our_own_folder_gives_its_old_rows_or_an_error(tmp_path, compression):
    if compression:
        pytest.importorskip("zstandard")
    gb.save(RUNS, tmp_path / "a", compression=compression)
    with gb.Dataset(tmp_path / "a") as rewritten, gb.Dataset(tmp_path / "a") as renamed:
        gb.save(RUNS[1], tmp_path / "a")
        assert rewritten[:] == RUNS
        change_or_skip(lambda path: path.rename(tmp_path / "b"), tmp_path / "a")
        with pytest.raises(gb.StorageError):
            renamed[:]
