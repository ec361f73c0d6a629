"""Cameras that freeze or go black, and actions that never move or show in the observation."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.audit.checks import Audit
from garage_batches.core.nest import leaves, map_leaves
from tests.builders import MID

LENGTH = 40
ROWS = 3 * LENGTH


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (ROWS, *shape), np.uint8)


def floats(size, seed=1):
    return np.random.default_rng(seed).normal(size=(ROWS, size))


def space(x):
    if isinstance(x, dict):
        return spaces.Dict({key: space(sub) for key, sub in x.items()})
    if x.dtype == np.int64:
        return spaces.Discrete(9)
    low, high = (0, 255) if x.dtype == np.uint8 else (-np.inf, np.inf)
    return spaces.Box(low, high, x.shape[1:], x.dtype)


def batch_of(observations, actions=None, length=LENGTH, action_space=None):
    actions = floats(2, 2) if actions is None else actions
    rows = len(next(leaves(actions))[1])
    return gb.TrajectoryBatch(
        env_spec=gb.EnvSpec(space(observations), action_space or space(actions)),
        observations=observations,
        last_observations=map_leaves(lambda x: x[length - 1 :: length], observations),
        actions=actions,
        rewards=np.arange(float(rows)),
        step_types=np.full(rows, MID),
        lengths=np.full(rows // length, length),
    )


def audit(*args, **kwargs):
    """The findings by kind, which are the same if each run is audited apart."""
    batch = batch_of(*args, **kwargs)
    whole, parts = Audit.of(batch), Audit.merge(map(Audit.of, batch))
    found = {f.kind: f.as_dict() for f in whole.findings()}
    assert {f.kind: f.as_dict() for f in parts.findings()} == found
    return found


def places(finding):
    return [(at["episode"], at["step"]) for at in finding["places"]]


@pytest.mark.parametrize("shape", [(16, 16, 3), (3, 17, 9), (16, 16), (9, 8, 8), (2, 8, 8, 3)])
def test_a_camera_that_freezes_or_goes_black(shape):
    frames = noise(*shape)
    frames[60:80], frames[80:] = frames[60], 0
    found = audit({"top": frames, "side": noise(*shape, seed=5), "state": floats(3)})
    assert {kind: (f["field"], places(f)) for kind, f in found.items()} == {
        "frozen-camera": ("observations['top']", [(1, 20)]),
        "black-camera": ("observations['top']", [(2, 0)]),
    }


def test_float_frames_too():
    frames = noise(10, 10, 3) / 255
    frames[:40], frames[100:] = frames[0], 0
    assert list(map(places, audit(frames).values())) == [[(2, 20)], [(0, 0)]]


def test_a_frozen_camera_is_found_through_a_codecs_noise_but_a_sensors_noise_is_life():
    frames = np.repeat(noise(16, 16, 3)[:1] // 2, ROWS, 0)
    coded = frames.copy()
    coded[::3, :2] += 5
    assert audit({"top": coded, "state": floats(3)})["frozen-camera"]["count"] == 3
    frames += noise(16, 16, 3) % 3
    frames[5] = frames[4]
    assert audit({"top": frames, "state": floats(3)}) == {}


def test_a_freeze_and_a_blackout_are_found_in_a_video(tmp_path):
    pytest.importorskip("av")
    pytest.importorskip("pyarrow")
    y, x = np.mgrid[:48, :48]
    waves = [np.sin(x / 3 + t) * np.cos(y / 5) for t in range(ROWS)]
    frames = np.uint8(120 + np.multiply.outer(waves, [100, -60, 30])) + noise(48, 48, 3) % 9
    frames[10:35], frames[100:] = frames[10], 0
    batch = batch_of({"top": frames, "state": floats(3)})
    gb.write(batch, tmp_path / "set", format="lerobot", metadata={"fps": 10}, compression="h264")
    found = {f.kind: f.as_dict() for f in Audit.of(gb.read(tmp_path / "set")).findings()}
    assert (places(found["frozen-camera"]), places(found["black-camera"])) == ([(0, 10)], [(2, 20)])


def test_a_pause_or_a_flash_is_no_fault():
    frames, state = noise(16, 16, 3), floats(3)
    frames[:6], frames[10:14] = frames[0], 0
    frames[34:46] = frames[34]  # over the end of an episode
    frames[85:115], state[85:115] = frames[85], state[85]  # everything is at rest,
    state += floats(3, 9) / 1000  # but for the sensors' jitter
    assert audit({"top": frames, "state": state}) == {}


def test_a_slow_fade_or_one_moving_pixel_is_not_frozen():
    frames = np.full((ROWS, 16, 16, 3), 100, np.uint8)
    counted = frames.copy()
    counted[:, 0, 0, 0] = np.arange(ROWS)
    faded = frames + np.arange(ROWS, dtype=np.uint8)[:, None, None, None]
    assert audit({"a": counted, "b": faded, "state": floats(3)}) == {}


def test_pixels_alone_must_be_still_for_half_the_episode():
    frames = noise(16, 16, 3)
    frames[:16] = frames[0]
    assert audit(frames.copy()) == {}
    frames[:25] = frames[0]
    assert places(audit(frames)["frozen-camera"]) == [(0, 0)]


def test_goals_maps_and_symbols_may_stay_the_same():
    still = np.repeat(noise(16, 16, 3)[:3], LENGTH, 0)
    seen = {"desired_goal": still, "symbols": still % 11, "map": still[..., 0] / 255}
    assert audit(seen | {"small": still[:, :7, :7], "state": floats(3)}) == {}


def test_an_action_entry_that_never_moves():
    actions = floats(6)
    actions[:, [0, 2, 3]] = 0.5
    actions[:, 4] = np.repeat([0, 0, 1], LENGTH)  # it moves between episodes
    actions[:, 5] = np.arange(ROWS) == 43  # and this one once
    assert audit(floats(3, 7), actions)["constant-action"]["message"] == (
        "actions (entries 0, 2 to 3) never moves: it is 0.5 in all 120 steps."
    )


def test_few_steps_discrete_actions_and_fixed_entries_need_not_move():
    assert audit(floats(3)[:1], np.zeros((1, 2)), 1) == {}
    assert audit(floats(3), np.zeros(ROWS, np.int64)) == {}
    fixed = spaces.Box(np.array([0, -9.0]), np.array([0, 9.0]), dtype=np.float64)
    assert audit(floats(3, 7), floats(2) * [0, 1], action_space=fixed) == {}


def test_an_observation_that_holds_the_same_rows_action():
    actions, state = floats(3), floats(6, 7)
    state[:, 4:] = actions[:, :2]
    (finding,) = audit({"state": state.astype(np.float32)}, {"arm": actions}).values()
    assert (finding["kind"], finding["field"]) == ("action-in-observation", "observations['state']")
    assert finding["message"].startswith(
        "observations['state'] (entries 4 to 5) is in every row a copy of that row's "
        "actions['arm'] (entries 0 to 1)."
    )
    state[43, 4:] = 0
    assert audit(state, actions) == {}


def test_the_previous_action_in_the_observation_is_no_copy():
    held = np.repeat(floats(2)[:12], 10, 0)
    assert audit(np.roll(held, 1, 0), held) == {}
    by_episode = np.repeat(floats(2)[:12], 10, 0)
    assert audit(by_episode, by_episode, 10) == {}


def test_a_copy_is_no_fault_in_discrete_or_one_step_data():
    choices = np.arange(ROWS) % 9
    assert audit(choices, choices) == {}
    assert audit(floats(2), floats(2), 1) == {}


def test_frames_take_little_more_memory_to_audit():
    frames = np.random.default_rng(0).integers(0, 256, (16, 240, 320, 3), np.uint8)
    batch = batch_of(frames, floats(2)[:16], 2)
    tracemalloc.start()
    Audit.of(batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * frames.nbytes
