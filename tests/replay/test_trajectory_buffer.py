import functools
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.nest import map_leaves
from tests.builders import MID, SCALAR_SPEC, TERMINAL, assert_frozen, runs, two_episodes
from tests.collect.envs import (
    DISABLED,
    MODES,
    NESTED,
    NEXT,
    Counter,
    Sampled,
    counters,
    lists,
    seen,
    vector,
)
from tests.interrupts import at_every_line
from tests.sampling.plain import chi_square, numbered

PICTURES = spaces.Dict(image=spaces.Box(0, 255, (8, 8, 3), np.uint8), state=spaces.Discrete(9))


def counting(capacity=100, steps=0, **options):
    """One environment that has seen 0 to `steps`."""
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, capacity, **options)
    buffer.start(0.0)
    for t in range(steps):
        buffer.add(0, t + 1.0, 1.0, False, False)
    return buffer


def play(env, calls, *targets, move=lambda x: x):
    observations = env.reset(seed=0)[0]
    for target in targets:
        target.start(move(observations))
    for _ in range(calls):
        actions = np.ones(env.num_envs, int)
        *outcome, infos = env.step(actions)
        for target in targets:
            target.add(move(actions), *map(move, outcome), infos, agent_infos={"a": move(actions)})
        if env.metadata["autoreset_mode"] is DISABLED and (ended := outcome[2] | outcome[3]).any():
            observations = env.reset(options={"reset_mask": ended})[0]
            for target in targets:
                target.start(move(observations), mask=ended)


def played(space, mode=NEXT, capacity=500, calls=30, move=lambda x: x, **options):
    """A buffer and a segment of the same calls."""
    env = vector([functools.partial(Sampled, space)] * 3, mode)
    spec = gb.EnvSpec.from_env(env)
    buffer = gb.TrajectoryBuffer(spec, capacity, num_envs=3, autoreset_mode=mode, **options)
    builder = gb.SegmentBuilder(spec, 3, calls, autoreset_mode=mode)
    play(env, calls, buffer, builder, move=move)
    return buffer, builder.build()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", [NESTED, spaces.Text(9), spaces.Dict({})])
def test_it_holds_what_a_builder_would(space, mode):
    buffer, segment = played(space, mode, calls=280 if space is NESTED else 20, capacity=2000)
    held = buffer.to_trajectories()
    assert held == segment.to_trajectories()
    assert_frozen(held)
    assert gb.TransitionSampler(buffer, n_steps=4, gamma=0.9)[:] == gb.n_step(held, 4, gamma=0.9)
    assert gb.n_step(buffer, 4, gamma=0.9) == gb.n_step(held, 4, gamma=0.9)
    for padding in ("zero", "repeat"):
        live, still = (gb.WindowSampler(x, 5, padding=padding) for x in (buffer, held))
        assert live[:] == still[:]


@pytest.mark.parametrize("mode", MODES)
def test_segments_join_into_the_runs_of_one_long_segment(mode):
    envs = [counters((9, -4), (30,), mode=mode) for _ in range(2)]
    short, long = (gb.Collector(env, lambda _: [0, 1]) for env in envs)
    buffer = gb.TrajectoryBuffer(short.env_spec, 100, num_envs=2)
    for _ in range(24):
        buffer.extend(short.segment(1))
    assert buffer.to_trajectories() == long.segment(24).to_trajectories()


def segment_of(observations, from_reset):
    return gb.SegmentBatch.from_arrays(
        env_spec=SCALAR_SPEC,
        observations=np.float32([observations]),
        actions=[[0] * (len(observations) - 1)],
        rewards=[[1] * (len(observations) - 1)],
        step_types=[[MID] * (len(observations) - 1)],
        final_observations=np.float32([]),
        from_reset=[from_reset],
    )


