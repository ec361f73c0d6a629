"""A `Dataset` that is saved again stays compressed, and no frame of it changes."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.datasets import writer
from garage_batches.store.codecs import JPEG
from tests.store.samples import assert_identical, codecs_of, noisy_pictures, write_shards

pytest.importorskip("simplejpeg")
pytest.importorskip("zstandard")

PICTURES = noisy_pictures()
LOSSY, EXACT, RAW = ["jpeg", None, "zstd"], ["zstd", None, "zstd"], [None] * 3


@pytest.fixture
def lossy(tmp_path):
    return gb.Dataset(
        write_shards(tmp_path / "a", [PICTURES[:1], PICTURES[1:]], compression="jpeg")
    )


@pytest.fixture
def mixed(tmp_path):
    for run, compression in zip(PICTURES, ["jpeg", None, "zstd"], strict=True):
        write_shards(tmp_path / "mixed", [run], compression=compression)
    return gb.Dataset(tmp_path / "mixed")


def test_encoding_these_frames_again_would_change_them(lossy, tmp_path):
    gb.save(lossy[:], tmp_path / "b", compression="jpeg")
    assert gb.load(tmp_path / "b") != lossy[:]


VIEWS = {
    "whole": lambda x: x,
    "selected": lambda x: x.select([2, 0, 2]),
    "relabelled": lambda x: x.select([1, 0]).with_rewards(np.ones(5)).with_episode_infos(a=[1, 2]),
    "other endings": lambda x: x.with_endings(["timeout", "cut", "terminated"]),
    "joined": lambda x: gb.Dataset.concatenate(x.select([2, 1]), x),
}


@pytest.mark.parametrize("compression", [None, "jpeg", {"image": "jpeg"}, {"depth": "zstd"}])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_jpegs_are_copied(lossy, tmp_path, monkeypatch, view, compression):
    monkeypatch.delattr(type(JPEG), "_encode")
    gb.save(view(lossy), tmp_path / "b", compression=compression)
    assert codecs_of(tmp_path / "b") == [LOSSY]
    assert_identical(gb.load(tmp_path / "b"), view(lossy)[:])


def test_a_folder_is_rewritten_from_itself_and_keys_are_left_out(lossy):
    wanted = lossy.select(observations=["image"])[:]
    gb.save(lossy.select(observations=["image"]), lossy.path)
    assert (codecs_of(lossy.path), gb.load(lossy.path)) == ([["jpeg"]], wanted)


def test_jpegs_follow_their_runs_into_smaller_shards(lossy, tmp_path, monkeypatch):
    monkeypatch.setitem(writer.DatasetWriter.__init__.__kwdefaults__, "shard_bytes", 1)
    gb.save(lossy, tmp_path / "b")
    assert (codecs_of(tmp_path / "b"), gb.load(tmp_path / "b")) == ([LOSSY] * 3, lossy[:])


@pytest.mark.parametrize(
    ("compression", "codecs"),
    [("zstd", EXACT), ("none", RAW), ({"depth": "none"}, ["jpeg", None, None])],
)
def test_another_exact_form_can_be_asked_for(lossy, tmp_path, compression, codecs):
    gb.save(lossy, tmp_path / "b", compression=compression)
    assert (codecs_of(tmp_path / "b"), gb.load(tmp_path / "b")) == ([codecs], lossy[:])


def test_each_run_of_a_mixed_folder_keeps_its_own_codec(mixed, tmp_path):
    gb.save(mixed.select([2, 0, 0, 1]), tmp_path / "b")
    assert codecs_of(tmp_path / "b") == [EXACT, LOSSY, RAW]
    assert gb.load(tmp_path / "b") == mixed[[2, 0, 0, 1]]


def test_asking_for_jpeg_encodes_only_the_frames_that_are_not(mixed, tmp_path):
    gb.save(mixed, tmp_path / "b", compression="jpeg")
    gb.save(PICTURES, tmp_path / "once", compression="jpeg")
    assert gb.load(tmp_path / "b") == gb.load(tmp_path / "once")


def test_a_damaged_frame_is_not_given_a_new_checksum(lossy, tmp_path):
    file = next(lossy.path.glob("shard-*/observations.0.bin"))
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)
    with pytest.raises(gb.StorageError, match="checksum"):
        gb.save(lossy, tmp_path / "b")
