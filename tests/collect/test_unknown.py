"""Final observations that a simulator does not report, and unknowns in the two buffers."""

import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from tests.builders import SCALAR_SPEC, TERMINAL, TIMEOUT, two_episodes
from tests.collect import simulators as sim
from tests.collect.envs import SAME, constant, seen
from tests.collect.test_autoreset import built

MISSING, FINALS = "last_observation_missing", "final_observations"
LIMITED = gb.EnvSpec(SCALAR_SPEC.observation_space, SCALAR_SPEC.action_space, 3)


def silent():
    """Its episodes see 1, 2 and terminate; 11, 12 and time out; and so on. No final is reported."""
    return sim.IsaacLab(declared=True, lengths=[[2, -2]])


def by_a_builder():
    return built(silent(), SAME, 5).to_trajectories()


def by_a_collector():
    return gb.Collector(silent(), lambda _: [0]).segment(5).evolve().to_trajectories()


def by_a_recorder():
    env = gb.Recorder(silent())
    env.reset()
    for _ in range(5):
        env.step([0])
    return env.drain(cut=True)


def by_a_buffer():
    env, buffer = silent(), gb.TrajectoryBuffer(SCALAR_SPEC, 20, num_envs=1, autoreset_mode=SAME)
    buffer.start(env.reset()[0])
    for _ in range(5):
        buffer.add([0], *env.step([0]))
    assert buffer.unknown == {FINALS}
    return buffer.to_trajectories()


def by_segments_in_a_buffer():
    collector, buffer = gb.Collector(silent(), lambda _: [0]), gb.TrajectoryBuffer(SCALAR_SPEC, 20)
    for _ in range(5):
        buffer.extend(collector.segment(1))
    return buffer.to_trajectories()


@pytest.mark.parametrize(
    "collect", [by_a_builder, by_a_collector, by_a_recorder, by_a_buffer, by_segments_in_a_buffer]
)
def test_a_final_observation_that_is_not_reported_is_marked(collect):
    runs = collect()
    assert seen(runs) == [[1, 2, 2], [11, 12, 12], [21, 22]]
    assert runs.total_rewards.tolist() == [5, 25, 22]
    assert list(runs.episode_infos_by_episode) == [MISSING]
    assert runs.episode_infos_by_episode[MISSING].tolist() == [True, True, False]
    assert [run.unknown for run in runs] == [set(), {FINALS}, set()]
    with pytest.raises(gb.UnknownError):
        runs.next_observations  # noqa: B018
    assert gb.TransitionSampler(runs, gamma=0.5)[:].observations.tolist() == [1, 2, 11, 21]


@pytest.mark.parametrize("wrap", [lambda env: env, gb.FrameStack(2).wrap])
def test_whole_episodes_keep_their_returns_and_their_marks_across_storages(wrap):
    env = wrap(sim.IsaacLab(declared=True, lengths=[[-600, 3], [-3]]))
    episodes = gb.Collector(env, constant(env)).episodes(3)
    assert episodes.lengths.tolist() == [600, 3, 3]
    assert episodes.total_rewards.tolist() == [sum(range(2, 602)), 12 + 13 + 14, 3009]
    assert episodes.episode_infos_by_episode[MISSING].all()
    assert episodes.unknown == {FINALS}


def test_only_a_time_out_leaves_a_segment_unable_to_bootstrap():
    collector = gb.Collector(silent(), lambda _: [0])
    terminating, timing_out = collector.segment(3), collector.segment(1)
    options = {"gamma": 1.0, "gae_lambda": 1.0, "last_values": np.zeros(1)}
    assert gb.gae(terminating, np.zeros((1, 3)), **options).tolist() == [[5, 3, 12]]
    with pytest.raises(gb.UnknownError):
        timing_out.timeout_observations  # noqa: B018


@pytest.mark.parametrize("older_style", [False, True])
def test_environments_that_report_one_and_that_do_not_may_end_together(device, older_style):
    builder = gb.SegmentBuilder(SCALAR_SPEC, 3, 1, autoreset_mode=SAME, device=device)
    builder.start([1, 2, 3])
    infos = [{"TimeLimit.truncated": True} if older_style else {} for _ in range(3)]
    infos[1]["terminal_observation"] = 7
    flags = ([True] * 3, None) if older_style else ([False] * 3, [True] * 3)
    builder.add([0] * 3, [10, 20, 30], [0] * 3, *flags, infos)
    segment = builder.build()
    assert segment.to_trajectories().last_observations.tolist() == [1, 7, 3]
    assert [row.unknown for row in segment] == [{FINALS}, set(), {FINALS}]