@pytest.mark.parametrize(
    ("first", "from_reset", "expected"),
    [
        (2, False, [[0, 1, 2, 8, 9]]),
        (2, True, [[0, 1, 2], [2, 8], [2, 9]]),
        (7, False, [[0, 1, 2], [7, 8], [2, 9]]),
    ],
)
def test_a_segment_continues_only_its_own_run_and_so_does_add(first, from_reset, expected):
    buffer = counting(steps=2)
    buffer.extend(segment_of([first, 8], from_reset))
    buffer.add(0, 9.0, 1.0, False, False)
    assert seen(buffer.to_trajectories()) == expected


def test_whole_runs_may_use_all_the_capacity_and_cut_no_environment():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 50, num_envs=2)
    zeros = [0, 0]
    buffer.start([-1, -11])
    buffer.add(zeros, [-2, -12], zeros, zeros, zeros)
    buffer.extend(numbered([43]))
    buffer.add(zeros, [-3, -13], zeros, zeros, zeros)
    assert seen(buffer.to_trajectories()) == [[-1, -2, -3], [-11, -12, -13], [*range(1, 45)]]


def test_lanes_may_be_of_any_size():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 300, num_envs=20)
    for _ in range(3):
        buffer.extend(batch := numbered([29] * 10))
        assert buffer.to_trajectories() == batch


def test_a_dataset_goes_in_with_its_episode_infos(tmp_path):
    batch = two_episodes(episode_infos={"task": np.array(["lift", "stack it"])})
    gb.save(batch, tmp_path)
    buffer = counting(steps=1)
    buffer.extend(gb.Dataset(tmp_path))
    infos = lists(buffer.to_trajectories().episode_infos_by_episode)
    assert infos == {"task": ["", "lift", "stack it"], "_task": [False, True, True]}


def test_a_missing_final_observation_is_not_bootstrapped_from():
    buffer = counting()
    buffer.extend(two_episodes(episode_infos={"last_observation_missing": np.ones(2, bool)}))
    for sampler in (x := gb.TransitionSampler(buffer, n_steps=2, gamma=1), gb.Prioritized(x)):
        steps = sampler.sample(200)
        pairs = zip(steps.observations.tolist(), steps.next_observations.tolist(), strict=True)
        assert dict(pairs) == {1: 3, 2: 4, 3: 5, 4: 5, 101: 103, 102: 103}


def test_a_sampler_made_while_empty_follows_what_comes():
    buffer = counting()
    sampler = gb.TransitionSampler(buffer, n_steps=50, gamma=1)
    windows = gb.WindowSampler(buffer, offsets={"env_infos": {"x": [0]}})
    assert len(sampler) == len(sampler[:]) == len(buffer.to_trajectories()) == 0
    with pytest.raises(ValueError, match="buffer is empty"):
        sampler.sample(1)
    buffer.add(0, 1.0, 1.0, False, False)
    assert sampler.sample(1).rewards.dtype == np.float32
    with pytest.raises(ValueError, match=r"offsets\['env_infos'\] names 'x'"):
        windows.sample(1)
    buffer.add(0, 2.0, 1.0, True, False, {"x": 3})
    assert windows[:].env_infos["x"].tolist() == [[0], [3]]
    buffer.extend(runs([range(61)], [TERMINAL], np.full(60, 1 + 2.0**-40)))
    assert sampler[[0, 2]].rewards.tolist() == [2, 50 + 50 * 2.0**-40]


def test_infos_that_come_and_go_are_marked_and_odd_ones_stop_nothing():
    buffer = counting(capacity=4)
    for info, expected in (
        ({"a": 1}, {"a": [1]}),
        ({"a": 2.5}, {"a": [1, 2.5]}),
        ({"b": "x"}, {"a": [1, 2.5, 0], "_a": [1, 1, 0], "b": ["", "", "x"], "_b": [0, 0, 1]}),
        ({}, {"a": [2.5, 0, 0], "_a": [1, 0, 0], "b": ["", "x", ""], "_b": [0, 1, 0]}),
    ):
        buffer.add(0, 0.0, 0.0, False, False, info)
        assert lists(buffer.to_trajectories().env_infos) == expected
    with pytest.warns(gb.DataWarning, match="under 'a_numbers_1d'"):
        buffer.add(0, 0.0, 0.0, False, False, {"a": [1, 2]})
    assert buffer.to_trajectories().env_infos["a_numbers_1d"].tolist() == [[0, 0], [0, 0], [1, 2]]


