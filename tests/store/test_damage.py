"""A damaged folder is refused by name. tools/fuzz_store.py is the long form."""

import json
import os
import re

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.store import manifest
from tests.store.crashes import EPISODES
from tests.store.samples import forge, manifest_of, rewrite_manifest, shard_names


@pytest.fixture
def folder(tmp_path):
    gb.save(EPISODES[:2], tmp_path / "data")
    return tmp_path / "data"


def assert_refused(folder, text, readers=(gb.load, gb.Dataset)):
    pattern = r"[/\\]".join(map(re.escape, str(text).split(os.sep)))  # Windows takes either
    for read in readers:
        with pytest.raises(gb.StorageError, match=pattern):
            read(folder)


def verify(folder):
    gb.Dataset(folder).verify()


def index(folder):
    gb.Dataset(folder)[:]


def stored_files(folder):
    files = [folder / "manifest.json", *folder.glob("*/*.npy")]
    assert len(files) == 8
    return files


def test_a_file_that_is_cut_longer_or_missing(folder):
    for file in stored_files(folder):
        data = file.read_bytes()
        for changed in (b"", data[: len(data) // 2], data[:-1], data + b"\0"):
            file.write_bytes(changed)
            assert_refused(folder, f"{file} is damaged")
        file.unlink()
        assert_refused(folder, file)
        pipes = [(os.mkfifo, os.unlink)] if os.name == "posix" else []
        for make, remove in (*pipes, (os.mkdir, os.rmdir)):
            make(file)
            assert_refused(folder, file)
            remove(file)
        file.write_bytes(data)
    assert gb.load(folder) == EPISODES[:2]


def test_a_changed_bit_anywhere(folder):
    for file in stored_files(folder):
        data = file.read_bytes()
        for at in range(len(data) - 1, -1, -23):
            file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            assert_refused(folder, file, (gb.load, verify))
        file.write_bytes(data)


@pytest.mark.parametrize(("old", "new"), [(b"(5,), } ", b"(99,), }"), (b"'<f8'", b"'|O' ")])
def test_a_header_that_claims_more_rows_or_objects(folder, old, new):
    (file,) = folder.glob("*/rewards.0.npy")
    file.write_bytes(file.read_bytes().replace(old, new))
    assert_refused(folder, f"{file} is damaged: its header", (gb.load, index))


@pytest.mark.parametrize(
    ("name", "values", "text"),
    [
        ("rewards.0.npy", np.float64([1, 1, np.nan, 1, 1]), "NaN at row 2"),
        ("actions.0.npy", np.int64([0, 0, 0, 0, 2]), "2 at row 4"),
        ("lengths.0.npy", np.int64([2, 4]), "lengths"),
        ("lengths.0.npy", np.int64([-1, 6]), "lengths"),
        ("step_types.0.npy", np.int8([0, 1, 0, 1, 2]), "does not end episode 0"),
    ],
)
def test_invalid_values_under_a_right_checksum(folder, name, values, text):
    forge(folder, name, values)
    assert_refused(folder, text, (gb.load, verify, index))


def test_strings_that_are_not_unicode(folder):
    gb.save(EPISODES[0].evolve(env_infos={"name": np.array(["a", "b"])}), folder)
    forge(folder, "env_infos.0.npy", np.uint32([97, 0x110000]))
    assert_refused(folder, "not Unicode", (gb.load, index))


def nested(depth):
    node = {"dict": []}
    for _ in range(depth):
        node = {"dict": [["in", node]]}
    return node


@pytest.mark.parametrize(
    ("path", "value", "text"),
    [
        ("shards 0 name", "../outside", "not the name of a shard"),
        ("shards 0 name", f"/shard-{'0' * 32}", "not the name of a shard"),
        ("shards 0 crc32", {"../../x.0.npy": 0}, "not those of its layout's files"),
        ("shards 0 rows step", 10**30, "the manifest calls for"),
        ("shards 0 rows step", -1, "a size"),
        ("shards 0 layout", 1, "manifest.json is damaged"),
        ("shards", [], "twice, or none"),
        ("type", "os.system", "'os.system' is missing or unknown"),
        ("layouts 0 rewards dtype", "|O", "not a dtype that can be stored"),
        ("layouts 0 observations shape", [3], "observations must conform"),
        ("layouts 0 env_infos", nested(65), "limit of 64 levels"),
        ("layouts 0 surprise", nested(0), "'surprise' is missing or unknown"),
        ("env_spec observation_space shape", [10**5] * 2, "limit of 67,108,864 entries"),
        ("env_spec action_space type", "Graph", "not a kind of space"),
    ],
)
def test_a_wrong_manifest_under_a_right_checksum(folder, path, value, text):
    node = document = manifest_of(folder)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split())
    for key in parents:
        node = node[key]
    node[last] = value
    rewrite_manifest(folder, document)
    assert_refused(folder, text)


def test_a_reformatted_manifest_is_read_but_an_edited_one_is_not(folder):
    text = json.dumps(manifest_of(folder), indent=2) + "\n"
    (folder / "manifest.json").write_text(text, newline="\r\n")
    assert gb.load(folder) == EPISODES[:2]
    (folder / "manifest.json").write_text(text.replace('length": null', 'length": 3'))
    assert_refused(folder, "does not match its checksum")


def test_a_shard_that_is_listed_twice(folder):
    document = manifest_of(folder)
    rewrite_manifest(folder, document | {"shards": document["shards"] * 2})
    assert_refused(folder, "twice")


def test_a_manifest_past_the_limits(folder, monkeypatch):
    (folder / "manifest.json").write_text("[" * 100_000)
    assert_refused(folder, "nests too deeply")
    monkeypatch.setattr(manifest, "MAX_BYTES", 500)
    assert_refused(folder, "limit of 500 bytes")
    with pytest.raises(gb.StorageError, match="limit of 500 bytes"):
        gb.save(EPISODES, folder.parent / "new")


def test_a_newer_version_is_neither_read_nor_replaced(folder):
    (folder / "manifest.json").write_text('{"format": "garage_batches", "version": 4}')
    assert_refused(folder, "version 4", (gb.load, gb.Dataset, lambda f: gb.save(EPISODES, f)))
    assert len(shard_names(folder)) == 1


def test_what_is_not_a_stored_folder(folder):
    assert_refused(folder / "absent", f"Cannot read {folder / 'absent'}: ", [gb.load])
    assert_refused(folder / "manifest.json", "manifest.json is not a folder", [gb.load])
    assert_refused(folder.parent, "is not a folder with a manifest.json", [gb.load])
    for path in (folder / "absent", folder / "manifest.json", folder.parent):
        assert_refused(path, path, [gb.Dataset])
