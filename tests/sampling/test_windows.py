import copy
import pickle

import attrs
import numpy as np
import pytest

import garage_batches as gb
from tests.builders import assert_frozen, two_episodes
from tests.sampling.plain import chi_square, numbered, segment


def test_without_padding_only_whole_windows_are_drawn():
    with pytest.warns(gb.DataWarning, match=r"1 of 2 runs \(the first is run 1\).* 4 steps"):
        sampler = gb.WindowSampler(numbered([100, 4]), 5, seed=0)
    windows = sampler.sample(20)
    assert len(sampler) == 96
    assert windows.observations.shape == (20, 5)
    assert windows.observations.max() <= 100
    assert all(mask.all() for mask in windows.valids.values())


@pytest.mark.parametrize(("padding", "fill"), [("zero", (0, 0)), ("repeat", (1004, 1005))])
def test_with_padding_every_step_has_a_window(padding, fill):
    sampler = gb.WindowSampler(numbered([100, 4]), 5, padding=padding)
    window = sampler[100]
    assert len(sampler) == 104
    assert window.valids["observations"].tolist() == [[True, True, True, True, False]]
    assert window.observations.tolist() == [[1001, 1002, 1003, 1004, fill[0]]]
    assert window.next_observations.tolist() == [[1002, 1003, 1004, 1005, fill[1]]]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("padding", ["zero", "repeat"])
def test_terminals_are_false_at_padding(padding, device):
    if device:
        pytest.importorskip("torch")
    windows = gb.WindowSampler(numbered([2, 1, 1]), 3, padding=padding, device=device)[:]
    assert windows.terminals.tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]]


def test_terminals_need_the_step_types():
    assert gb.WindowSampler(numbered([2]), offsets={"actions": [0]})[:].terminals is None


@pytest.mark.parametrize("padding", ["zero", "repeat"])
def test_retrace_stops_at_each_ending_if_the_masks_truncate_it(padding):
    """Runs that terminate, time out and are cut, with every value at 10."""
    windows = gb.WindowSampler(numbered([2, 2, 2]), 3, padding=padding)[::2]
    real, values = windows.valids["next_observations"], np.full((3, 3), 10.0)
    flags = windows.terminals, ~np.roll(real, -1, axis=1)
    targets = gb.functional.retrace(windows.rewards, values, values, *flags, 0 * values, gamma=0.5)
    assert targets[real].tolist() == [1 + 2 / 2, 2, 1001 + 1007 / 2, 1007, 2001 + 2007 / 2, 2007]


def test_a_window_longer_than_every_run_is_refused():
    with pytest.raises(ValueError, match="spans 5 steps, but the longest run has 4"):
        gb.WindowSampler(numbered([4]), 5)


@pytest.mark.parametrize(("padding", "anchors"), [(None, [1, 38]), ("zero", [3, 40])])
def test_windows_are_equally_likely_whatever_the_length_of_their_run(padding, anchors):
    sampler = gb.WindowSampler(numbered([3, 40]), 3, padding=padding, seed=0)
    firsts = [*range(1, anchors[0] + 1), *range(1001, anchors[1] + 1001)]
    assert (
        0.4 < chi_square(sampler.sample(50_000).observations[:, 0], dict.fromkeys(firsts, 1)) < 1.8
    )


def test_a_history_of_observations_with_a_chunk_of_rewards():
    offsets = {"observations": [-1, 0], "rewards": range(3)}
    inside = gb.WindowSampler(numbered([5, 4]), offsets=offsets)[:]
    assert inside.observations.tolist() == [[1, 2], [2, 3], [1001, 1002]]
    assert inside.rewards.tolist() == [[2, 3, 4], [3, 4, 5], [1002, 1003, 1004]]
    assert inside.actions is inside.next_observations is inside.agent_infos is None
    padded = gb.WindowSampler(numbered([5, 4]), offsets=offsets, padding="repeat")[[4, 5]]
    assert padded.observations.tolist() == [[4, 5], [1001, 1001]]
    assert padded.rewards.tolist() == [[5, 5, 5], [1001, 1002, 1003]]
    assert {name: mask.tolist() for name, mask in padded.valids.items()} == {
        "observations": [[1, 1], [0, 1]],
        "rewards": [[1, 0, 0], [1, 1, 1]],
    }