def test_an_info_with_the_name_of_a_mark_is_left_out_aloud():
    buffer = counting()
    with pytest.warns(gb.DataWarning, match="has the name of the marks of 'a'"):
        buffer.extend(runs([[0, 1]], [TERMINAL], env_infos={"a": [1], "_a": [2]}))
    assert lists(buffer.to_trajectories().env_infos) == {"a": [1]}


@pytest.mark.parametrize("length", [1, 3, 20, 40])
def test_every_window_is_equally_likely_however_few_there_are(length):
    buffer = counting(capacity=1500)
    buffer.extend(numbered([99, *[2] * 450, 42, 5, 25, 41]))
    anchors = gb.WindowSampler(buffer, length)[:].observations[:, 0]
    drawn = gb.WindowSampler(buffer, length, seed=0).sample(30 * len(anchors)).observations[:, 0]
    statistic = chi_square(drawn, dict.fromkeys(anchors.tolist(), 1))
    assert statistic < 1 + 4 * (2 / (len(anchors) - 1)) ** 0.5  # four standard deviations


def test_a_buffer_with_no_item_says_why():
    sampler = gb.WindowSampler(counting(steps=3), 4)
    for drawer in (sampler, gb.Prioritized(sampler)):
        with pytest.raises(ValueError, match=r"has 3 steps, but no run .* the longest has 3"):
            drawer.sample(1)


def test_a_mixture_takes_half_from_a_file_and_half_from_the_buffer(tmp_path):
    gb.save(two_episodes(), tmp_path)
    buffer = counting()
    samplers = [gb.TransitionSampler(source) for source in (gb.Dataset(tmp_path), buffer)]
    mixture = gb.Mixture(samplers, [1, 1], seed=0)
    assert len(gb.Mixture(samplers, [1, 1e-12]).sample(4)) == 4
    buffer.add(0, -1.0, 1.0, False, False, {"x": 1})
    steps = mixture.sample(4)
    assert (steps.next_observations < 0).tolist() == [False, False, True, True]
    assert steps.env_infos["_x"].tolist() == [False, False, True, True]


