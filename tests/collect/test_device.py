import functools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import garage_batches as gb
from garage_batches.core.nest import leaves, map_leaves
from tests.builders import SCALAR_SPEC
from tests.collect import simulators as sim
from tests.collect.envs import DISABLED, MODES, NESTED, NEXT, SAME, Sampled, vector

CHOICE, GRID = spaces.Discrete(4), spaces.Box(0, 1, (10, 2))


@pytest.fixture
def tensor(torch, device):
    return functools.partial(torch.tensor, device=device)


@pytest.mark.parametrize(("num_envs", "length"), [(2, 1), (4, 6)])
@pytest.mark.parametrize(
    "space", [CHOICE, GRID, spaces.Tuple([CHOICE, GRID]), spaces.Dict(a=CHOICE, b=GRID)]
)
def test_minibatches_of_nested_observations(torch, device, tensor, space, num_envs, length):
    builder = gb.SegmentBuilder(gb.EnvSpec(space, CHOICE), num_envs, length, device=device)
    batched = batch_space(space, num_envs)
    batched.seed(0)
    given = [batched.sample() for _ in range(length + 1)]
    builder.start(map_leaves(tensor, given[0]))
    zeros = tensor([0] * num_envs)
    for t in range(length):
        place = tensor([[env, t] for env in range(num_envs)])
        observations = map_leaves(tensor, given[t + 1])
        builder.add(zeros, observations, zeros, zeros, zeros, agent_infos={"place": place})
    drawn = list(gb.minibatches(builder.build(), 2, seed=0))
    assert len(drawn) == num_envs * length // 2
    for steps in drawn:
        rows = [
            map_leaves(lambda x, e=e: x[e], given[t])
            for e, t in steps.agent_infos["place"].tolist()
        ]
        expected = map_leaves(lambda *xs: tensor(np.stack(xs)), *rows)
        for (_, x), (_, y) in zip(leaves(steps.observations), leaves(expected), strict=True):
            assert (x.dtype, x.device) == (y.dtype, device)
            assert torch.equal(x, y)


@pytest.mark.parametrize("mode", MODES)
def test_a_device_builder_equals_a_numpy_one(device, mode):
    from garage_batches.torch import to_numpy

    space = spaces.Dict({**NESTED.spaces, "depth": spaces.Box(1, 60000, (2,), np.uint16)})
    env = vector([functools.partial(Sampled, space)] * 3, mode)
    spec = gb.EnvSpec.from_env(env)
    builders = [
        gb.SegmentBuilder(spec, 3, 9, device=d, autoreset_mode=mode) for d in (None, device)
    ]
    observations, _ = env.reset(seed=0)
    for builder in builders:
        builder.start(observations)
    for _ in range(2):
        for t in range(9):
            outcome = env.step([0, 1, 0])
            for builder in builders:
                builder.add(
                    [0, 1, 0], *outcome, agent_infos={"say": ["a" * t] * 3, "x": [t or 0.5] * 3}
                )
            if mode is DISABLED and (mask := outcome[2] | outcome[3]).any():
                observations, _ = env.reset(options={"reset_mask": mask})
                for builder in builders:
                    builder.start(observations, mask=mask)
        on_host, on_device = (builder.build() for builder in builders)
        assert on_device.rewards.device == device
        assert on_host.dones.any()
        assert to_numpy(on_device) == on_host


def test_a_simulators_tensors_never_come_to_the_host(torch, device, tensor, monkeypatch):
    builder = gb.SegmentBuilder(SCALAR_SPEC, 2, 2, device=device, autoreset_mode=SAME)
    value = tensor([1.0, 2.0], requires_grad=True)
    ended, never = tensor([False, True]), tensor([False, False])
    infos = {"final_obs": tensor([np.nan, 7]), "final_info": {"won": ended}}
    numpy = torch.Tensor.numpy

    def refuse(x, *_, **__):  # indices go the other way through pinned memory
        staged = x.is_cpu and (x.is_pinned() or not x.numel())  # nothing is pinned for no entries
        return numpy(x) if staged else pytest.fail("copied to the host")

    with monkeypatch.context() as patch:
        for name in ("numpy", "cpu", "__array__"):
            patch.setattr(torch.Tensor, name, refuse)
        builder.start(tensor([0.0, 5.0]))
        builder.add(tensor([0, 1]), tensor([1, 6]), value, never, never, agent_infos={"v": value})
        builder.add(tensor([0, 1]), tensor([2, 20]), value, never, ended, infos)
        segment = builder.build()
    assert segment.observations.tolist() == [[0, 1, 2], [5, 6, 20]]
    assert segment.timeout_observations.tolist() == [7]
    assert segment.env_infos["_won"].tolist() == [[False, False], [False, True]]
    assert not (segment.rewards.requires_grad or segment.agent_infos["v"].requires_grad)


