"""Text costs its own length, and comes back exactly."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import TERMINAL, runs, two_episodes
from tests.store.samples import assert_identical, manifest_of, write_shards
from tests.store.test_round_trip import observing

ODD = ["", "a\0", "\0", "é\ud800", b"\xff\0", b"", "0"]


def size_of(folder, pattern):
    return sum(file.stat().st_size for file in folder.glob(f"*/{pattern}"))


def assert_read_as(folder, batch):
    assert_identical(gb.load(folder), batch)
    assert_identical(gb.Dataset(folder)[::-1], batch[::-1])
    assert gb.TransitionSampler(gb.Dataset(folder), seed=0).sample(20) == gb.TransitionSampler(
        batch, seed=0
    ).sample(20)


@pytest.mark.parametrize("shape", [(7,), (7, 2), (7, 0)])
def test_infos_of_str_and_bytes_objects_come_back(tmp_path, shape):
    texts = np.resize(np.array(ODD, object), shape)
    batch = two_episodes(env_infos={"x": texts})
    gb.save(batch, tmp_path)
    assert_read_as(tmp_path, batch)
    assert gb.load(tmp_path).env_infos["x"].tolist() == texts.tolist()


def test_text_observations_may_end_in_nul(tmp_path):
    gb.save(observing(spaces.Text(2, charset="a\0"), np.array(["a\0", "a"], object)), tmp_path)
    assert gb.load(tmp_path).observations.tolist() == ["a\0", "a"]


@pytest.mark.parametrize("dtype", ["U", "S", "O", "T"])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_one_long_string_does_not_widen_the_others_on_disk(tmp_path, dtype, one_by_one):
    if dtype == "T" and not hasattr(np.dtypes, "StringDType"):
        pytest.skip("needs numpy 2")
    tasks = np.array(["go"] * 49 + ["x" * 10_000], dtype)
    batch = runs([[0, 1]] * 50, [TERMINAL] * 50, episode_infos={"task": tasks})
    with gb.DatasetWriter(tmp_path, batch.env_spec) as writer:
        for part in batch.split() if one_by_one else [batch]:
            writer.append(part)
    assert size_of(tmp_path, "episode_infos.*") < 10_098 + 50 * 25 + 128
    assert list(tmp_path.glob("*/*.bin"))
    assert_read_as(tmp_path, batch)


@pytest.mark.parametrize("tasks", [["", "x" * 256] * 500, ["x" * 1000] * 1000])
def test_text_that_is_short_or_of_one_length_keeps_a_fixed_width(tmp_path, tasks):
    gb.save(runs([range(1001)], [TERMINAL], env_infos={"task": np.array(tasks)}), tmp_path)
    assert not list(tmp_path.glob("*/*.bin"))


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
def test_objects_join_fixed_text_and_absence(tmp_path, shard_bytes):
    parts = [
        two_episodes(env_infos={"x": np.array(ODD, object)}),
        two_episodes(),
        two_episodes(env_infos={"x": np.array(list("abcdefg"))}),
    ]
    wanted = gb.EpisodeBatch.concatenate(*parts, fill_missing=True)
    options = {"fill_missing": True, "shard_bytes": shard_bytes}
    with gb.DatasetWriter(tmp_path, wanted.env_spec, **options) as writer:
        for part in parts:
            writer.append(part)
    assert_read_as(tmp_path, wanted)
    gb.save(gb.Dataset(tmp_path), tmp_path)
    assert_read_as(tmp_path, wanted)


def test_long_objects_count_towards_a_shards_size(tmp_path):
    blobs = np.array([bytes(1000)] * 6, object)
    batch = runs([[0, 1]] * 6, [TERMINAL] * 6, env_infos={"blob": blobs})
    write_shards(tmp_path, [batch], shard_bytes=2500)
    assert [shard["rows"]["run"] for shard in manifest_of(tmp_path)["shards"]] == [2, 2, 2]


def test_a_damaged_string_is_refused_by_row(tmp_path):
    gb.save(two_episodes(env_infos={"x": np.array(list("abcdefg"), object)}), tmp_path)
    (file,) = tmp_path.glob("*/env_infos.0.bin")
    file.write_bytes(file.read_bytes().replace(b"sd", b"sD"))
    with pytest.raises(gb.StorageError, match=r"env_infos\.0\.bin is damaged.* row 3 "):
        gb.TransitionSampler(gb.Dataset(tmp_path))[:]
