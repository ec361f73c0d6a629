import copy

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core import transfer
from garage_batches.core.schema import contents
from tests.batches.garage_data import KINDS, step_data
from tests.batches.test_operations import three_runs
from tests.batches.test_segments import segment
from tests.builders import SCALAR_SPEC, assert_frozen, two_episodes

torch = pytest.importorskip("torch")
from garage_batches.torch import to_numpy, to_torch  # noqa: E402

BATCHES = [cls(**make()) for cls, make in KINDS] + [three_runs(), segment()]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_round_trip_shares_no_memory(batch, device, non_blocking):
    moved = to_torch(batch, device=device, non_blocking=non_blocking)
    assert (type(moved), moved.rewards.device) == (type(batch), device)
    assert moved != batch
    back = to_numpy(moved)
    moved.observations.zero_()
    assert back == batch
    assert batch.observations.any()
    assert back.step_types.dtype == batch.step_types.dtype
    assert_frozen(back)


@pytest.mark.parametrize("batch", BATCHES)
def test_operations_stay_on_the_device(batch, device):
    moved, cls = to_torch(batch, device), type(batch)
    ones = np.ones(batch.rewards.shape)
    mask = np.arange(len(batch)) % 2 == 1
    operations = [
        lambda b: b[-1],
        lambda b: b[[1, 0, 1]],
        lambda b: b[torch.tensor([-1, 0], device=device)],
        lambda b: b[torch.tensor(mask, device=device)],
        lambda b: b.split()[1],
        lambda b: b.to_time_steps(),
        lambda b: b.with_agent_infos(a=ones, b=torch.tensor(ones, requires_grad=True)),
        lambda b: cls.concatenate(b, b.with_agent_infos(a=ones), fill_missing=True),
        lambda b: b.evolve(rewards=b.rewards * 2),
    ]
    operations += [
        getattr(cls, name) for name in ("to_trajectories", "to_episodes") if hasattr(cls, name)
    ]
    for operation in operations:
        result = operation(moved)
        assert result.step_types.device == device
        assert to_numpy(result) == operation(batch)
    for name in ("total_rewards", "padded_next_observations", "masks", "episode_starts", "valids"):
        if hasattr(cls, name):
            assert getattr(moved, name).tolist() == getattr(batch, name).tolist()
    assert moved.summary().splitlines()[1:] == batch.summary().splitlines()[1:]


def test_dtypes_are_kept_unless_floats_are_asked_to_change(device):
    batch = two_episodes(rewards=np.full(7, 16777217.0))
    assert to_torch(batch, device).rewards[0].item() == 16777217
    narrow = to_torch(batch, device, dtype=torch.float32)
    assert (narrow.rewards[0].item(), narrow.actions.dtype) == (16777216, torch.int64)
    assert to_numpy(to_torch(batch, device, torch.bfloat16)).observations.tolist()[:2] == [1, 2]
    with pytest.raises(TypeError, match="floating-point"):
        to_torch(batch, dtype=torch.int32)


def steps_with(discounts=(0.5, 0), rewards=(1.0, 2.0), **fields):
    return gb.TimeStepBatch.from_arrays(
        env_spec=SCALAR_SPEC,
        observations=np.float32([1, 2]),
        next_observations=np.float32([2, 3]),
        actions=[0, 1],
        rewards=rewards,
        terminals=[False, True],
        discounts=discounts,
        **fields,
    )


@pytest.mark.parametrize("start", ["numpy", "cpu", "device"])
@pytest.mark.parametrize(
    ("fields", "dtype", "phrase"),
    [
        ({"discounts": [1 - 1e-9, 0]}, "float32", "no longer discounts"),
        ({"discounts": [0.5, 1e-60]}, "float16", "at row 1, .* marks a termination"),
        ({"rewards": [1, 7e4]}, "float16", "rewards has 70000.0 at row 1, which becomes inf"),
        ({"rewards": [-1e39, np.inf]}, "float32", "at row 0, which becomes -inf"),
        ({"rewards": [1, 1000.0]}, "float8_e4m3fn", "has 1000.0 at row 1, .* out of range"),
        ({"rewards": [0, 1e-9]}, "float16", "becomes 0 in float16, and so do all"),
        ({"env_infos": {"x": [[np.nan, 1], [1, 7e4]]}}, "float16", r"\['x'\] has 70000.0 at row 1"),
    ],
)
def test_a_cast_that_changes_a_meaning_is_refused(device, start, fields, dtype, phrase):
    steps, dtype = steps_with(**fields), getattr(torch, dtype)
    if start != "numpy":
        steps = steps.to(device if start == "device" else "cpu")
    with pytest.raises(gb.BatchError, match=phrase):
        steps.to("cpu" if start == "device" else device, dtype=dtype)


