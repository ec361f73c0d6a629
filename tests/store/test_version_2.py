"""Folders that version 2 wrote must be read by every later release. Never write them again."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import MID, TERMINAL, TIMEOUT, runs
from tests.store.samples import (
    assert_identical,
    manifest_of,
    pictures,
    rewrite_manifest,
    write_shards,
)

KEPT = Path(__file__).with_name("version_2")
METADATA = {"fps": 10, "episode_seeds": [4, None, 6]}


def contents():
    """What the folders were made from. In "zstd" the last episode is not compressed."""
    marked = {"last_observation_missing": np.array([True, False])}
    return {
        "zstd": pictures(),
        "jpeg": pictures([2]),
        "text": runs(
            [[1, 2, 2], [5, 6]],
            [TIMEOUT, TERMINAL],
            env_infos={"said": np.array([["a\0", b"\xff"], ["", 0], ["é", b""]], object)},
            agent_infos={"plan": np.array(["go", "x" * 9000, "stop"])},
            episode_infos=marked,
        ),
    }


@pytest.mark.parametrize("name", ["zstd", "text"])
def test_exact_folders_are_read_and_continued(name, tmp_path):
    if name == "zstd":
        pytest.importorskip("zstandard")
    batch = contents()[name]
    assert_identical(gb.load(KEPT / name), batch)
    assert_identical(gb.Dataset(KEPT / name)[:], batch)
    folder = write_shards(shutil.copytree(KEPT / name, tmp_path / name), [batch[1]])
    assert (gb.load(folder), manifest_of(folder)["version"]) == (
        batch.concatenate(batch, batch[1]),
        3,
    )


def test_jpeg_and_metadata_are_read():
    pytest.importorskip("simplejpeg")
    dataset = gb.Dataset(KEPT / "jpeg")
    errors = dataset[0].observations["image"].astype(int) - pictures([2]).observations["image"]
    assert np.abs(errors).max() <= 3
    assert gb.Dataset(KEPT / "zstd").metadata == METADATA


def test_json_zlib_numpy_and_zstandard_are_enough_to_read_it():
    decompress = pytest.importorskip("zstandard").decompress

    def payloads(name, leaf):
        folder = KEPT / name / manifest_of(KEPT / name)["shards"][0]["name"]
        data = (folder / f"{leaf}.bin").read_bytes()
        for number, (start, stop) in enumerate(np.load(folder / f"{leaf}.npy").reshape(-1, 2)):
            payload, checksum = data[start : stop - 4], data[stop - 4 : stop]
            assert zlib.crc32(payload, number) == int.from_bytes(checksum, "little")
            yield payload

    frames = b"".join(map(decompress, payloads("zstd", "observations.0")))
    assert frames == pictures()[:2].observations["image"].tobytes()
    wanted = [b"sa\0", b"b\xff", b"s", b"0", b"s\xc3\xa9", b"b"]
    assert list(payloads("text", "env_infos.0")) == wanted


@pytest.mark.parametrize(
    ("ending", "missing", "left"),
    [(TERMINAL, True, 6), (TIMEOUT, False, 6), (TIMEOUT, True, 5), (MID, True, 5)],
)
def test_a_missing_bootstrap_is_stored(tmp_path, ending, missing, left):
    def run(ending, missing):
        infos = {"last_observation_missing": np.array([missing])}
        return runs([[1, 2, 2]], [ending], episode_infos=infos)

    for batch in (run(TERMINAL, False), run(ending, missing), run(TERMINAL, False)):
        write_shards(tmp_path, [batch])
    assert len(gb.TransitionSampler(gb.Dataset(tmp_path))) == left


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x, _: x.update(version=1), "which version 1 lacks"),
        (lambda x, _: x["shards"][0].pop("bytes"), "not those of its layout's record files"),
        (lambda _, plan: plan.update(codec="pickle"), "'pickle' is missing or unknown"),
        (lambda _, plan: plan.update(codec="zstd"), "cannot have the codec zstd"),
        (lambda _, plan: plan.update(dtype="<U100000000"), "cannot have the codec text"),
        (lambda _, plan: plan.update(dtype="<U4"), "row 1 is longer than <U4 holds"),
    ],
)
def test_a_wrong_manifest_under_a_right_checksum(tmp_path, edit, message):
    folder = shutil.copytree(KEPT / "text", tmp_path / "text")
    document = manifest_of(folder)
    edit(document, document["layouts"][0]["agent_infos"]["dict"][0][1])
    rewrite_manifest(folder, document)
    with pytest.raises(gb.StorageError, match=message):
        gb.load(folder)
