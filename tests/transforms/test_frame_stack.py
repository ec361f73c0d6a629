import functools

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import MID, TERMINAL, TIMEOUT, assert_frozen, runs, two_episodes
from tests.collect.envs import IMAGE, Sampled, seen


def resumed():
    """One run from a reset, and one that goes on from 5 and 6."""
    return runs([[1, 2], [7, 8, 9]], [MID, TERMINAL], from_reset=[True, False])


@pytest.mark.parametrize(
    ("padding", "second"),
    [("zero", [[0, 0, 7], [0, 7, 8], [7, 8, 9]]), ("repeat", [[7, 7, 7], [7, 7, 8], [7, 8, 9]])],
)
def test_a_stack_never_reaches_into_another_episode(padding, second):
    stacked = gb.FrameStack(3, padding).apply(runs([[1, 2, 3], [7, 8, 9]], [TIMEOUT, TERMINAL]))
    assert seen(stacked)[0][-1] == [1, 2, 3]
    assert seen(stacked)[1] == second
    assert_frozen(stacked)


def test_only_the_observations_and_their_space_change():
    batch = two_episodes(env_infos={"x": np.arange(7)})
    stacked = gb.FrameStack(2).apply(batch).evolve()
    assert stacked.env_spec.observation_space.shape == (2,)
    latest = {name: getattr(stacked, name)[:, 1] for name in ("observations", "last_observations")}
    assert stacked.evolve(env_spec=batch.env_spec, **latest) == batch
    assert gb.FrameStack(2).apply(batch[:0]).observations.shape == (0, 2)


def test_a_run_from_mid_episode_needs_lookback():
    frames = gb.FrameStack(3)
    with pytest.raises(gb.BatchError, match="Run 1 begins in mid-episode"):
        frames.apply(resumed())
    stacked = frames.apply(resumed(), lookback=[[np.nan, np.nan], [5, 6]])
    assert seen(stacked) == [[[0, 0, 1], [0, 1, 2]], [[5, 6, 7], [6, 7, 8], [7, 8, 9]]]
    assert seen(gb.FrameStack(1).apply(resumed(), np.zeros((2, 0))))[1] == [[7], [8], [9]]


@pytest.mark.parametrize(
    ("lookback", "phrase"),
    [
        ([[5, 6]], r"2 frames for each of the 2 runs"),
        ([[0], [6]], r"shape \(2, 1\)"),
        ([[0, 0], [5, np.nan]], "NaN at row 1"),
        ([["a", "b"], ["c", "d"]], "must hold real numbers"),
        ({"a": [[0, 0], [5, 6]]}, "dict"),
    ],
)
def test_lookback_is_checked(lookback, phrase):
    with pytest.raises(gb.BatchError, match=phrase) as caught:
        gb.FrameStack(3).apply(resumed(), lookback)
    assert caught.value.field == "lookback"


def test_lookback_outside_the_box_warns_or_is_refused():
    def bounded(strict):
        spec = gb.EnvSpec(spaces.Box(1, 9, ()), spaces.Discrete(2), strict_bounds=strict)
        return resumed().evolve(env_spec=spec)

    frames = gb.FrameStack(2, "repeat")
    assert seen(frames.apply(bounded(True), [[0], [6]]))[1][0] == [6, 7]
    with pytest.warns(gb.BoundsWarning, match="lookback has 10"):
        frames.apply(bounded(False), [[0], [10]])
    with pytest.raises(gb.BatchError, match="lookback has 10"):
        frames.apply(bounded(True), [[0], [10]])


def test_a_tensor_batch_stays_on_its_device(torch, device):
    lookback = torch.tensor([[0.0], [6.0]], device=device)
    stacked = gb.FrameStack(2, axis=0).apply(resumed().to(device), lookback)
    assert stacked.observations.device == device
    assert seen(stacked) == [[[0, 1], [1, 2]], [[6, 7], [7, 8], [8, 9]]]


def test_steps_without_order_are_refused():
    with pytest.raises(TypeError, match="not a TimeStepBatch"):
        gb.FrameStack(2).apply(two_episodes().to_time_steps())


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("stored", ["C", "F", "reversed", "tensor"])
def test_any_memory_layout_gives_the_stacks_of_a_plain_loop(axis, stored, request):
    images = np.arange(7 * 24, dtype=np.uint8).reshape(7, 2, 3, 4)
    spec = gb.EnvSpec(spaces.Box(0, 255, (2, 3, 4), np.uint8), spaces.Discrete(2))
    given = np.asfortranarray(images) if stored == "F" else images
    batch = two_episodes().evolve(
        env_spec=spec, observations=given, last_observations=images[:2] + 1
    )
    if stored == "reversed":
        images = images[:, ::-1]
        names = ("observations", "last_observations")
        batch = batch.evolve(**{name: getattr(batch, name)[:, ::-1] for name in names})
    elif stored == "tensor":
        batch = batch.to(request.getfixturevalue("device"))
    join = np.stack if axis is None else functools.partial(np.concatenate, axis=axis)
    expected = [
        join([images[max(step + back, 0 if step < 4 else 4)] for back in (-2, -1, 0)]).tolist()
        for step in range(7)
    ]
    assert gb.FrameStack(3, "repeat", axis).apply(batch).observations.tolist() == expected


def test_stacks_of_channels_can_be_saved_and_sampled(tmp_path):
    batch = gb.Collector(Sampled(IMAGE), lambda _: 0, seed=0).episodes(5)
    frames = gb.FrameStack(3, axis=-1)
    stacked = frames.apply(batch)
    assert_frozen(stacked)
    gb.save(stacked, tmp_path / "stacked")
    assert gb.load(tmp_path / "stacked") == stacked
    assert gb.TransitionSampler(batch, frames=frames)[:] == stacked.to_time_steps()
