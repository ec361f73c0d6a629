import io
import os
import pickle
import re
import sys
import zipfile

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import two_episodes
from tests.formats.files import d4rl, save_keys


def refused(path, words=""):
    with pytest.raises(gb.StorageError, match=f"{re.escape(str(path))}.*{words}"):
        gb.read(path)


def sound(path, **changes):
    return d4rl(path, [0, 1], [1, 2], [1], **changes)


@pytest.fixture(params=["npz", "d4rl", "parquet", "minari"])
def written(request, tmp_path):
    """A file whose last rewards are 1234.5."""
    if request.param == "npz":
        return d4rl(tmp_path / "a.npz", range(9000), range(1, 9001), rewards=np.r_[1:9000, 1234.5])
    pytest.importorskip("pyarrow" if request.param == "parquet" else "h5py")
    batch = two_episodes(rewards=[*np.random.default_rng(0).random(6), 1234.5])
    gb.write(batch, tmp_path / "a", format=request.param)
    return tmp_path / ("a/data/main_data.hdf5" if request.param == "minari" else "a")


def test_a_truncated_file_is_refused(written):
    data = written.read_bytes()
    for size in (0, 4, len(data) // 2, len(data) - 1):
        written.write_bytes(data[:size])
        refused(written)


def test_an_altered_value_is_refused(written):
    data, old = written.read_bytes(), np.float64(1234.5).tobytes()[5:]
    assert old in data
    written.write_bytes(data.replace(old, np.float64(1235.5).tobytes()[5:]))
    refused(written)


def test_what_is_no_data_set_is_named(tmp_path):
    refused(tmp_path / "absent", "does not exist")
    refused(tmp_path, "neither manifest.json nor")
    refused(save_keys(tmp_path / "a.npz", weights=[1]), r"\['weights'\], are those of no known")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([1]))
    refused(tmp_path / "a.pkl", "Pickles are never loaded")
    (tmp_path / "a.h5").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path / "a.h5", "Git LFS pointer")
    if os.name == "posix":
        os.mkfifo(tmp_path / "pipe")
        refused(tmp_path / "pipe", "neither a file nor a folder")


@pytest.mark.parametrize(("rewards", "words"), [(1.0, "one number"), (np.ones((2, 0)), "positive")])
def test_rewards_must_be_a_column(file, rewards, words):
    refused(sound(file, rewards=rewards), words)


def test_a_flag_cannot_be_nan(file):
    keys = {"observations": [0.0], "actions": [0], "rewards": [0], "terminals": [np.nan]}
    refused(save_keys(file, **keys), "terminals has NaN at row 0")


def test_an_npz_header_that_claims_too_much(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(sound(tmp_path / "a.npz", rewards=None), "a") as archive:
        archive.writestr("rewards.npy", header.getvalue() + bytes(16))
    refused(tmp_path / "a.npz", "rewards.npy claims .* but holds 16")


def test_nesting_has_a_limit(file):
    assert gb.read(sound(file, **{"infos" + "/a" * 63: [1, 2]})).env_infos
    refused(sound(file, **{"infos" + "/a" * 70: [1, 2]}), "limit of 64 levels")


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("external link", "links are not followed"),
        ("soft link", "links are not followed"),
        ("virtual", "virtual or external storage"),
        ("external storage", "virtual or external storage"),
        ("unwritten", "the file holds less"),
        ("unwritten chunks", "the file holds less"),
        ("cycle", "in the file twice"),
    ],
)
def test_hdf5_data_must_lie_in_the_file(tmp_path, h5py, how, words):
    other = str(save_keys(tmp_path / "other.h5", x=[7.0, 7.0]))
    with h5py.File(sound(tmp_path / "a.h5"), "a") as file:
        infos = file.create_group("infos")
        if how == "external link":
            infos["x"] = h5py.ExternalLink(other, "x")
        elif how == "soft link":
            file["metadata/door"] = h5py.ExternalLink(other, "/")
            infos["x"] = h5py.SoftLink("/metadata/door/x")
        elif how == "virtual":
            layout = h5py.VirtualLayout((2,), float)
            layout[:] = h5py.VirtualSource(other, "x", (2,))
            infos.create_virtual_dataset("x", layout)
        elif how == "external storage":
            infos.create_dataset("x", (2,), float, external=[(other, 0, 16)])
        elif how == "unwritten":
            infos.create_dataset("x", (2,), float)
        elif how == "unwritten chunks":
            infos.create_dataset("x", (2, 2**40), float, chunks=(1, 8))[0, 0] = 1
        else:
            infos["x"] = infos
    refused(tmp_path / "a.h5", words)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    for module, extra, start in (("h5py", "hdf5", b"\x89HDF"), ("pyarrow", "parquet", b"PAR1")):
        monkeypatch.setitem(sys.modules, module, None)
        (tmp_path / "a").write_bytes(start)
        with pytest.raises(ImportError, match=f"'{extra}' extra"):
            gb.read(tmp_path / "a")
