"""The main job on data sets that other people recorded: clone, settle, and compute targets."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.arrays import to_host
from garage_batches.core.nest import leaves

E, R, F = "endings", "rewards", "final_observations"
SKIP = {"on_invalid": "skip"}
# By name: what it needs, the options without which it is refused, and what it does not say.
SETS = {
    "minari/door-human-v2": ("h5py", {}, set()),
    "d4rl/door-v0_demos_clipped.hdf5": ("h5py", {}, {F}),
    "d4rl/guda-physical/10_episodes.hdf5": ("h5py", {}, {E}),
    "d3rlpy/cartpole_v1.1.0.h5": ("h5py", {}, {F}),
    "d3rlpy/cartpole_replay_old.h5": ("h5py", {}, set()),
    "imitation/cartpole_0_final.npz": ("numpy", {}, {E}),
    "sb2/expert_cartpole.npz": ("numpy", {}, {E, F}),
    "csv/cartpole-arrays/cartpole_data.csv": ("pandas", {}, {E}),
    "robomimic/robosuite-lift": ("h5py", {}, {E, R, F}),
    "maniskill/ms2-pickcube": ("h5py", {}, {E, R}),
    "maniskill/ms3-pickcube": ("h5py", {}, set()),
    "rlds/bridge": ("google_crc32c", {}, {E, F}),
    "zarr/pusht-v2": ("zarr", {}, {E, R, F}),
    "episode-npz/ivideogpt-door-lock": ("numpy", {}, {E}),
    "lerobot/derived-v30-image": ("av", {}, {E, R, F}),
    "lerobot/derived-v30-video": ("av", {}, {E, R, F}),
    "lerobot/v20-gr00t": ("av", {}, {E, F}),
    "lerobot/v21-cr5-part": ("av", SKIP, {E, R, F}),
    "lerobot/v30-rerun-novideo": ("av", {}, {E, R, F}),
}


def source_of(path):
    if path.suffix != ".csv":
        return path
    frame = pytest.importorskip("pandas").read_csv(path)
    for name in ("observation", "next_observation"):
        frame[name] = [np.float32(x.strip("[]").replace(",", " ").split()) for x in frame[name]]
    return frame


def features(torch, observations):
    """A few numbers from each member of the observations."""
    members = [x.reshape(len(x), -1)[:, :32].float() for _, x in leaves(observations)]
    return torch.cat(members, 1).tanh()


def plain_targets(runs, values, last_values):
    """Returns and advantages for a gamma of 0.9 and a lambda of 0.8, step by step."""
    returns, advantages, row = [], [], runs.num_steps
    rewards, terminals = to_host(runs.rewards).tolist(), to_host(runs.terminals)
    for length, following in reversed(list(zip(runs.lengths.tolist(), last_values, strict=True))):
        total, advantage, following = 0, 0, 0 if terminals[row - 1] else following
        for row in range(row - 1, row - 1 - length, -1):  # noqa: B020
            total = rewards[row] + 0.9 * total
            advantage = rewards[row] + 0.9 * following - values[row] + 0.9 * 0.8 * advantage
            following = values[row]
            returns.append(total)
            advantages.append(advantage)
    return returns[::-1], advantages[::-1]


@pytest.mark.real_device
@pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")
@pytest.mark.parametrize("name", SETS)
def test_cloning_needs_nothing_settled_and_targets_do(real_data, torch, device, name):
    needs, options, unknown = SETS[name]
    pytest.importorskip(needs)
    source = source_of(real_data / name)
    dataset = gb.Dataset(source, **options)
    assert dataset.unknown == unknown

    sampler = gb.TransitionSampler(dataset, device=device, seed=0)
    if E in unknown:
        assert len(sampler) == dataset.num_steps  # so each episode's last action too
    batch = sampler.sample(8)
    seen, actions = features(torch, batch.observations), features(torch, batch.actions)
    weights = torch.zeros(seen.shape[1], actions.shape[1], device=device, requires_grad=True)
    loss = ((seen @ weights - actions) ** 2).mean()
    loss.backward()
    assert ((seen @ (weights - 1e-2 * weights.grad) - actions) ** 2).mean() < loss

    if unknown:
        with pytest.raises(gb.UnknownError):
            gb.bootstrapped_returns(dataset, gamma=0.9, last_values=np.zeros(len(dataset)))
        dataset = gb.Dataset(source, **options, unknown_ending="timeout", missing_final="drop")
    if R in unknown:
        dataset = dataset.with_rewards(np.linspace(0, 1, dataset.num_steps, dtype=np.float32))
    assert not dataset.unknown
    # The ends of two runs, since frames are large.
    runs = gb.crop(dataset.select(slice(2)), starts=-6).to(device)
    values = features(torch, runs.observations).mean(1)
    last_values = features(torch, runs.last_observations).mean(1)
    returns = gb.returns_to_go(runs, gamma=0.9)
    advantages = gb.gae(runs, values, gamma=0.9, gae_lambda=0.8, last_values=last_values)
    assert returns.device == advantages.device == device
    expected = plain_targets(runs, values.tolist(), last_values.tolist())
    np.testing.assert_allclose([returns.tolist(), advantages.tolist()], expected, 1e-4, 1e-4)


def test_a_file_with_nan_in_every_episode_opens_once_that_is_mended(real_data):
    with pytest.importorskip("h5py").File(real_data / "d4rl/flow-ring-v0-idm-noise-test.hdf5") as f:
        columns = {name: x[:] for name, x in f.items()}
    runs = gb.read(columns | {"actions": np.nan_to_num(columns["actions"])})
    assert runs.unknown == {E, F}  # all three "terminate" after 5,000 steps
    assert len(gb.TransitionSampler(runs)) == 15_000


def test_a_file_of_one_row_has_no_transition(real_data):
    pytest.importorskip("h5py")
    runs = gb.read(real_data / "d4rl/flow-ring-v0-idm.hdf5")
    assert runs.total_rewards.tolist() == [pytest.approx(-3.40144)]
    assert len(runs.to_time_steps()) == 0


def test_cloning_from_video_decodes_only_the_observations(real_data, monkeypatch):
    pytest.importorskip("av")
    dataset, asked = gb.Dataset(real_data / "lerobot/derived-v30-video"), []
    table = dataset._table
    for path, column in leaves((table.steps["observations"], table.runs["last_observations"])):
        if getattr(column, "encoded", False):

            def take(rows, final=path[0], read=column.take):
                asked.append((final, rows.size))
                return read(rows)

            monkeypatch.setattr(column, "take", take)
    gb.TransitionSampler(dataset)[dataset.lengths[0] - 3 : dataset.lengths[0] + 2]
    assert asked == [(0, 5)]