def test_an_overflow_of_float16_is_refused_on_the_device_too(device):
    with pytest.raises(gb.BatchError, match=r"rewards has 70000\.0 at row 1"):
        steps_with(rewards=[1, 7e4]).to(device).to(device, dtype=torch.float16)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
@pytest.mark.parametrize("moved", [False, True])
def test_discounts_stay_float32(device, dtype, moved):
    steps, dtype = steps_with(discounts=[0.999, 1e-9]), getattr(torch, dtype)
    cast = (steps.to(device) if moved else steps).to(device, dtype=dtype)
    assert (cast.rewards.dtype, cast.discounts.dtype) == (dtype, torch.float32)
    assert cast.discounts.tolist() == np.float32([0.999, 1e-9]).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ordinary_rounding_is_quiet(device, dtype):
    infos = {"odd": [np.nan, -np.inf], "small": [1e-50, 0.1], "zero": [0.0, 0.0]}
    cast = to_torch(steps_with([0.99, 1], [0.1, 65504], env_infos=infos), device, dtype)
    assert cast.rewards.tolist() == pytest.approx([0.1, 65504], rel=2**-8)
    assert len(to_torch(steps_with()[:0], device, dtype)) == 0


def test_a_cast_keeps_gradients_and_works_under_vmap():
    steps = to_torch(steps_with())
    steps.rewards.requires_grad_()
    steps.to("cpu", dtype=torch.float32).rewards.sum().backward()
    assert steps.rewards.grad.tolist() == [1, 1]
    narrowed = torch.vmap(lambda step: step.to("cpu", dtype=torch.float16).rewards)(steps)
    assert (narrowed.tolist(), narrowed.dtype) == ([1, 2], torch.float16)


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16])
def test_neither_a_non_blocking_move_nor_a_cast_on_the_device_waits(device, waits, dtype):
    steps, moved = steps_with(), to_torch(steps_with(), device)
    with waits() as waited:
        results = [steps.to(device, dtype=dtype, non_blocking=True), moved.to(device, dtype=dtype)]
    assert waited == []
    assert [to_numpy(result) for result in results] == [steps, steps]


@pytest.mark.parametrize("as_tensors", [False, True])
def test_a_device_without_float64_takes_float32(device_without_float64, as_tensors):
    steps = steps_with().to("cpu") if as_tensors else steps_with()
    assert to_numpy(steps.to(device_without_float64, dtype=torch.float32)) == steps_with()
    with pytest.raises(TypeError, match=r"rewards is float64.*dtype=torch\.float32"):
        steps.to(device_without_float64)


@pytest.mark.parametrize("where", ["meta", "cpu"])
def test_writing_one_leaf_spares_a_backward_pass_through_another(where):
    steps = to_torch(steps_with(), where, torch.float32)
    weight = torch.ones(2, device=where, requires_grad=True)
    loss = (weight * steps.observations).sum()
    steps.rewards.mul_(0.1)
    loss.backward()
    assert weight.grad.shape == (2,)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_leaves_move_and_are_indexed(device, dtype):
    depths = np.array([np.iinfo(dtype).max, 1], dtype)
    moved = to_torch(steps_with(env_infos={"depth": depths}), device)
    assert moved[[1, 0]].env_infos["depth"].tolist() == [1, np.iinfo(dtype).max]


def new_fields():
    infos = {"text": np.array(["a", "b"]), "big_endian": np.array([1, 2], ">i4")}
    steps = steps_with(None, env_infos=infos)
    return steps, copy.deepcopy(contents(steps))


def test_new_arrays_are_handed_over_as_tensors(device):
    steps, fields = new_fields()
    fields["actions"] = torch.tensor([0, 1])
    fields["next_observations"] = steps.next_observations
    handed = transfer.hand_over(gb.TimeStepBatch, SCALAR_SPEC, fields, device)
    assert to_numpy(handed) == steps
    assert handed.actions.device == handed.env_infos["big_endian"].device == device
    assert_frozen(handed)
    handed.rewards.zero_()
    handed.next_observations.zero_()
    assert fields["rewards"].any() == (device.type != "cpu")
    assert steps.next_observations.all()