@pytest.mark.parametrize("compression", ["zstd", "jpeg"])
def test_compressed_frames_are_those_that_the_store_would_give(compression, tmp_path):
    pytest.importorskip("zstandard"), pytest.importorskip("simplejpeg")
    buffer, segment = played(PICTURES, compression=compression)
    gb.save(segment.to_trajectories(), tmp_path, compression=compression)
    stored = gb.load(tmp_path)
    assert buffer.to_trajectories() == stored
    options = {"n_steps": 2, "gamma": 0.5, "frames": gb.FrameStack(3)}
    assert gb.TransitionSampler(buffer, **options)[:] == gb.TransitionSampler(stored, **options)[:]
    joined = gb.TrajectoryBuffer(buffer.env_spec, 500, num_envs=3, compression=compression)
    joined.extend(segment[:, :13])
    joined.extend(segment[:, 13:])
    assert joined.to_trajectories() == stored


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.add(2, 1.0, 1.0, False, False), gb.BatchError, "At step 2 .* actions has 2"),
        (lambda x: x.add(0, np.nan, 1.0, False, False), gb.BatchError, "observations has NaN"),
        (lambda x: x.add(0, 1.0, np.nan, False, False), gb.BatchError, "rewards has NaN"),
        (lambda x: x.add(0, [1.0], 1.0, False, False), gb.BatchError, r"has shape \(1,\)"),
        (lambda x: x.extend(two_episodes().to_time_steps()), TypeError, "no order"),
        (lambda x: x.extend(played(NESTED)[1]), gb.BatchError, "different specs"),
        (lambda x: x.extend(segment_of([1, 2], True)[[0, 0]]), gb.BatchError, "num_envs=2"),
        (
            lambda x: x.extend(two_episodes().evolve(last_observations=np.array([1e300, 0]))),
            gb.BatchError,
            "too large for float32",
        ),
        (lambda x: gb.TransitionSampler(x, weights=[1, 1]), ValueError, "Use Prioritized"),
    ],
)
def test_what_is_refused_changes_nothing(call, error, message):
    buffer = counting(steps=2)
    with pytest.raises(error, match=message):
        call(buffer)
    buffer.add(0, 3.0, 1.0, False, False)
    assert seen(buffer.to_trajectories()) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 7, "num_envs": 4}, "must be from 8 to"),
        ({"capacity": 2**50}, "capacity is 1,125"),
        ({"capacity": 1e6}, "capacity must be a positive integer"),
        ({"capacity": 2**30, "num_envs": 2**23}, "num_envs is 8,388,608"),
        ({"capacity": 9, "device": "cpu", "compression": "zstd"}, "device to the sampler"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        gb.TrajectoryBuffer(SCALAR_SPEC, **options)


def test_a_single_environment_must_be_started_after_each_end():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9)
    with pytest.raises(RuntimeError, match="a reset must come before a step"):
        buffer.add(0, 1.0, 1.0, False, False)
    buffer.start(0.0)
    buffer.add(0, 1.0, 1.0, np.True_, False)
    with pytest.raises(gb.BatchError, match="has ended, and must be reset"):
        buffer.add(0, 1.0, 1.0, False, False)


def _add_and_read(buffer):
    buffer.add([0, 0], [3, 13], [1, 1], [True, False], [False] * 2, {"x": np.ones(2)})
    return buffer.num_steps


@pytest.mark.parametrize(
    "call",
    [
        _add_and_read,
        lambda buffer: buffer.extend(PAIR_OF_ROWS),
        lambda buffer: buffer.extend(ONE_RUN),
    ],
)
def test_an_interrupt_leaves_all_of_a_call_or_none(call):
    def make():
        buffer, zeros = gb.TrajectoryBuffer(SCALAR_SPEC, 6, num_envs=2), np.zeros(2, bool)
        buffer.start(np.float32([1, 11]))
        buffer.add(np.zeros(2, int), np.float32([2, 12]), np.ones(2), zeros, zeros)
        return buffer

    def outcome(buffer):
        buffer.add([0, 0], [4, 14], [0, 0], [False] * 2, [False] * 2)
        held = buffer.to_trajectories()
        return seen(held), held.step_types.tolist(), lists(held.env_infos), buffer.num_steps

    call(finished := make())
    allowed = outcome(make()), outcome(finished)
    for interrupt in at_every_line("replay/ring", "replay/traj", "collect/step_storage"):
        buffer = make()
        with interrupt:
            call(buffer)
        assert outcome(buffer) in allowed, interrupt


ONE_RUN = runs([[7, 8, 9]], [TERMINAL], env_infos={"x": np.ones(2)})
PAIR_OF_ROWS = gb.SegmentBatch.concatenate(segment_of([2, 3], False), segment_of([7, 8], True))


def test_one_thread_may_add_while_others_sample():
    buffer, faults, done = counting(capacity=16, steps=5), [], threading.Event()
    plain = gb.TransitionSampler(buffer, n_steps=2, gamma=1, frames=gb.FrameStack(2))

    def sample(sampler):
        try:
            while not done.is_set():
                steps = sampler.sample(16)
                assert (
                    steps.next_observations[:, 1] - steps.observations[:, 1] == steps.rewards
                ).all()
                assert (np.diff(steps.next_observations) == 1).all()
        except Exception as error:
            faults.append(error)

    threads = [threading.Thread(target=sample, args=[x]) for x in (plain, gb.Prioritized(plain))]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for t in range(6, 1500):
            buffer.add(0, float(t), 1.0, False, False)
    finally:
        done.set()
        sys.setswitchinterval(interval)
    for thread in threads:
        thread.join()
    assert not faults
    assert seen(buffer.to_trajectories()) == [[*range(1484, 1500)]]


