"""`start`, `add`, `end` and `discard`, in both formats."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.marks import slow
from tests.recording.demos import (
    FORMATS,
    SPEC,
    assert_holds,
    observation,
    open_writer,
    record,
    spec_of,
    step,
)

both = pytest.mark.parametrize("format", FORMATS)
TYPES = gb.StepType


def last_types(runs):
    return runs.step_types[runs.lengths.cumsum() - 1].tolist()


@pytest.mark.parametrize(
    ("format", "compression", "shape"),
    [
        *(("dataset", x, (48, 64, 3)) for x in (None, "zstd", "jpeg")),
        *(("lerobot", x, (64, 64, 3)) for x in (None, "h264", "av1", "jpeg")),
        ("lerobot", None, (3, 49, 65)),
        ("lerobot", "jpeg", (3, 48, 64)),
        ("lerobot", None, (48, 64, 2)),  # no camera
        ("lerobot", None, (16, 16, 3)),  # too small to stream
    ],
)
def test_every_step_and_ending_comes_back(tmp_path, format, compression, shape):
    with open_writer(tmp_path, format, spec_of(shape), compression=compression) as writer:
        record(writer, 0, 5)
        record(writer, 1, 1, "truncated")
        record(writer, 2, 4, "cut")
        assert (len(writer), writer.num_steps) == (3, 10)
    runs = gb.read(tmp_path)
    assert_holds(runs, {0: 5, 1: 1, 2: 4}, exact=compression in (None, "zstd"))
    assert last_types(runs) == [TYPES.TERMINAL, TYPES.TIMEOUT, TYPES.MID]
    assert not runs.unknown
    assert [x.name for x in tmp_path.glob(".*")] == [".garage_batches.lock"]


@both
def test_it_stores_what_a_trajectory_buffer_holds(tmp_path, format):
    seen = {
        "arm": spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (2, 2), np.float64)]),
        "eye": spaces.Box(0, 255, (40, 40, 3), np.uint8),
        "note": spaces.Text(9),
    }
    spec = gb.EnvSpec(spaces.Dict(seen, seed=0), spaces.MultiDiscrete([3, 4], seed=0))
    buffer = gb.TrajectoryBuffer(spec, 100)
    with open_writer(tmp_path, format, spec) as writer:
        for length, keys in ((3, "a"), (2, "ab"), (1, ""), (2, "ab"), (2, "ab")):
            first, extra = spec.observation_space.sample(), dict.fromkeys(keys, length)
            for target in (writer, buffer):
                target.start(first, {"task": "Go.", **extra})
            for t in range(length):
                action, reached = spec.action_space.sample(), spec.observation_space.sample()
                infos = {"always": [t, t], **({"nested": extra} if t == 1 else {})}
                for target in (writer, buffer):
                    outcome = reached, t, length == t + 1 == 2, False, infos
                    target.add(action, *outcome, agent_infos={"value": 0.5})
    assert gb.read(tmp_path) == buffer.to_trajectories()


@both
def test_an_episode_can_be_read_as_soon_as_it_ends(tmp_path, format):
    with open_writer(tmp_path, format) as writer:
        record(writer, 0, 2)
        record(writer, 1, 3, "open")
        writer.flush()
        assert_holds(gb.read(tmp_path), {0: 2})
    assert_holds(gb.read(tmp_path), {0: 2, 1: 3})


@both
def test_a_discarded_run_leaves_nothing(tmp_path, format):
    with open_writer(tmp_path, format) as writer:
        writer.discard()
        record(writer, 7, 3, "open", {"only_here": 1})
        writer.discard()
        assert not list(tmp_path.rglob("*.mp4"))
        record(writer, 8, 0, "open")
        record(writer, 0, 2, "open")
        record(writer, 1, 2)
        with pytest.raises(RuntimeError, match="the last one is stored already"):
            writer.discard()
        writer.end()
    assert_holds(runs := gb.read(tmp_path), {0: 2, 1: 2})
    assert not runs.env_infos


@both
def test_a_refused_call_changes_nothing(tmp_path, format):
    with open_writer(tmp_path, format) as writer:
        with pytest.raises(RuntimeError, match=r"start\(\), must come before"):
            writer.add(*step(0, 0))
        record(writer, 0, 1, "open")
        action, seen, *rest = step(9, 9)
        for arguments, message in [
            ((action[:1], seen, *rest), "At step 1 of environment 0: Each action has"),
            ((action, seen | {"images.top": np.zeros((4, 4, 3))}, *rest), "images.top"),
            ((action, {"state": seen["state"]}, *rest), "images.top"),
            ((action, seen, np.nan, False, False), "rewards"),
            ((action, seen, 0, 2, False), "terminated"),
            ((action, seen, 0, True, False, {"final_obs": observation(3, 3)}), "final_obs"),
        ]:
            with pytest.raises(gb.BatchError, match=message):
                writer.add(*arguments)
        with pytest.raises(gb.BatchError, match="At the reset"):
            writer.start({})
        writer.add(*step(0, 1, terminated=True))
        with pytest.raises(RuntimeError, match="No run is open"):
            writer.add(*step(0, 2))
    assert_holds(gb.read(tmp_path), {0: 2})
    with pytest.raises(gb.StorageError, match="is closed"):
        writer.start(seen)


@both
def test_a_camera_may_write_over_its_buffer(tmp_path, format):
    with open_writer(tmp_path, format) as writer:
        writer.start(shared := observation(0, 0), {"task": "Task 0."})
        for t in range(6):
            action, seen, *rest = step(0, t)
            for key, x in seen.items():
                shared[key][...] = x
            writer.add(action, shared, *rest)
        shared["images.top"][...] = 0
    assert_holds(gb.read(tmp_path), {0: 6})


def test_tensors_are_taken(tmp_path, torch, device):
    def moved(seen):
        return {key: torch.as_tensor(x).to(device) for key, x in seen.items()}

    with open_writer(tmp_path, "dataset") as writer:
        writer.start(moved(observation(0, 0)), {"task": "Task 0."})
        action, seen, *rest = step(0, 0)
        writer.add(torch.as_tensor(action).to(device), moved(seen), *rest)
    assert_holds(gb.read(tmp_path), {0: 1})


def test_a_run_may_outgrow_its_storage_and_a_shard(tmp_path):
    spec = gb.EnvSpec(spaces.Box(0, 2000, ()), spaces.Discrete(2), reward_shape=(2,))
    with gb.DatasetWriter(tmp_path, spec, shard_bytes=100) as writer:
        writer.start(0)
        for t in range(1025):
            writer.add(t % 2, t + 1, [t, -t], False, False)
    runs = gb.load(tmp_path)
    assert runs.observations.tolist() == runs.rewards[:, 0].tolist() == [*range(1025)]
    assert runs.last_observations.tolist() == [1025]


@both
def test_batches_and_steps_mix(tmp_path, format):
    with open_writer(tmp_path / "a", "dataset") as writer:
        record(writer, 5, 2)
    with open_writer(tmp_path / "b", format) as writer:
        record(writer, 0, 2)
        record(writer, 1, 3, "open")
        writer.append(gb.load(tmp_path / "a").to_episodes())
    assert_holds(gb.read(tmp_path / "b"), {0: 2, 5: 2, 1: 3})


def test_whole_episodes_leave_a_folder_of_episodes_one(tmp_path):
    with open_writer(tmp_path, "dataset") as writer:
        record(writer, 0, 2)
    gb.save(gb.load(tmp_path).to_episodes(), tmp_path)
    with gb.DatasetWriter(tmp_path, SPEC) as writer:
        record(writer, 1, 2)
        assert type(gb.load(tmp_path)) is gb.EpisodeBatch
        record(writer, 2, 2, "cut")
        assert type(gb.load(tmp_path)) is gb.TrajectoryBatch


@both
def test_an_exception_keeps_the_open_run(tmp_path, format):
    def fail():
        with open_writer(tmp_path, format) as writer:
            record(writer, 0, 3, "open")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert_holds(gb.read(tmp_path), {0: 3})


@both
def test_a_writer_that_is_dropped_keeps_the_open_run(tmp_path, format):
    writer = open_writer(tmp_path, format)
    writer._cycle = writer
    record(writer, 0, 3, "open")
    del writer
    gc.collect()
    assert_holds(gb.read(tmp_path), {0: 3})


@pytest.mark.parametrize("format", ["dataset", *slow("lerobot")])
def test_so_does_one_that_is_open_when_the_program_ends(tmp_path, format):
    open_writer(tmp_path, format).close()
    code = (
        "import sys; from tests.recording.demos import *\n"
        "record(writer := open_writer(*sys.argv[1:]), 0, 3, 'open')"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path, format], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert_holds(gb.read(tmp_path), {0: 3})


def test_runs_are_recorded_at_a_url(tmp_path):
    pytest.importorskip("fsspec")
    url = f"memory://{tmp_path.name}/run"
    for demo in range(2):
        with open_writer(url, "dataset", compression="zstd") as writer:
            record(writer, demo, 2)
    assert_holds(gb.load(url), {0: 2, 1: 2})