def test_a_built_segment_shares_nothing_with_the_builder(device):
    builder = gb.SegmentBuilder(SCALAR_SPEC, 1, 1, device=device)
    builder.start([0])
    builder.add([0], [1], [1], [False], [False])
    first = builder.build()
    first.observations[:] = -1
    first.from_reset[:] = True
    builder.add([1], [2], [2], [False], [False])
    second = builder.build()
    second.from_reset[:] = True
    builder.add([1], [3], [2], [False], [False])
    assert (first.actions.tolist(), second.observations.tolist()) == ([[0]], [[1, 2]])
    assert builder.build().valids.all()


@pytest.mark.parametrize(
    ("space", "values", "dtype", "phrase"),
    [
        (spaces.Box(0, 255, (), np.uint8), [0, 256], "int64", "environment 1: .* has 256"),
        (spaces.Box(0, 9, (), np.uint64), [0, -1], "int8", "environment 1: .* has -1"),
        (CHOICE, [0, 4], "uint16", "environment 1: .* has 4"),
        (CHOICE, [0, 1], "float32", "must hold integers"),
        (spaces.Box(0, 1, ()), [0, np.nan], "bfloat16", "environment 1: .* has NaN"),
    ],
)
def test_bad_values_on_the_device_are_named(torch, device, tensor, space, values, dtype, phrase):
    builder = gb.SegmentBuilder(gb.EnvSpec(space, CHOICE), 2, 1, device=device)
    with pytest.raises(gb.BatchError, match=phrase):
        builder.start(tensor(values, dtype=getattr(torch, dtype)))


def test_text_stays_on_the_host_and_is_no_number(device):
    spec = gb.EnvSpec(spaces.Text(3), spaces.Box(0, 255, (), np.uint8))
    builder = gb.SegmentBuilder(spec, 2, 1, device=device)
    builder.start(("a", "b"))
    with pytest.raises(gb.BatchError, match="must hold integers"):
        builder.add(["1", "2"], ("c", "d"), [0, 0], [0, 1], [0, 0])
    builder.add([1, 2], ("c", "def"), [0, 0], [0, 1], [0, 0])
    segment = builder.build()
    assert segment.observations.tolist() == [["a", "c"], ["b", "def"]]
    assert segment.final_observations.tolist() == ["def"]


def moved(value, tensor):
    """A simulator's outcome as a GPU simulator would give it."""
    if isinstance(value, dict):
        return {key: moved(x, tensor) for key, x in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value)(moved(x, tensor) for x in value)
    return tensor(value) if isinstance(value, (np.ndarray, np.float32)) else value


@pytest.mark.parametrize(
    ("cls", "mode"),
    [
        *((cls, mode) for cls in (sim.ManiSkill, sim.IsaacLabWithFinals) for mode in (None, SAME)),
        (sim.EnvPool, NEXT),
        (sim.StableBaselines, SAME),
    ],
)
def test_an_add_waits_once_and_a_build_never(torch, device, tensor, waits, cls, mode):
    from garage_batches.torch import to_numpy

    env = cls()
    builder = gb.SegmentBuilder(SCALAR_SPEC, 3, 9, device=device, autoreset_mode=mode)
    builder.start(tensor(env.reset()[0]))
    actions, h = tensor([0, 1, 0]), torch.ones(3, 2, device=device)
    agent_infos = {"state": (h, h), "some": h, "_some": actions > 0, "host": [0.5] * 3}
    for _ in range(9):
        outcome = moved(env.step(None), tensor)
        with waits() as waited:
            builder.add(actions, *outcome, agent_infos=agent_infos)
        assert len(waited) == 1
    with waits() as waited:
        segment = builder.build()
    assert waited == []
    with waits() as waited:
        values = {"last_values": segment.last_observations}
        values["timeout_values"] = segment.timeout_observations
        gb.gae(segment, segment.rewards, gamma=0.9, gae_lambda=0.9, **values)
    assert len(waited) <= 4
    infos = {} if cls is sim.StableBaselines else to_numpy(segment).env_infos
    assert sim.record_of(to_numpy(segment).evolve(env_infos=infos)) == sim.true_record(env)
    assert segment.agent_infos["_some"][:, 0].tolist() == [False, True, False]