def test_offsets_may_be_a_tensor(torch, device):
    offsets = {"observations": torch.arange(-1, 1, device=device)}
    assert gb.WindowSampler(numbered([2]), offsets=offsets)[:].observations.tolist() == [[1, 2]]


def test_attached_arrays_and_episode_infos_come_along():
    batch = two_episodes(episode_infos={"task": [7, 8]})
    batch = batch.with_agent_infos(to_go=np.array([4, 3, 2, 1, 3, 2, 1]))
    windows = gb.WindowSampler(batch, 3, padding="zero")[[2, 4]]
    assert windows.agent_infos["to_go"].tolist() == [[2, 1, 0], [3, 2, 1]]
    assert windows.episode_infos["task"].tolist() == [[7, 7, 0], [8, 8, 8]]


def test_a_segment_gives_windows_of_its_valid_steps():
    windows = gb.WindowSampler(segment(), 2, padding="zero")[:4]
    assert windows.observations.tolist() == [[1, 2], [2, 0], [11, 0], [21, 22]]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({}, "either length or offsets"),
        ({"length": 2, "offsets": {"actions": [0]}}, "either length or offsets"),
        ({"length": 0}, "length must be a positive integer"),
        ({"length": 10**12, "padding": "zero"}, "the limit is 1000000"),
        ({"length": 2, "padding": "edge"}, "padding must be"),
        ({"offsets": {}}, "must be a dict"),
        ({"offsets": [0, 1]}, "must be a dict"),
        ({"offsets": {"action": [0]}}, "names 'action', but the fields are observations, actions"),
        *(
            ({"offsets": {"actions": steps}}, r"offsets\['actions'\] must list")
            for steps in ([], 3, [0.5], [[0]], [[0], 1], [True], [-(2**63)], range(10**30), "ab")
        ),
    ],
)
def test_bad_arguments(arguments, text):
    with pytest.raises(ValueError, match=text):
        gb.WindowSampler(two_episodes(), **arguments)


def test_bad_sources():
    with pytest.raises(ValueError, match="source is empty"):
        gb.WindowSampler(two_episodes()[:0], 1)
    with pytest.raises(TypeError, match="no order"):
        gb.WindowSampler(two_episodes().to_time_steps(), 1)


@pytest.fixture(params=[{"length": 2}, {"offsets": {"actions": [1, 0], "observations": [0]}}])
def windows(request):
    return gb.WindowSampler(two_episodes(), padding="zero", **request.param)[:]


def test_a_window_batch_is_a_frozen_value(windows):
    copies = [pickle.loads(pickle.dumps(windows, protocol)) for protocol in (2, 4, 5)]
    for same in (windows, windows[:], copy.deepcopy(windows), *copies):
        assert same == windows
        assert_frozen(same)
    assert windows != windows[::-1]
    assert windows != two_episodes()
    assert [len(window) for window in windows] == [1] * 7
    assert "7 windows" in repr(windows) and "actions 2" in repr(windows)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        windows.actions = None
    with pytest.raises(TypeError, match="read-only"):
        windows.valids["actions"] = None
    with pytest.raises(TypeError, match="unhashable"):
        hash(windows)
    with pytest.raises(TypeError, match="comes from a WindowSampler"):
        gb.WindowBatch(env_spec=windows.env_spec)


def test_a_window_batch_goes_to_torch_and_back(windows, torch, device):
    from garage_batches.torch import to_numpy, to_torch

    moved = to_torch(windows, device, torch.float64)
    assert moved.valids["actions"].device == device
    assert moved.observations.dtype == torch.float64
    assert moved == windows.to(device) != windows
    assert to_numpy(moved) == windows
    assert to_numpy(moved[np.array([3, 1])]) == windows[[3, 1]]