@pytest.mark.parametrize("mode", MODES)
def test_on_a_device_it_holds_and_gives_the_same(torch, device, mode, tmp_path):
    def move(nest):
        return map_leaves(lambda x: torch.tensor(x, device=device), nest)

    space = spaces.Dict(depth=spaces.Box(0, 60_000, (2,), np.uint16), nested=NESTED)
    with torch.inference_mode():
        buffer, segment = played(space, mode, 40, move=move, device=device)
    host = played(space, mode, 40)[0]
    buffer.save(tmp_path)
    loaded = gb.TrajectoryBuffer.load(tmp_path)
    for target in (buffer, loaded, host):
        target.extend(segment[:, :2])
        target.extend(segment.to_trajectories()[:1].to(device))
    assert buffer.to_trajectories() == loaded.to_trajectories() == host.to_trajectories().to(device)
    for make in (
        lambda x: gb.TransitionSampler(x, n_steps=3, gamma=0.5, frames=gb.FrameStack(2), seed=0),
        lambda x: gb.WindowSampler(x, 3, padding="zero", seed=0),
    ):
        found, expected = make(buffer).sample(9), make(host).sample(9).to(device)
        # A GPU adds the n rewards in another order.
        torch.testing.assert_close(found.rewards, expected.rewards, rtol=1e-6, atol=1e-6)
        assert found.evolve(rewards=expected.rewards) == expected


@pytest.mark.parametrize("num_envs", [None, 2])
def test_adding_waits_at_most_once_and_sampling_never(torch, device, waits, num_envs):
    shape = (num_envs,) if num_envs else ()
    buffer = gb.TrajectoryBuffer(
        SCALAR_SPEC, 8, num_envs=num_envs, autoreset_mode=NEXT, device=device
    )
    plain = gb.TransitionSampler(buffer, n_steps=2, gamma=0.5, frames=gb.FrameStack(2))
    samplers = plain, gb.Prioritized(plain), gb.WindowSampler(buffer, 2, padding="zero")
    zeros = torch.zeros(shape, device=device)
    buffer.start(zeros)
    for t in range(12):
        flags, infos = zeros + t % 4 == 2, {"x": zeros} if t % 2 else {}
        with waits() as waited:
            buffer.add(zeros.long(), zeros + t, zeros, flags, zeros.bool(), infos)
        assert len(waited) <= 1
        with waits() as waited:
            draws = [sampler.draw(4) for sampler in samplers]
        assert waited == []
    assert {draw.weights.device for draw in draws} == {device}


@pytest.mark.parametrize("kind", ["DummyVecEnv", "SubprocVecEnv"])
def test_it_takes_what_a_stable_baselines_vector_environment_returns(kind):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    makers = [lambda: Counter([2, -1]), lambda: Counter([-3], 100)]
    env = getattr(vec_env, kind)(makers, *(["fork"] if kind == "SubprocVecEnv" else []))
    buffer = gb.TrajectoryBuffer(gb.EnvSpec.from_env(env), 99, num_envs=env.num_envs)
    buffer.start(env.reset())
    action = np.zeros(2, int)
    for _ in range(4):
        buffer.add(action, *env.step(action))
    env.close()
    runs = buffer.to_trajectories()
    assert seen(runs) == [[0, 1, 2], [10, 11], [20, 21], [100, 101, 102, 103], [110, 111]]
    assert np.flatnonzero(runs.terminals).tolist() == [1]
    assert np.flatnonzero(runs.timeouts).tolist() == [2, 6]