def test_evidence_and_faults_among_tensors_are_found(device, tensor):
    def two_calls(mode, infos, reward=0):
        builder = gb.SegmentBuilder(SCALAR_SPEC, 2, 2, device=device, autoreset_mode=mode)
        builder.start([0, 0])
        zeros, seen = tensor([0, 0]), tensor([1.0, 2.0])
        builder.add(zeros, seen, zeros, tensor([0, 1]), zeros, moved(infos, tensor))
        builder.add(zeros, seen, zeros + reward, zeros, zeros)
        return builder.build()

    with pytest.raises(gb.BatchError, match="environment 1 ends with no final observation"):
        two_calls(None, None)
    with pytest.raises(gb.BatchError, match="environment 1 pays"):
        two_calls(None, {"final_obs": np.float32([1, 2])}, 1)
    with pytest.raises(gb.BatchError, match="environment 1: observations has NaN"):
        two_calls(SAME, {"final_obs": np.float32([0, np.nan])})
    with pytest.raises(gb.BatchError, match="reports 'final_obs'"):
        two_calls(NEXT, {"final_obs": np.float32([1, 3])})
    assert "final_obs" in two_calls(None, {"final_obs": np.float32([9, 2])}).env_infos
    with pytest.raises(gb.BatchError, match="environment 1: terminated has 2"):
        builder = gb.SegmentBuilder(SCALAR_SPEC, 2, 2, device=device)
        builder.start([0, 0])
        builder.add([0, 0], [0, 0], [0, 0], tensor([0, 2]), [0, 0])


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_leaves_are_built(device, tensor, waits, dtype):
    spec = gb.EnvSpec(spaces.Box(1, 60000, (1,), dtype), CHOICE)
    builder = gb.SegmentBuilder(spec, 2, 1, device=device, autoreset_mode=SAME)
    depth, zeros, ended = tensor(dtype([[1], [60000]])), tensor([0, 0]), tensor([False, True])
    builder.start(depth)
    with waits() as waited:
        builder.add(zeros, depth, zeros, ended, zeros, {"final_obs": depth, "depth": depth})
    segment = builder.build()
    assert len(waited) == 1
    assert segment.final_observations.tolist() == [[60000]]
    assert segment.env_infos["depth"].tolist() == [[[1]], [[60000]]]


def test_calls_under_inference_mode_spoil_no_later_ones(torch, device, tensor):
    def add():
        x = tensor([1.0])
        builder.add(tensor([0]), x, x, [True], [False], {"final_obs": x}, agent_infos={"v": x})

    with torch.inference_mode():
        builder = gb.SegmentBuilder(SCALAR_SPEC, 1, 2, device=device, autoreset_mode=SAME)
        builder.start(tensor([0.0]))
        add()
    add()
    with torch.inference_mode():
        first = builder.build()
    add()
    for segment in (first, builder.build()):
        tensors = [segment.observations, segment.final_observations, segment.agent_infos["v"]]
        tensors += [segment.actions, segment.rewards, segment.valids, segment.step_types]
        assert not any(x.is_inference() for x in tensors)


def test_a_device_without_float64_takes_float64_values(torch, device_without_float64):
    builder = gb.SegmentBuilder(SCALAR_SPEC, 1, 3, device=device_without_float64)
    builder.start([0.5])
    for x, info in (([1.5], [1]), (np.array([2.5]), [0.5]), (torch.tensor([3.5]).double(),) * 2):
        builder.add([0], x, x, [False], [False], {"x": info})
    segment = builder.build()
    assert segment.rewards.tolist() == [[1.5, 2.5, 3.5]]
    assert segment.env_infos["x"].tolist() == [[1, 0.5, 3.5]]
