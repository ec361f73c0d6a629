"""Replay buffers that zarr itself writes."""

import json
import pickle
import shutil

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import MID
from tests.formats.builders import frames, zarr_store, zipped
from tests.formats.files import endings, read_warned

zarr = pytest.importorskip("zarr")

SEEN = [0, 1, 2, 10, 11]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("version", [2, 3])
def test_a_folder_and_its_zip_files(tmp_path, version):
    changes = {"data/reward": np.float32(SEEN) + 1, "meta/operator": np.int8([4, 5])}
    changes |= {"data/done": np.int8([2, 2, 1, 2, 1]), "data/arm/joints": np.ones((5, 2))}
    batch = gb.read(store := zarr_store(tmp_path, version, changes))
    assert set(batch.observations) == {"arm", "img", "state"}
    assert np.array_equal(batch.observations["img"], frames(SEEN))
    assert batch.actions.ravel().tolist() == [0.5, 1.5, 2.5, 10.5, 11.5]
    assert (batch.lengths.tolist(), endings(batch)) == ([3, 2], [MID, MID])
    assert (batch.rewards.tolist(), set(batch.env_infos)) == ([1, 2, 3, 11, 12], {"done"})
    assert batch.episode_infos_by_episode["operator"].tolist() == [4, 5]
    assert gb.read(zipped(store)) == gb.read(zipped(store, "pusht/buffer.zarr/")) == batch


def test_shards(tmp_path):
    store = zarr_store(tmp_path, 3, {"data/img": None})
    layout = {"chunks": (1, 8, 8, 3), "shards": (4, 8, 8, 3)}
    zarr.open_group(store).create_array("data/img", data=frames(SEEN), **layout)
    assert np.array_equal(gb.read(store).observations["img"], frames(SEEN))


def test_actions_under_other_names(tmp_path):
    store = zarr_store(tmp_path, 2, {"data/action": None, "data/grip": -np.ones(5, np.float32)})
    with pytest.raises(gb.StorageError, match=r"\['grip', 'img', 'state'\].*columns=\{\"actions\""):
        gb.read(store)
    batch = gb.read(store, columns={"actions": ["state", "grip"]})
    assert (batch.actions[-1].tolist(), set(batch.observations)) == ([11, -1], {"img"})


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        (2, {"compressor": {"id": "pickle"}}),
        (2, {"compressor": None, "filters": [{"id": "pickle"}], "dtype": "|O"}),
        (3, {"codecs": [{"name": "bytes"}, {"name": "numcodecs.pickle"}]}),
        (3, {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": ["pickle"]}}]}),
    ],
)
def test_a_pickle_codec_is_never_run(tmp_path, version, changes):
    store, marker = zarr_store(tmp_path, version), tmp_path / "marker"
    description, chunk = (".zarray", "0.0") if version == 2 else ("zarr.json", "c/0/0")
    edit(store / "data/action" / description, **changes)
    (store / "data/action" / chunk).write_bytes(pickle.dumps(Marker(str(marker))))
    with pytest.raises(gb.StorageError, match="Pickles are never loaded"):
        gb.read(store)
    assert not marker.exists()


def test_a_camera_in_an_unknown_codec_is_left_out(tmp_path):
    store = zarr_store(tmp_path)
    edit(store / "data/img/.zarray", compressor={"id": "imagecodecs_jpegxl"})
    batch, warned = read_warned(store)
    assert set(batch.observations) == {"state"} and "'imagecodecs_jpegxl'" in warned


def test_absent_chunks_are_never_filled_in_silence(tmp_path):
    store = zarr_store(tmp_path)
    (store / "data/img/1.0.0.0").unlink()
    assert "1 chunks of data/img have no file" in read_warned(store)[1]
    for chunk in store.glob("data/img/[0-9]*"):
        chunk.unlink()
    batch, warned = read_warned(store)
    assert set(batch.observations) == {"state"} and "3 of its 3 chunks" in warned
    edit(store / "meta/episode_ends/.zarray", shape=[10**12])
    with pytest.raises(gb.StorageError, match="episode_ends lacks the files"):
        gb.read(store)


@pytest.mark.parametrize(
    ("ends", "message"),
    [([3, 2], "never fall"), ([2.5, 5], "integers"), ([3, 6], "6 expected, 5 found")],
)
def test_ends_must_divide_the_rows(tmp_path, ends, message):
    with pytest.raises(gb.StorageError, match=message):
        gb.read(zarr_store(tmp_path, 2, {"meta/episode_ends": np.array(ends)}))


def test_a_store_that_is_no_replay_buffer(tmp_path):
    shutil.rmtree((store := zarr_store(tmp_path)) / "meta")
    with pytest.raises(gb.StorageError, match=r"no meta/episode_ends.*'data/state'"):
        gb.read(store)
