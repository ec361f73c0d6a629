"""Frames that are read through the readers are still copied as they are stored."""

import io

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from garage_batches.core.columns import InMemory, stored_forms
from garage_batches.datasets import streaming
from garage_batches.files.containers.images import Images
from garage_batches.store.codecs import Codec
from tests.store.samples import codecs_of, noisy_pictures

pytest.importorskip("simplejpeg")
pytest.importorskip("zstandard")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "WHOLE_BYTES", 0)
    gb.save(noisy_pictures(), tmp_path / "a", compression="jpeg")
    return tmp_path / "a"


@pytest.mark.parametrize("options", [[], ["--compression", "jpeg"], ["--max-episode-length", "9"]])
def test_converting_changes_no_pixel_and_no_codec(source, tmp_path, options):
    assert main(["convert", str(source), str(tmp_path / "b"), *options]) == 0
    assert codecs_of(tmp_path / "b") == [["jpeg", None, "zstd"]]
    for name in ("observations", "last_observations"):
        found, wanted = (getattr(gb.load(path), name) for path in (tmp_path / "b", source))
        np.testing.assert_equal(dict(found), dict(wanted))


def test_converting_decompresses_on_request(source, tmp_path, capsys):
    assert main(["convert", str(source), str(tmp_path / "b"), "--compression", "none"]) == 0
    assert (codecs_of(tmp_path / "b"), capsys.readouterr().err) == ([[None] * 3], "")
    assert gb.read(tmp_path / "b") == gb.read(source)


def test_a_dataset_that_was_opened_with_options_keeps_its_jpegs(source, tmp_path):
    dataset = gb.Dataset(source, unknown_ending="timeout")
    gb.save(dataset, tmp_path / "b", compression="jpeg")
    assert gb.read(tmp_path / "b") == gb.read(source)


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_edits_copy_our_records_and_decode_none(source, tmp_path, monkeypatch, compression):
    dataset = gb.Dataset(source)
    view = gb.Dataset.concatenate(dataset.select([1, 0]).crop(0, 1), gb.Dataset(source))
    with monkeypatch.context() as patch:
        patch.delattr(Codec, "decode_into")
        patch.delattr(Codec, "gives")
        gb.save(view, tmp_path / "b", compression=compression)
    assert codecs_of(tmp_path / "b") == [["jpeg", None, "zstd"]]
    assert gb.load(tmp_path / "b") == view[:]


def test_frames_that_an_edit_changed_are_not_copied(source, tmp_path):
    view = gb.Dataset(source).map(observations=lambda seen: {k: x // 2 for k, x in seen.items()})
    gb.save(view, tmp_path / "b")
    assert gb.load(tmp_path / "b") == view[:]


def test_another_librarys_jpegs_are_offered_and_its_pngs_are_not():
    pillow = pytest.importorskip("PIL.Image")
    files = io.BytesIO(), io.BytesIO()
    for file, format in zip(files, ("JPEG", "PNG"), strict=True):
        pillow.new("RGB", (8, 8), "red").save(file, format)
    encoded = InMemory(np.array([file.getvalue() for file in files], object))
    forms = stored_forms(Images(encoded, "camera", "minari"), np.array([1, 0]))
    assert forms.tolist() == [True, files[0].getvalue()]