def test_handing_over_does_not_wait(device, waits):
    _, fields = new_fields()
    fields["actions"], fields["env_infos"] = torch.tensor([0, 1]), {"big": np.ones((2, 1 << 17))}
    with waits() as waited:
        transfer.hand_over(gb.TimeStepBatch, SCALAR_SPEC, fields, device)
    assert waited == []


def test_arrays_that_torch_finds_awkward(device):
    spec = gb.EnvSpec(spaces.Box(0, 2**64 - 1, (), np.uint64), spaces.Text(1, charset="abcdefg"))
    backwards = np.arange(7.0)
    backwards.flags.writeable = False
    batch = two_episodes().evolve(
        env_spec=spec,
        observations=np.arange(7, dtype=np.uint64) + np.uint64(2**63),
        last_observations=np.array([8, 9], np.uint16),
        actions=np.array(list("abcdefg")),
        rewards=backwards[::-1],
        lengths=np.array([4, 3], np.uint32),
        env_infos={"big_endian": np.arange(7, dtype=">i4"), "objects": np.full(7, None)},
        episode_infos={"name": np.array(["x", "y"])},
    )
    moved = to_torch(batch, device)
    assert moved[[1]].actions.tolist() == ["e", "f", "g"]
    assert to_numpy(moved.to_time_steps()[[3, 0]]) == batch.to_time_steps()[[3, 0]]
    assert moved.padded_actions[1].tolist() == ["e", "f", "g", ""]


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.int64])
def test_tensors_of_two_dtypes_join_as_arrays_do(device, dtype):
    wide = two_episodes(rewards=np.full(7, 65535, dtype), env_infos={"n": np.full(7, 2**24 + 1)})
    narrow = two_episodes(rewards=np.full(7, -1, np.int8), env_infos={"n": np.ones(7, np.float32)})
    joined = gb.EpisodeBatch.concatenate(to_torch(wide, device), to_torch(narrow, device))
    assert joined.rewards.tolist() == [65535] * 7 + [-1] * 7
    assert joined.env_infos["n"][0].item() == 2**24 + 1


def test_one_array_in_two_fields_becomes_two_tensors(device):
    moved = to_torch(gb.TimeStepBatch(**step_data()), device)
    moved.actions.zero_()
    assert moved.agent_infos["prev_action"].any()


def test_small_arrays_travel_in_one_block_per_dtype(device):
    arrays = [np.arange(6.0).reshape(2, 3), np.array(["x"]), np.int8([1]), np.arange(3.0)[::-1]]
    sent = transfer._send_packed([*arrays, np.zeros(1 << 17)], device, pinned=False)
    assert {i: x.tolist() for i, x in sent.items()} == {i: arrays[i].tolist() for i in (0, 2, 3)}
    blocks = [sent[i].untyped_storage().data_ptr() for i in (0, 3, 2)]
    assert blocks[0] == blocks[1] != blocks[2]


def test_a_device_other_than_the_cpu():
    moved = to_torch(BATCHES[1], "meta", torch.float16)
    assert (moved.observations.shape, moved.observations.dtype) == ((142, 4, 3, 2), torch.float16)
    assert moved.episode_infos_by_episode["task_one_hot"].shape == (8, 2)
    assert to_torch(BATCHES[0]).to("meta").env_infos["goal"].is_meta


def test_to_numpy_checks_what_was_written_to_the_tensors(device):
    moved = to_torch(two_episodes(), device)
    moved.actions[3] = 7
    with pytest.raises(gb.BatchError, match="actions has 7 at row 3"):
        to_numpy(moved)


def test_clear_errors():
    with pytest.raises(RuntimeError, match="CUDA devices"):
        to_torch(two_episodes(), f"cuda:{torch.cuda.device_count()}")
    with pytest.raises(TypeError, match="dict"):
        to_torch({})
    with pytest.raises(gb.BatchError, match="on numpy"):
        gb.EpisodeBatch.concatenate(two_episodes(), to_torch(two_episodes()))


def test_pinning(device):
    if device.type != "cuda":
        pytest.skip("pinned memory needs a GPU")
    pinned = to_torch(two_episodes()).pin_memory()
    assert pinned.observations.is_pinned()
    assert to_numpy(pinned.to(device, non_blocking=True)) == two_episodes()
