import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from tests.builders import FIRST, MID, TERMINAL, assert_frozen, runs, two_episodes
from tests.sampling.plain import numbered, segment


def test_a_cropped_run_is_cut_or_resumed_and_has_its_true_final_observation(device):
    expected = runs([[1, 2, 3], [102, 103, 104]], [MID, gb.StepType.TIMEOUT])
    cropped = gb.crop(two_episodes(), starts=[0, 1], stops=[2, 99])
    assert cropped.observations.tolist() == expected.observations.tolist()
    assert cropped.last_observations.tolist() == [3, 104]
    assert cropped.step_types.tolist() == [FIRST, MID, MID, gb.StepType.TIMEOUT]
    assert (cropped.lengths.tolist(), cropped.from_reset.tolist()) == ([2, 2], [True, False])
    assert_frozen(cropped)
    assert gb.crop(two_episodes().to(device), starts=[0, 1], stops=[2, 99]) == cropped.to(device)


@given(gbst.trajectory_batches(min_size=1, reward_shapes=gbst.reward_shapes()), st.data())
def test_a_crop_is_a_slice_of_each_runs_steps(batch, data):
    lengths, starts, stops = batch.lengths.tolist(), [], []
    for length in lengths:
        start = data.draw(st.integers(0, length - 1))
        stop = data.draw(st.integers(start + 1, length))
        starts.append(data.draw(st.sampled_from([start, start - length])))
        stops.append(data.draw(st.sampled_from([stop, stop - length or length + 5])))
    cropped = gb.crop(batch, starts=starts, stops=stops)
    assert gb.TrajectoryBatch(**cropped._arguments()) == cropped
    for run, part, start, stop in zip(batch, cropped, starts, stops, strict=True):
        assert part.to_time_steps() == run.to_time_steps()[start:stop]
        assert part.from_reset[0] == (run.from_reset[0] and start % run.num_steps == 0)
    assert gb.crop(batch) == batch


def test_a_dataset_is_cropped_into_a_batch(tmp_path):
    gb.save(two_episodes(), tmp_path)
    with gb.Dataset(tmp_path) as dataset:
        assert gb.crop(dataset, starts=-1).observations.tolist() == [4, 103]
        assert gb.step_numbers(dataset).tolist() == [0, 1, 2, 3, 0, 1, 2]


def test_cropping_the_end_clears_the_mark_of_a_missing_final_observation():
    batch = numbered([3, 3], episode_infos={"last_observation_missing": [True, True]})
    infos = gb.crop(batch, starts=1, stops=[3, 2]).episode_infos_by_episode
    assert infos["last_observation_missing"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"starts": 3}, r"no step of run 1, which has 3: they give \[3:3\]"),
        ({"starts": [2, 0], "stops": -2}, "no step of run 0"),
        ({"stops": 0}, "no step of run 0"),
        ({"stops": 1.5}, "stops must be an integer"),
        ({"starts": [0, 0, 0]}, "starts must be an integer, or one for each of the 2 runs"),
    ],
)
def test_bad_crops(bounds, message):
    with pytest.raises(ValueError, match=message):
        gb.crop(two_episodes(), **bounds)


def test_step_numbers(device):
    assert gb.step_numbers(two_episodes()).tolist() == [0, 1, 2, 3, 0, 1, 2]
    numbers = gb.step_numbers(segment().to(device))
    assert (numbers.tolist(), numbers.device) == ([[0, 1, 0, 0], [0, 1, 2, 3]], device)
    with pytest.raises(TypeError, match="no order"):
        gb.step_numbers(two_episodes().to_time_steps())


@given(gbst.segment_batches())
def test_a_segments_step_numbers_count_through_its_runs(batch):
    expected = [t for length in batch.to_trajectories().lengths.tolist() for t in range(length)]
    assert gb.step_numbers(batch)[batch.valids].tolist() == expected


@given(gbst.segment_batches(min_size=1), st.data())
def test_a_time_slice_holds_those_calls(batch, data):
    start = data.draw(st.integers(0, batch.shape[1] - 1))
    stop = data.draw(st.integers(start + 1, batch.shape[1]))
    part = batch[:, start:stop]
    assert gb.SegmentBatch(**part._arguments()) == part
    calls = np.broadcast_to(np.arange(batch.shape[1]), batch.shape)[batch.valids]
    assert part.to_time_steps() == batch.to_time_steps()[(calls >= start) & (calls < stop)]
    assert part.episode_starts.tolist() == batch.episode_starts[:, start:stop].tolist()
    assert batch[0, start:stop] == part[0]
    assert_frozen(part)


def test_a_time_slice_on_a_device(device):
    part = segment().to(device)[:, 1:3]
    assert part.step_types.tolist() == [[TERMINAL, MID], [MID, MID]]
    assert part.last_observations.tolist() == [11, 24]
    assert part == segment()[:, 1:3].to(device)


@pytest.mark.parametrize("calls", [slice(2, 2), slice(9, None), slice(None, None, 2)])
def test_a_time_slice_needs_consecutive_calls(calls):
    with pytest.raises(IndexError, match="consecutive calls"):
        segment()[:, calls]


def test_one_call_is_selected_with_a_slice_too():
    with pytest.raises(TypeError, match=r"segment\[:, 3:4\], not with 1"):
        segment()[:, 1]


def test_episode_infos_may_be_lists(tmp_path):
    gb.save(two_episodes(), tmp_path / "data")
    for source in (two_episodes(), gb.Dataset(tmp_path / "data")):
        tagged = source.with_episode_infos(task=["a", "bc"], ids={"seed": [2**63 + 1, 3]})[:]
        assert tagged.episode_infos_by_episode["task"].tolist() == ["a", "bc"]
        assert tagged.episode_infos_by_episode["ids"]["seed"].tolist() == [2**63 + 1, 3]
        with pytest.raises(gb.BatchError, match=r"episode_infos\['x'\] cannot become one array"):
            source.with_episode_infos(x=[[1], [1, 2]])


def test_with_episode_infos(device):
    batch = two_episodes(episode_infos={"id": [1, 2], "won": [0, 1], "_won": [False, True]})
    for source in (batch, batch.to(device)):
        tagged = source.with_episode_infos(won=np.array([True, False]))
        assert list(tagged.episode_infos_by_episode) == ["id", "won"]
        assert tagged.episode_infos["won"].tolist() == [True] * 4 + [False] * 3
    with pytest.raises(gb.BatchError, match="'won' in episode_infos has batch size 7"):
        batch.with_episode_infos(won=np.ones(7))