def test_a_frame_stack_invents_no_final_observation_for_those_that_lack_one():
    class Partly(sim.Simulator):
        def report(self, finals, ended):
            return {"final_obs": finals, "_final_obs": ended & [True, False]}

    env = gb.FrameStack(2).wrap(Partly(declared=True, lengths=[[-2], [-1]]))
    episodes = gb.Collector(env, constant(env)).episodes(4)
    assert episodes.episode_infos_by_episode[MISSING].tolist() == [False, False, True, True]
    assert episodes.last_observations[:2].tolist() == [[2, 3], [12, 13]]


def test_a_collector_on_a_device_waits_no_more_for_a_missing_final(torch, device, waits):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9, num_envs=1, autoreset_mode=SAME, device=device)
    builder = gb.SegmentBuilder(SCALAR_SPEC, 1, 2, autoreset_mode=SAME, device=device)
    zero, one = torch.zeros(1, dtype=torch.int64, device=device), torch.ones(1, device=device)
    for target in (buffer, builder):
        target.start(zero)
        target.add(zero, one, one, zero, zero)
        with waits() as waited:
            target.add(zero, one, one, zero, one > 0)
        assert len(waited) == 1
    with waits() as waited:
        assert builder.build().unknown == buffer.unknown == {FINALS}
        assert buffer.to_trajectories().unknown == {FINALS}
        gb.TransitionSampler(buffer, gamma=0.5).sample(4)
    assert waited == []


# What is left out of a path of three steps, and what is then unknown about its run.
KINDS = {
    "known": ({}, set()),
    "no rewards": ({"rewards": None}, {"rewards"}),
    "no ending": ({"step_types": None}, {"endings"}),
    "done at the limit": ({"step_types": None, "dones": np.arange(3) == 2}, {"endings"}),
    "no final": ({"observations": 3}, {FINALS}),
    "terminal with no final": ({"observations": 3, "step_types": [0, 1, TERMINAL]}, set()),
    "neither": ({"observations": 3, "step_types": None}, {"endings", FINALS}),
}


def run_of(kind, start=0):
    path = {"observations": 4, "actions": [0] * 3, "rewards": [1.0] * 3}
    path |= {"step_types": [0, 1, TIMEOUT]} | KINDS[kind][0]
    path["observations"] = np.arange(start, start + path["observations"], dtype=np.float32)
    return gb.TrajectoryBatch.from_list(LIMITED, [{k: x for k, x in path.items() if x is not None}])


def outcome(sampler, source):
    try:
        return sampler(source)[:]
    except gb.UnknownError:
        return "refused"


SAMPLERS = [
    gb.TransitionSampler,
    lambda source: gb.TransitionSampler(source, gamma=0.5),
    lambda source: gb.TransitionSampler(source, n_steps=2, gamma=0.5),
    lambda source: gb.WindowSampler(source, 2, padding="zero"),
    lambda source: gb.WindowSampler(source, offsets={"next_observations": [0]}),
]


@pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")  # of runs that are short
@given(
    kinds=st.lists(st.sampled_from([*KINDS, "added", "saved"]), min_size=1, max_size=8),
    capacity=st.integers(4, 14),
    num_envs=st.integers(1, 2),
)
def test_a_buffer_is_as_unknown_as_the_runs_that_it_holds(kinds, capacity, num_envs):
    buffer = gb.TrajectoryBuffer(LIMITED, capacity, num_envs=num_envs, autoreset_mode=SAME)
    early = [sampler(buffer) for sampler in SAMPLERS]
    slots, zeros = [], [0] * num_envs  # for each observation, its run's number and unknowns
    for number, kind in enumerate(["known", *kinds]):
        if kind == "added":  # a time-out after two steps, with no final observation
            buffer.start(zeros)
            buffer.add(zeros, zeros, zeros, zeros, zeros)
            buffer.add(zeros, zeros, zeros, zeros, [1] * num_envs)
            lanes = [((number, env), {FINALS}) for env in range(num_envs)]
            slots += [slot for slot in lanes for _ in range(2)] + lanes
        elif kind == "saved":
            with tempfile.TemporaryDirectory() as folder:
                buffer.save(folder)
                before, buffer = buffer.to_trajectories(), gb.TrajectoryBuffer.load(folder)
            assert buffer.to_trajectories() == before
            early = [None] * len(SAMPLERS)
        else:
            buffer.extend(run_of(kind, 10 * number))
            slots += [(number, KINDS[kind][1])] * 4
        held = [slot[1] for slot in slots[-capacity:] if slots[-capacity:].count(slot) > 1]
        runs = buffer.to_trajectories()
        assert buffer.unknown == runs.unknown == set().union(*held)
        assert runs.unknown == set().union(*(run.unknown for run in runs))
        for sampler, made in zip(SAMPLERS, early, strict=True):
            expected = outcome(sampler, runs)
            assert outcome(sampler, buffer) == expected
            assert made is None or outcome(lambda _, made=made: made, buffer) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_runs_come_back_as_they_went_in(kind, tmp_path):
    buffer = gb.TrajectoryBuffer(LIMITED, 9)
    buffer.extend(run_of(kind))
    buffer.save(tmp_path)
    for held in (buffer, gb.TrajectoryBuffer.load(tmp_path)):
        assert held.unknown == KINDS[kind][1]
        assert held.to_trajectories() == run_of(kind)


