import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.replay import state
from garage_batches.replay.ring_index import FINAL, NEXT, NUMBER, OPEN, RECORD, ROW
from garage_batches.store.manifest import seal
from tests.builders import SCALAR_SPEC, two_episodes
from tests.collect.envs import MODES, NESTED, Sampled, lists, seen, vector
from tests.interrupts import Interrupt
from tests.replay import saved_buffer
from tests.replay.test_trajectory_buffer import PICTURES, counting, play, played

load = gb.TrajectoryBuffer.load


def test_a_buffer_of_version_1_opens_and_goes_on():
    pytest.importorskip("zstandard")
    buffer = load(Path(__file__).parent / "saved_buffer_1")
    saved_buffer.step(buffer, 6)
    held = buffer.to_trajectories()
    assert (buffer.env_spec, buffer.capacity) == (saved_buffer.SPEC, 10)
    assert held.lengths.tolist() == [3, 4]
    assert held.from_reset.tolist() == [True, False]
    assert held.observations["image"][:, 0, 0].tolist() == [3, 4, 5, 101, 102, 103, 104]
    assert held.last_observations["word"].tolist() == ["6", "b"]
    assert held.step_types.tolist() == [0, 1, 1, 1, 1, 1, 3]
    assert lists(held.env_infos) == {"t": [4, 5, 6, 0, 0, 0, 0], "_t": [True] * 3 + [False] * 4}


@pytest.mark.parametrize(
    ("space", "compression", "mode"),
    [*zip([NESTED, spaces.Text(9), PICTURES], [None, None, "jpeg"], MODES, strict=True)],
)
def test_it_comes_back_exactly_and_both_go_on(space, compression, mode, tmp_path, monkeypatch):
    if compression:
        pytest.importorskip("simplejpeg")
    monkeypatch.setattr(state, "_PART_BYTES", 2000)
    buffer, segment = played(space, mode, capacity=50, compression=compression)
    buffer.extend(segment.to_trajectories()[:1].with_episode_infos(task=np.array(["lift"])))
    buffer.save(tmp_path)
    assert len(list(tmp_path.glob("shard-*"))) > 4
    loaded = load(tmp_path)
    assert loaded.to_trajectories() == buffer.to_trajectories()
    play(vector([functools.partial(Sampled, space)] * 3, mode), 5, buffer, loaded)
    assert loaded.to_trajectories() == buffer.to_trajectories()


def test_only_what_is_held_is_saved(tmp_path):
    counting(capacity=10**7, steps=3).save(tmp_path)
    assert sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file()) < 30_000


def test_an_empty_buffer_comes_back_unstarted(tmp_path):
    gb.TrajectoryBuffer(saved_buffer.SPEC, 9).save(tmp_path)
    with pytest.raises(RuntimeError, match="a reset must come before a step"):
        load(tmp_path).add(0, {}, 0.0, False, False)


def test_a_mode_that_was_learned_is_kept(tmp_path):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9, num_envs=1)
    buffer.start([0])
    buffer.add([0], [10], [1], [True], [False], {"final_obs": np.ones(1)})
    buffer.save(tmp_path)
    (buffer := load(tmp_path)).add([0], [11], [1], [False], [False])
    assert seen(buffer.to_trajectories()) == [[0, 1], [10, 11]]


def test_it_may_be_loaded_on_another_device(device, tmp_path):
    (buffer := counting(steps=3)).save(tmp_path)
    assert load(tmp_path, device=device).to_trajectories() == buffer.to_trajectories().to(device)


def test_an_interrupted_save_leaves_the_old_buffer_or_the_new(tmp_path):
    old, new = counting(steps=1), counting(steps=2)
    old.save(tmp_path)
    for line in itertools.count(0, 9):
        with (interrupt := Interrupt(line, "replay/checkpoint")):
            new.save(tmp_path)
        if interrupt.place is None:
            break
        assert load(tmp_path).num_steps in (1, 2)
    assert load(tmp_path).num_steps == 2


def test_a_damaged_file_is_named(tmp_path):
    counting(steps=3).save(tmp_path)
    for file in tmp_path.glob("*/env_infos*"):
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(gb.StorageError, match=f"{file.name} is damaged"):
            load(tmp_path)
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "later release"),
        ({"capacity": 3}, "slots has int64"),
        ({"capacity": -1}, "capacity must be"),
        ({"total": 5}, "shards are missing"),
        ({"num_envs": 2}, "lanes has int64"),
        ({"autoreset": {}}, "'mode' is missing"),
        ({"device": "nowhere"}, "load\\(path, device="),
    ],
)
def test_settings_that_do_not_fit_are_refused(change, message, tmp_path):
    counting(steps=3).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    del manifest["crc32"]
    manifest["metadata"]["trajectory_buffer"] |= change
    (tmp_path / "manifest.json").write_bytes(seal(json.dumps(manifest).encode()[:-1]))
    with pytest.raises(gb.StorageError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("array", "where"),
    [
        ("slots", (1, ROW)),
        ("slots", (0, RECORD)),
        ("records", (0, FINAL)),
        ("records", (0, NUMBER)),
        ("lanes", (NEXT, 0)),
        ("lanes", (OPEN, 0)),
    ],
)
def test_an_index_that_does_not_hold_together_is_refused(array, where, tmp_path):
    buffer = counting()
    buffer.extend(two_episodes())
    getattr(buffer._ring.index, array)[where] += 1
    buffer.save(tmp_path)
    with pytest.raises(gb.StorageError, match="its runs do not fit its slots"):
        load(tmp_path)


def test_a_data_set_is_not_a_buffer(tmp_path):
    gb.save(two_episodes(), tmp_path)
    with pytest.raises(gb.StorageError, match="holds a data set"):
        load(tmp_path)


@pytest.mark.parametrize("open", [gb.load, gb.Dataset, gb.read])
def test_it_is_not_taken_for_a_data_set(open, tmp_path):
    (buffer := counting(steps=3)).save(tmp_path / "buffer")
    with pytest.raises(gb.StorageError, match=r"TrajectoryBuffer\.load"):
        open(tmp_path / "buffer")
    with pytest.raises(TypeError, match="its to_trajectories"):
        gb.save(buffer, tmp_path / "runs")
    gb.save(buffer.to_trajectories(), tmp_path / "runs", metadata={"trajectory_buffer": "mine"})
    assert open(tmp_path / "runs").num_steps == buffer.num_steps
