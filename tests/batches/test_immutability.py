import copy
import pickle
import subprocess
import sys

import attrs
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.batches.garage_data import KINDS, step_data
from tests.builders import TERMINAL, assert_frozen, runs


def with_rewards(rewards):
    return gb.TimeStepBatch(**step_data() | {"rewards": rewards})


@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_a_batch_and_all_that_derives_from_it_is_frozen(cls, make):
    batch = cls(**make())
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        batch.rewards = batch.rewards
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        del batch.env_infos
    with pytest.raises(TypeError, match="unhashable"):
        hash(batch)
    derived = [batch[0], batch[[1, 0]], batch[::-1], *batch.split(), cls.concatenate(batch, batch)]
    derived += [batch.to_time_steps(), batch.with_agent_infos(x=np.zeros(batch.num_steps))]
    assert_frozen([batch, *derived, batch.next_observations, batch.terminals, batch.episode_infos])
    for part in derived:
        with pytest.raises(TypeError, match="read-only"):
            part.env_infos["foo"] = 0


@pytest.mark.parametrize("rows", [slice(2), slice(None)])
@pytest.mark.parametrize("count", [2, 3])
def test_rows_of_a_loaded_array_are_copied(tmp_path, rows, count):
    np.save(tmp_path / "x.npy", np.ones((count, 4, 3, 2), np.float32))
    loaded = np.load(tmp_path / "x.npy")
    batch = gb.TimeStepBatch(**step_data() | {"observations": loaded[:2][rows]})
    loaded += 5
    assert (batch.observations.max(), loaded.min()) == (1, 6)
    assert_frozen(batch)


def test_a_reshape_is_copied_and_its_base_is_left_writable():
    flat = np.ones(48)
    batch = gb.TimeStepBatch(**step_data() | {"observations": flat.reshape(2, 4, 3, 2)})
    flat += 5
    assert batch.observations.max() == 1


def test_a_writable_view_of_an_array_that_was_frozen_since_is_copied():
    owner = np.ones(2)
    view, other = owner[:], owner[:]
    with_rewards(owner)
    batch = with_rewards(view)
    other[0] = 9
    assert batch.rewards.tolist() == [1, 1]


def test_memory_that_nobody_can_write_is_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", [1.0, 2.0])
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    frozen = np.arange(5.0)
    frozen.flags.writeable = False
    for rewards in (np.ones(2), np.frombuffer(bytes(16)), mapped, frozen[1:3]):
        assert with_rewards(rewards).rewards is rewards


@pytest.mark.parametrize("size", [2, 5])
def test_a_slice_of_a_buffer_is_copied_even_when_the_buffer_is_full(size):
    buffer = np.ones(size)
    view = buffer[:2]
    batch = with_rewards(view)
    buffer[0] = view[1] = 9
    assert batch.rewards.tolist() == [1, 1]
    assert_frozen(batch)


def test_other_writable_memory_is_copied(tmp_path):
    memory, scalar = bytearray(16), np.zeros(1)
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=2)
    views = np.frombuffer(memoryview(memory).toreadonly()), np.broadcast_to(scalar, 2), mapped
    batches = [with_rewards(view) for view in views]
    memory[7], scalar[0], mapped[0] = 64, 9, 9
    assert [batch.rewards.tolist() for batch in batches] == [[0, 0]] * 3


def test_a_tensors_memory_is_copied(torch):
    tensor = torch.zeros(2)
    batch = with_rewards(tensor.numpy())
    tensor += 1
    assert batch.rewards.tolist() == [0, 0]


def test_from_arrays_copies_lists_tensors_and_arrays(torch):
    data = step_data()
    values = torch.ones(2, requires_grad=True)
    changes = {"rewards": [0, 1], "actions": torch.tensor(data["actions"])}
    changes |= {"agent_infos": {"values": values, "listed": list(values)}}
    batch = gb.TimeStepBatch.from_arrays(**data | changes)
    data["observations"][:] = 0
    infos = {"values": np.ones(2), "listed": np.ones(2)}
    assert batch == gb.TimeStepBatch(**step_data() | {"agent_infos": infos})
    assert_frozen(batch)


def test_changing_a_dict_afterwards_does_not_change_the_batch():
    data = step_data()
    data["env_infos"]["deep"] = {"x": np.zeros(2)}
    batch = gb.TimeStepBatch(**data)
    before = copy.deepcopy(batch)
    data["env_infos"]["deep"]["x"] = np.ones(7)
    del data["agent_infos"]["hidden"]
    data["episode_infos"]["new"] = []
    assert batch == before == gb.TimeStepBatch.concatenate(*batch.split())
    assert batch.env_infos["deep"]["x"].tolist() == [0, 0]
    assert (list(batch.agent_infos), list(batch.episode_infos)) == (
        ["prev_action", "hidden"],
        ["task"],
    )


def test_dict_observations_are_read_only_and_tuples_are_kept():
    choice, x = spaces.Discrete(2), np.zeros(2, int)
    spec = gb.EnvSpec(spaces.Dict(a=choice), spaces.Tuple([choice]))
    observations, actions = {"a": x}, (x,)
    changes = {"observations": observations, "next_observations": observations, "actions": actions}
    batch = gb.TimeStepBatch(**step_data(spec) | changes)
    assert batch.actions is actions
    assert batch.observations["a"] is x
    for name, args in {
        "update": [{}],
        "pop": "a",
        "clear": [],
        "__ior__": [{}],
        "__delitem__": "a",
    }.items():
        with pytest.raises(TypeError, match="read-only"):
            getattr(batch.observations, name)(*args)
    observations["a"] = None
    assert batch.observations["a"] is x


def small():
    return runs([[0, 1, 2]], [TERMINAL], [1, 2], env_infos={"stats": {"score": [3, 4]}})


def through_buffers(batch):
    buffers = []
    data = pickle.dumps(batch, 5, buffer_callback=buffers.append)
    memory = [bytearray(buffer) for buffer in buffers]
    loaded = pickle.loads(data, buffers=memory)
    for block in memory:
        block[:] = bytes(len(block))
    return loaded


COPIERS = [copy.copy, copy.deepcopy, through_buffers]
COPIERS += [lambda b, p=p: pickle.loads(pickle.dumps(b, p)) for p in range(6)]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_equal_and_just_as_frozen(copier):
    batch = copier(small())
    assert batch == small()
    assert batch.rewards.tolist() == [1, 2]
    with pytest.raises(AttributeError):
        batch.rewards = None
    with pytest.raises(ValueError, match="read-only"):
        batch.rewards[0] = 9
    with pytest.raises(TypeError, match="read-only"):
        batch.env_infos["stats"]["score"] = None
    assert_frozen(batch)


def test_a_pickle_holds_nothing_that_was_cached():
    batch = small()
    size = len(pickle.dumps(batch))
    gb.returns_to_go(batch, gamma=1, backend="numpy")
    batch.to_time_steps()
    assert len(pickle.dumps(batch)) == size


def test_a_fresh_process_reads_a_pickle():
    code = "import pickle, sys; b = pickle.load(sys.stdin.buffer); "
    code += "print(b.total_rewards, b.env_infos['stats']['score'], b.rewards.flags.writeable)"
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(small()))
    assert printed.strip() == b"[3.] [3 4] False"
