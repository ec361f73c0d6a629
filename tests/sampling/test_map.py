"""`sampler.map`, crossed with every sampler, and with what takes a sampler."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import SCALAR_SPEC, assert_frozen
from tests.sampling.plain import numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

RUNS = numbered([3, 2, 4])


def windows(source, **options):
    return gb.WindowSampler(source, 3, padding="repeat", **options)


KINDS = {
    "transitions": lambda x, **options: gb.TransitionSampler(x, n_steps=2, gamma=0.5, **options),
    "windows": windows,
    "segments": lambda x, **options: gb.SegmentSampler(x, 2, **options),
    "episodes": gb.EpisodeSampler,
}
SAMPLERS = KINDS | {
    "prioritized": lambda x, seed, **options: gb.Prioritized(windows(x, **options), seed=seed),
    "mixture": lambda x, seed, **options: gb.Mixture(
        [windows(x, **options), windows(x[0])], [1, 2], seed=seed
    ),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
each_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def negated(batch):
    assert len(batch), "a function is spared empty batches"
    return batch.evolve(rewards=-batch.rewards)


def raised(batch):
    return batch.evolve(rewards=batch.rewards + 1)


@each_sampler
def test_a_mapped_sampler_gives_the_functions_of_the_others_batches(make):
    plain, mapped = make(RUNS, seed=0), make(RUNS, seed=0).map(negated).map(raised)
    assert len(mapped) == len(plain)
    sample = mapped.sample(16)
    assert sample == raised(negated(plain.sample(16)))
    assert_frozen(sample.rewards)
    assert mapped[[2, 0]].rewards.tolist() == (1 - plain[[2, 0]].rewards).tolist()
    assert len(mapped[:0]) == 0
    ours, theirs = mapped.draw(8), plain.draw(8)
    assert ours.batch == raised(negated(theirs.batch))
    for name in ("runs", "steps", "ids", "weights"):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name))


@each_sampler
def test_states_and_pickles_go_on_with_the_same_samples(make):
    mapped = make(RUNS, seed=0).map(negated)
    mapped.sample(3)
    state, copy = json.dumps(mapped.state_dict()), pickle.loads(pickle.dumps(mapped))
    expected = mapped.sample(8)
    assert copy.sample(8) == expected
    for other in (copy, make(RUNS, seed=1).map(negated)):
        other.load_state_dict(json.loads(state))
        assert other.sample(8) == expected


@each_sampler
def test_the_function_gets_batches_on_the_samplers_device(make, device):
    def checked(batch):
        assert batch.rewards.device == device
        return negated(batch)

    expected = negated(make(RUNS, seed=0).sample(8)).to(device)
    draw = make(RUNS, seed=0, device=device).map(checked).draw(8)
    assert draw.batch == expected and draw.weights.device == device


def test_mapping_windows_waits_for_no_device(device, waits):
    mapped = windows(RUNS, device=device).map(negated)
    mixture = gb.Mixture([mapped, windows(RUNS).map(negated)], [1, 1])
    with waits() as waited:
        assert mapped.sample(8).rewards.device == mixture.sample(8).rewards.device == device
    assert waited == []


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_loader_passes_over_mapped_items_once(workers, torch):
    from garage_batches.torch import BatchDataset

    dataset = BatchDataset(gb.TransitionSampler(RUNS).map(negated), 4)
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers))
    assert sorted(torch.cat([x.rewards for x in batches]).tolist()) == sorted(-RUNS.rewards)
    weighted = gb.TransitionSampler(RUNS, weights=np.arange(9) == 4).map(negated)
    with pytest.raises(ValueError, match="weights"):
        BatchDataset(weighted, 4)
    assert next(iter(BatchDataset(weighted, 2, num_batches=1))).rewards.tolist() == [-1002] * 2


def test_a_loaders_pass_still_relabels_goals(torch):
    from garage_batches.torch import BatchDataset

    line = SCALAR_SPEC.observation_space
    seen = {
        name: {"achieved_goal": getattr(RUNS, name), "desired_goal": 0 * getattr(RUNS, name)}
        for name in ("observations", "last_observations")
    }
    spec = gb.EnvSpec(spaces.Dict(achieved_goal=line, desired_goal=line), spaces.Discrete(2))
    goals = gb.Hindsight(lambda a, d, _: d, 1, "final", lambda a, d, _: a == d)
    sampler = gb.TransitionSampler(RUNS.evolve(env_spec=spec, **seen), goals=goals).map(negated)
    (batch,) = BatchDataset(sampler, 9, shuffle=False)
    assert batch.rewards.tolist() == [-4] * 3 + [-1003] * 2 + [-2005] * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda x: gb.Prioritized(gb.TransitionSampler(x).map(negated), alpha=1, seed=0),
        lambda x: gb.Prioritized(gb.TransitionSampler(x), alpha=1, seed=0).map(negated),
    ],
    ids=["inside", "outside"],
)
def test_priorities_hold_on_either_side_of_a_map_over_a_buffer_that_starts_empty(make):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 32)
    sampler = make(buffer)
    buffer.extend(RUNS)
    mixture = gb.Mixture([sampler, gb.TransitionSampler(RUNS[0])], [3, 1], seed=0)
    draw = mixture.draw(400)
    rewards = draw.batch.rewards
    sampler.update(draw.ids, 1.0 * (rewards == -2) + 4.0 * (rewards == -1001))
    restored = make(buffer)
    restored.load_state_dict(sampler.state_dict())
    draw = restored.draw(64, beta=1)
    assert set(zip(draw.batch.rewards, draw.weights, strict=True)) == {(-2, 1), (-1001, 0.25)}
    assert sampler[:2].rewards.tolist() == [-1, -2]


@each_kind
def test_a_mixture_takes_a_map_over_an_empty_buffer(make):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 32)
    members = [make(RUNS).map(raised), make(buffer).map(raised)]
    mixture = gb.Mixture(members, [1, 1], seed=0)
    with pytest.raises(AssertionError, match="add steps first"):
        gb.Mixture([make(buffer).map(negated)], [1])
    buffer.extend(RUNS)
    plain = gb.Mixture([make(RUNS), make(buffer)], [1, 1], seed=0)
    assert np.array_equal(mixture.sample(8).rewards, plain.sample(8).rewards + 1)


@each_kind
def test_a_small_share_never_gives_the_function_an_empty_batch(make):
    mapped = gb.Mixture([make(RUNS), make(RUNS).map(negated)], [1000, 1], seed=0)
    assert mapped.sample(4) == gb.Mixture([make(RUNS), make(RUNS)], [1000, 1], seed=0).sample(4)
    assert np.array_equal(mapped[-1].rewards, -make(RUNS)[-1].rewards)


def arm(joints, start):
    """One run, whose joints count up from `start`, and whose action is the next state."""
    states = np.arange(start, start + 4, dtype=np.float32)[:, None].repeat(joints, 1)
    space = spaces.Box(0, 99, (joints,))
    return gb.TrajectoryBatch.from_arrays(
        env_spec=gb.EnvSpec(spaces.Dict({f"q{joints}": space}), space),
        observations={f"q{joints}": states[:-1]},
        last_observations={f"q{joints}": states[-1:]},
        actions=states[1:],
        rewards=[0] * 3,
        terminals=[False, False, True],
        lengths=[3],
    )


def chunks(source):
    offsets = {"observations": [0], "actions": [0, 1]}
    return gb.WindowSampler(source, offsets=offsets, padding="repeat")


def common(batch):
    (state,) = batch.observations.values()
    widths = [(0, 0), (0, 0), (0, 3 - state.shape[-1])]
    return batch.evolve(
        observations={"state": np.pad(state, widths)}, actions=np.pad(batch.actions - state, widths)
    )


def test_a_mixture_compares_its_members_after_their_maps():
    members = [chunks(arm(2, 10)), chunks(arm(3, 50))]
    with pytest.raises(ValueError, match="equal nests and shapes"):
        gb.Mixture(members, [1, 1])
    with pytest.raises(ValueError, match=r"observations\['state'\] is of shape \(1, 3\)"):
        gb.Mixture([members[0].map(common), members[1]], [1, 1])
    mixture = gb.Mixture([x.map(common) for x in members], [1, 1], seed=0)
    batch = mixture[[0, 5]]
    assert batch.observations["state"].tolist() == [[[10, 10, 0]], [[52, 52, 52]]]
    assert batch.actions.tolist() == [[[1, 1, 0], [2, 2, 0]], [[1, 1, 1], [1, 1, 1]]]
    assert batch.valids["actions"].tolist() == [[True, True], [True, False]]
    assert batch.env_spec.action_space == spaces.Box(-np.inf, np.inf, (3,))
    assert mixture.sample(4).actions[:, 0, 2].tolist() == [0, 0, 1, 1]


def test_names_in_another_order_are_refused_until_a_map_changes_that_field(tmp_path):
    def named(folder, names):
        gb.save(arm(2, 0), tmp_path / folder, metadata={"features": {"action": {"names": names}}})
        return chunks(gb.Dataset(tmp_path / folder))

    a, b = named("a", ["elbow", "grip"]), named("b", ["grip", "elbow"])
    scaled = b.map(gb.Normalizer.fit(b, "actions").apply)
    for other in (scaled, b.map(lambda x: x.evolve(observations={"q2": -x.observations["q2"]}))):
        with pytest.raises(gb.BatchError, match="another order"):
            gb.Mixture([a, other], [1, 1])
    swapped = b.map(lambda x: x.evolve(actions=x.actions[..., ::-1]))
    assert len(gb.Mixture([a, swapped], [1, 1])) == 6


def test_what_is_unknown_goes_through_a_map_unless_it_is_settled():
    rows = {"observations": np.zeros((4, 1)), "actions": np.ones((4, 1)), "terminals": [0, 0, 0, 1]}
    sampler = windows(gb.read(rows, format="d4rl"))
    doubled = sampler.map(lambda x: x.evolve(actions=2 * x.actions))
    for holder in (doubled, gb.Prioritized(doubled), gb.Mixture([doubled], [1])):
        with pytest.raises(gb.UnknownError, match="rewards"):
            holder.sample(2).rewards  # noqa: B018
    paid = sampler.map(lambda x: x.evolve(rewards=x.actions[..., 0]))
    assert gb.Mixture([paid], [1]).sample(1).rewards.tolist() == [[1, 1, 1]]


def test_a_function_that_breaks_its_contract_is_refused():
    sampler = windows(RUNS)
    with pytest.raises(TypeError, match="needs a function"):
        sampler.map({"actions": abs})
    with pytest.raises(TypeError, match="must return a WindowBatch, but gave a dict"):
        sampler.map(lambda x: {"actions": x.actions})
    with pytest.raises(gb.BatchError, match="made 1 of 4"):
        sampler.map(lambda x: x[:1]).sample(4)
    with pytest.raises(gb.BatchError, match=r"the same spec.*action_space"):
        sampler.map(lambda x: x.evolve(actions=np.zeros((len(x), 3, len(x))))).sample(4)
    with pytest.raises(TypeError, match="maps a WindowSampler"):
        sampler.map(negated).update([0], [1.0])
    with pytest.raises(TypeError, match="got a Mixture"):
        gb.Prioritized(gb.Mixture([sampler], [1]).map(negated))
