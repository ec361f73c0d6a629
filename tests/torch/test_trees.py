import pickle
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import assert_frozen, two_episodes
from tests.trees import dict_steps, every_type

torch = pytest.importorskip("torch")
from torch.utils import _pytree as pytree  # noqa: E402

from garage_batches.torch import to_numpy, to_torch  # noqa: E402


@pytest.mark.parametrize("batch", every_type(), ids=type)
def test_a_map_visits_only_arrays_and_keeps_the_type(batch, device):
    mapped = pytree.tree_map(torch.clone, to_torch(batch, device))
    assert to_numpy(mapped) == batch


def test_a_map_reaches_into_dict_observations_in_the_spaces_order(device):
    doubled = pytree.tree_map(lambda x: 2 * x, to_torch(dict_steps(), device).observations)
    assert list(doubled) == ["z", "a"]
    assert (doubled["z"].tolist(), doubled["a"][1].tolist()) == ([2, 4, 6], [14, 16, 18])


def test_key_paths_are_how_a_leaf_is_spelled():
    batch = to_torch(dict_steps())
    found = {pytree.keystr(path): path for path, _ in pytree.tree_leaves_with_path(batch)}
    assert ".discounts" not in found
    assert pytree.key_get(batch, found[".observations['a'][1]"]).tolist() == [7, 8, 9]
    assert pytree.key_get(batch, found[".agent_infos['policy']['value']"]).tolist() == [1, 1, 2]


def test_two_batches_map_together_only_if_their_specs_agree():
    batch = to_torch(dict_steps())
    twin = pickle.loads(pickle.dumps(batch))
    joined = pytree.tree_map(lambda *xs: torch.cat(xs), batch, twin)
    assert joined.rewards.tolist() == [10, 20, 30, 10, 20, 30]
    spec = gb.EnvSpec(batch.env_spec.observation_space, spaces.Discrete(3))
    with pytest.raises(ValueError, match="mismatch"):
        pytree.tree_map(torch.maximum, batch, batch.evolve(env_spec=spec))


def test_vmap_takes_and_gives_batches():
    def advantage(step):
        return step.rewards + step.observations["a"][0] - step.agent_infos["policy"]["value"]

    batch = to_torch(dict_steps())
    assert torch.vmap(advantage)(batch).tolist() == [13, 24, 34]
    assert to_numpy(torch.vmap(lambda step: step)(batch)) == dict_steps()


@pytest.mark.parametrize("batch", every_type(), ids=type)
def test_compile_takes_and_gives_batches(batch):
    def negate(batch):
        return pytree.tree_map(lambda x: x if x.dtype == torch.bool else -x, batch)

    torch.compiler.reset()
    moved = to_torch(batch)
    result = torch.compile(negate, fullgraph=True, backend="eager")(moved)
    assert result.rewards.tolist() == (-batch.rewards).tolist()
    assert negate(result) == moved


def test_compile_reads_a_batch_that_it_made():
    @torch.compile(fullgraph=True, backend="eager")
    def doubled(batch):
        made = pytree.tree_map(lambda x: x + x, batch)
        return made.rewards, made.agent_infos["policy"]["value"]

    batch = dict_steps()
    rewards, values = doubled(to_torch(batch))
    assert rewards.tolist() == (2 * batch.rewards).tolist()
    assert values.tolist() == (2 * batch.agent_infos["policy"]["value"]).tolist()


def test_one_compilation_serves_every_sample():
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def loss(steps):
        seen = sum(pytree.tree_leaves(steps.observations))
        value = steps.agent_infos["policy"]["value"]
        assert steps.discounts is None
        return torch.where(steps.terminals, 0, seen) + steps.rewards - value, steps.observations

    batch = dict_steps()
    assert loss(to_torch(batch[[0, 1]]))[0].tolist() == [21, 34]
    losses, observations = loss(to_torch(batch[[2, 0]]))
    assert (losses.tolist(), observations["z"].tolist()) == ([28, 21], [3, 1])
    assert len(graphs) == 1


def test_a_map_checks_nothing_and_what_leaves_the_program_is_checked(tmp_path):
    mapped = pytree.tree_map(lambda x: x + 2 if x.dtype == np.int64 else x, dict_steps())
    assert mapped.actions.tolist() == [2, 3, 2]
    with pytest.raises(gb.BatchError, match="actions has 2 at row 0"):
        to_numpy(mapped)
    with pytest.raises(gb.BatchError, match="actions has 2 at row 0"):
        gb.save(mapped, tmp_path / "steps")


def test_the_arrays_that_a_map_returns_stay_the_callers_own():
    mapped = pytree.tree_map(np.copy, dict_steps())
    checked = to_numpy(mapped)
    mapped.rewards[0] = mapped.observations["z"][0] = 0
    assert checked == dict_steps()
    assert_frozen(checked)


def test_an_unpickled_tensor_batch_is_a_tree_with_no_import():
    program = (
        "import pickle, sys, torch; batch = pickle.load(sys.stdin.buffer);"
        "print(torch.utils._pytree.tree_map(lambda x: x[:1], batch).rewards.tolist())"
    )
    saved = pickle.dumps(to_torch(dict_steps()))
    printed = subprocess.check_output([sys.executable, "-c", program], input=saved)
    assert printed.strip() == b"[10.0]"


def test_a_batch_of_any_leaves_can_be_printed():
    from torch.utils._pytree import tree_map

    shapes = tree_map(lambda x: x.ndim, two_episodes().to("cpu"))
    assert repr(shapes) == "EpisodeBatch(mapped, rewards=1)"