def test_a_file_that_contradicts_its_flags_stays_so(tmp_path):
    steps = np.arange(6, dtype=np.float32)[:, None]
    columns = {"observations": steps[:5], "next_observations": steps[1:], "actions": steps[:5]}
    flags = {"terminals": np.arange(5) > 1, "timeouts": np.arange(5) > 3}
    runs = gb.read(columns | flags | {"rewards": np.ones(5)})
    buffer = gb.TrajectoryBuffer(runs.env_spec, 20)
    buffer.extend(runs)
    buffer.save(tmp_path)
    buffer = gb.TrajectoryBuffer.load(tmp_path)
    assert "boundaries" in buffer.unknown
    assert buffer.to_trajectories() == runs
    with pytest.raises(gb.UnknownError, match="ends="):
        gb.WindowSampler(buffer, 2)


def test_a_prioritized_draw_refuses_only_while_the_buffer_holds_an_unknown():
    buffer = gb.TrajectoryBuffer(LIMITED, 8)
    sampler = gb.Prioritized(gb.TransitionSampler(buffer, gamma=0.5), seed=0)
    buffer.extend(run_of("no ending"))
    buffer.extend(run_of("known"))
    with pytest.raises(gb.UnknownError, match="unknown_ending="):
        sampler.sample(1)
    buffer.extend(run_of("known"))
    assert sampler.sample(4).discounts.tolist() == [0.5] * 4


@pytest.mark.parametrize("kind", ["no rewards", "no ending", "neither"])
def test_a_replay_buffer_is_as_unknown_as_the_batches_of_which_it_holds_a_step(kind):
    buffer, known = gb.ReplayBuffer(LIMITED, 7, seed=0), run_of("known", 10)
    buffer.add(run_of(kind), fill_missing=True)
    for _ in range(2):
        buffer.add(known, fill_missing=True)
        buffer = pickle.loads(pickle.dumps(buffer))
        assert buffer.unknown == KINDS[kind][1]
        for _ in range(5):
            steps = buffer.sample_timesteps(1)
            assert steps.unknown == KINDS[kind][1]
            assert steps.observations.item() in (0, 1, 2, 10, 11, 12)
            with pytest.raises(gb.UnknownError):
                steps.rewards, steps.terminals, steps.next_observations  # noqa: B018
    buffer.add(known[0].to_time_steps()[:1], fill_missing=True)
    steps = buffer.sample_timesteps(20)
    assert buffer.unknown == steps.unknown == set()
    assert (steps.next_observations == steps.observations + 1).all()


def test_a_replay_buffers_samples_join_and_move_without_next_observations(device):
    buffer = gb.ReplayBuffer(SCALAR_SPEC, 20, seed=0)
    buffer.add(two_episodes().to(device))
    path = {"observations": [1, 2], "actions": [0, 1], "rewards": [0, 1]}  # and no ending
    buffer.add(gb.TrajectoryBatch.from_list(SCALAR_SPEC, [path]))
    steps = gb.TimeStepBatch.concatenate(buffer.sample_timesteps(2), buffer.sample_timesteps(2))
    assert steps.rewards.device == device
    with pytest.raises(gb.UnknownError):
        steps.next_observations  # noqa: B018
