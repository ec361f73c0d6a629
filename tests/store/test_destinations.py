"""No write hides, replaces or poses as data of another kind."""

import os
import signal

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.store.crashes import EPISODES, finish
from tests.store.samples import pictures


def save_buffer(path):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 100)
    buffer.extend(EPISODES)
    buffer.save(path)


WRITES = {
    "save": lambda path: gb.save(EPISODES, path),
    "transitions": lambda path: gb.save(EPISODES.to_time_steps(), path),
    "append": lambda path: gb.DatasetWriter(path, SCALAR_SPEC, format="dataset").close(),
    "overwrite": lambda path: gb.DatasetWriter(path, SCALAR_SPEC, overwrite=True).close(),
    "buffer": save_buffer,
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_as(format, batch, path):
    for module in {"lerobot": ("pyarrow", "av"), "minari": ("h5py",)}.get(format, ()):
        pytest.importorskip(module)
    if format == "episode_npz":
        np.savez(path / "0.npz", observation=np.ones(3), action=np.ones(3), reward=np.ones(3))
    else:
        gb.write(batch, path, format=format, metadata={"fps": 10})


@pytest.mark.parametrize("format", ["lerobot", "minari", "episode_npz"])
def test_a_folder_in_another_format_is_not_touched(tmp_path, format):
    write_as(format, EPISODES, tmp_path)
    before = files_in(tmp_path)
    for write in WRITES.values():
        with pytest.raises(gb.StorageError, match=f"holds data in the format '{format}'"):
            write(tmp_path)
    assert files_in(tmp_path) == before


def test_files_that_are_no_data_set_are_no_obstacle(tmp_path):
    np.savez(tmp_path / "weights.npz", w=np.ones(3))
    for name in ("metadata.json", "broken.npz", "model.h5", "notes.txt"):
        (tmp_path / name).write_text("{}")
    gb.save(EPISODES, tmp_path)
    assert gb.load(tmp_path) == EPISODES


@each_write
@pytest.mark.parametrize("name", ["a.parquet", "a.HDF5", "a.npz", "a.pkl", "a.zarr"])
def test_the_name_of_another_format_is_refused(tmp_path, write, name):
    with pytest.raises(gb.StorageError, match=r"named like a .* write\(\.\.\., format="):
        write(tmp_path / name)
    assert not os.listdir(tmp_path)


def test_a_folder_of_ours_may_have_any_name(tmp_path):
    gb.save(EPISODES[:2], tmp_path / "lr-0.001")
    folder = (tmp_path / "lr-0.001").rename(tmp_path / "a.parquet")
    with gb.DatasetWriter(folder, SCALAR_SPEC) as writer:
        writer.append(EPISODES[2:])
    assert gb.load(folder) == EPISODES


@pytest.mark.parametrize("name", [name for name in WRITES if name != "buffer"])
def test_a_buffer_and_a_data_set_do_not_replace_each_other(tmp_path, name):
    for first, second in ((WRITES[name], save_buffer), (save_buffer, WRITES[name])):
        first(folder := tmp_path / str(first is save_buffer))
        before = files_in(folder)
        with pytest.raises(gb.StorageError, match="which is not replaced by"):
            second(folder)
        assert files_in(folder) == before
        first(folder)


def test_a_data_set_with_empty_spaces_is_no_buffer(tmp_path):
    nothing = dict.fromkeys(["observations", "last_observations", "actions"], ())
    batch = EPISODES.evolve(env_spec=gb.EnvSpec(spaces.Tuple(()), spaces.Tuple(())), **nothing)
    for _ in range(2):
        gb.save(batch, tmp_path)
    assert gb.load(tmp_path) == batch


def write_and_die(format, batch, folder, moves):
    """Whether a process that may move so many entries into `folder` was killed."""
    if pid := os.fork():
        code = finish(pid)
        assert code in (0, -signal.SIGKILL)
        return bool(code)
    replace = os.replace

    def replace_or_die(source, target):
        if os.path.dirname(target) == str(folder) and len(os.listdir(folder)) > moves:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    try:
        os.replace = replace_or_die
        write_as(format, batch, folder)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("format", "entries"), [("lerobot", 3), ("minari", 1)])
@pytest.mark.posix("fork")
def test_a_kill_while_an_empty_folder_is_filled_leaves_nothing_readable(tmp_path, format, entries):
    batch = pictures(shape=(64, 64, 3))
    write_as(format, batch, tmp_path / "whole")
    assert len(os.listdir(tmp_path / "whole")) == entries
    for moves in range(entries + 1):
        (folder := tmp_path / str(moves)).mkdir()
        assert write_and_die(format, batch, folder, moves) == (moves < entries)
        if moves < entries:
            with pytest.raises(gb.StorageError):
                gb.read(folder)
    assert gb.read(folder) == gb.read(tmp_path / "whole")
