"""Replay buffers that zarr itself writes."""

import json
import pickle
import shutil

import numpy as np
import pytest

import garage_batches as gb
from tests.formats.builders import frames, stated_endings, zarr_store, zipped
from tests.formats.files import read_warned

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
    assert (batch.lengths.tolist(), stated_endings(batch)) == ([3, 2], ["UNKNOWN"] * 2)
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


def test_a_camera_in_an_unknown_codec_is_refused(tmp_path):
    store = zarr_store(tmp_path)
    edit(store / "data/img/.zarray", compressor={"id": "imagecodecs_jpegxl"})
    for opened in (gb.read, gb.Dataset):
        with pytest.raises(gb.StorageError, match=r"data/img.*jpegxl.*columns=.*on_invalid"):
            opened(store)
    assert gb.read(store, columns={"observations": "state"}).observations.ravel().tolist() == SEEN
    batch, warned = read_warned(store, on_invalid="skip")
    assert set(batch.observations) == {"state"} and "'imagecodecs_jpegxl'" in warned


def test_a_reward_in_an_unknown_codec_is_not_zero(tmp_path):
    store = zarr_store(tmp_path, 2, {"data/reward": np.ones(5)})
    edit(store / "data/reward/.zarray", compressor={"id": "unheard_of"})
    with pytest.raises(gb.StorageError, match=r'data/reward.*columns=\{"rewards"'):
        gb.read(store)
    assert "rewards" in read_warned(store, on_invalid="skip")[0].unknown
    assert gb.read(store, columns={"rewards": None}).rewards.tolist() == [0] * 5


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("version", [2, 3])
def test_text_and_infos_that_cannot_be_decoded_are_left_out(tmp_path, version):
    text = np.array(list("abcde"))
    changes = {"data/caption": text, "meta/operator": text[:2]}
    batch, warned = read_warned(zarr_store(tmp_path, version, changes))
    assert set(batch.observations) == {"img", "state"}
    assert "data/caption" in warned and "meta/operator" in warned


@pytest.mark.parametrize("version", [2, 3])
def test_chunks_of_zeros_that_zarr_left_out_are_zeros_in_rewards_and_infos(tmp_path, version):
    sparse = np.float32([0, 0, 0, 0, 1])
    store = zarr_store(tmp_path, version, {"data/reward": sparse, "data/done": 0 * sparse})
    assert not [*store.glob("data/reward/0"), *store.glob("data/reward/c/0")]
    batch = gb.read(store)
    assert (batch.rewards.tolist(), batch.env_infos["done"].any()) == (sparse.tolist(), False)
    with pytest.raises(gb.StorageError, match="data/reward has no file for the chunk of row 0"):
        gb.read(store, columns={"actions": ["action", "reward"]})


@pytest.mark.parametrize(("version", "chunk"), [(2, "1.0"), (3, "c/1/0")])
def test_an_absent_chunk_of_actions_is_refused_or_filled(tmp_path, version, chunk):
    store = zarr_store(tmp_path, version)
    # A stray chunk beyond the array's end makes up for nothing.
    (moved := store / "data/action" / chunk.replace("1", "7")).parent.mkdir(exist_ok=True)
    (store / "data/action" / chunk).rename(moved)
    for path in (store, zipped(store)):
        with pytest.raises(gb.StorageError, match=r"data/action .*row 2.*missing_chunks='fill'"):
            gb.Dataset(path)
        filled = gb.read(path, missing_chunks="fill")
        assert filled.actions.ravel().tolist() == [0.5, 1.5, 0, 0, 11.5]


def test_an_absent_chunk_of_frames_is_refused_when_it_is_read(tmp_path):
    store = zarr_store(tmp_path)
    (store / "data/img/1.0.0.0").unlink()
    with gb.Dataset(store) as dataset:
        sampler = gb.TransitionSampler(dataset)
        assert np.array_equal(sampler[np.array([0])].observations["img"], frames([0]))
        with pytest.raises(gb.StorageError, match=r"data/img .*missing_chunks='fill'"):
            sampler[np.array([0, 3])]
    with gb.Dataset(store, missing_chunks="fill") as dataset:
        images = pickle.loads(pickle.dumps(dataset))[:].observations["img"]
        assert images.any((1, 2, 3)).tolist() == [True, True, False, False, True]


def test_a_camera_with_no_chunks_is_left_out(tmp_path):
    store = zarr_store(tmp_path)
    for chunk in store.glob("data/img/[0-9]*"):
        chunk.unlink()
    batch, warned = read_warned(store)
    assert set(batch.observations) == {"state"} and "none of its 3 chunks" in warned
    assert not gb.read(store, missing_chunks="fill").observations["img"].any()


def test_arrays_may_be_named_by_numbers(tmp_path):
    store = zarr_store(tmp_path, 2, {"data/arm/0": np.ones((5, 2))})
    assert gb.read(store).observations["arm"]["0"].sum() == 10


def test_episode_ends_must_have_all_its_chunks(tmp_path):
    store = zarr_store(tmp_path)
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
