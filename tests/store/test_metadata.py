"""Metadata is strict JSON that stays with its data."""

import copy
import functools
import json

import numpy as np
import pytest

import garage_batches as gb
from tests.store.crashes import EPISODES
from tests.store.samples import manifest_of, rewrite_manifest, write_shards

GIVEN = {"fps": 10, "scores": {"best": 0.1, "runs": [None, True, "é\0\ud800"]}, "big": 2**70}


def test_it_comes_back_read_only_from_a_version_1_folder(tmp_path):
    gb.save(EPISODES, tmp_path, metadata=GIVEN)
    found = gb.Dataset(tmp_path).metadata
    assert found == GIVEN == json.loads(json.dumps(found))
    assert gb.load(tmp_path) == EPISODES
    for change in (found.clear, found["scores"].clear, found["scores"]["runs"].clear):
        with pytest.raises(TypeError, match="read-only"):
            change()
    copy.deepcopy(found)["scores"]["runs"].clear()


def test_tuples_and_numpy_scalars_become_json(tmp_path):
    gb.save(EPISODES, tmp_path, metadata={"a": (np.int8(1), np.float32(0.5), np.True_)})
    assert json.dumps(gb.Dataset(tmp_path).metadata) == '{"a": [1, 0.5, true]}'


def test_a_writer_keeps_it_and_adds_to_it_and_a_replacement_drops_it(tmp_path):
    given = {"a": [1], "b": 2}
    with gb.DatasetWriter(tmp_path, EPISODES.env_spec, metadata=given) as writer:
        given["a"].append(2)
        writer.append(EPISODES)
    write_shards(tmp_path, [EPISODES])
    gb.DatasetWriter(tmp_path, EPISODES.env_spec, metadata={"b": 3}).close()
    assert gb.Dataset(tmp_path).metadata == {"a": [1], "b": 3}
    gb.save(EPISODES, tmp_path)
    assert gb.Dataset(tmp_path).metadata == {}


def test_views_carry_it_and_seeds_follow_their_runs(tmp_path):
    gb.save(EPISODES[:3], tmp_path / "a", metadata={"fps": 5, "by": "a", "episode_seeds": [7, 8]})
    gb.save(EPISODES[3:], tmp_path / "b", metadata={"fps": 5, "by": "b"})
    view = gb.Dataset(tmp_path / "a").select([1, 2, 0]).with_rewards(np.ones(9))
    assert view.metadata == {"fps": 5, "by": "a", "episode_seeds": [8, None, 7]}
    joined = gb.Dataset.concatenate(gb.Dataset(tmp_path / "b"), view)
    gb.save(joined, tmp_path / "c", metadata={"by": "c"})
    seeds = [None, None, 8, None, 7]
    assert gb.Dataset(tmp_path / "c").metadata == {"fps": 5, "by": "c", "episode_seeds": seeds}


def nested(depth, width):
    return {"a": functools.reduce(lambda inner, _: [inner] * width, range(depth), 0)}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ["fps"], TypeError, "must be a dict"),
        (lambda: {"a": [1, np.nan]}, ValueError, r"metadata\['a'\]\[1\] is nan"),
        (lambda: {"a": {1: 2}}, ValueError, r"metadata\['a'\] has the key 1"),
        (lambda: {"a": np.ones(2)}, ValueError, "type ndarray.*tolist"),
        (lambda: {"a": b"x"}, ValueError, "type bytes"),
        (lambda: {"a": "x" * 2**24}, ValueError, "limit of 16,777,216 bytes"),
        (lambda: {"a": "é" * 2**22}, ValueError, "limit of 16,777,216 bytes"),
        (lambda: nested(9, 10**6), ValueError, "limit of 16,777,216 bytes"),
        (lambda: nested(64, 1), ValueError, "limit of 64 levels"),
    ],
)
def test_what_is_not_strict_json_is_refused_before_anything_is_written(
    tmp_path, make, error, message
):
    with pytest.raises(error, match=message):
        gb.save(EPISODES, tmp_path / "data", metadata=make())
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("metadata", [[1], {"a": np.inf}, nested(64, 1)])
def test_a_manifest_with_such_metadata_is_damaged(tmp_path, metadata):
    gb.save(EPISODES, tmp_path)
    rewrite_manifest(tmp_path, manifest_of(tmp_path) | {"metadata": metadata})
    with pytest.raises(gb.StorageError, match="is damaged: metadata"):
        gb.Dataset(tmp_path)
