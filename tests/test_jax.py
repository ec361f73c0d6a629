import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import assert_frozen, two_episodes
from tests.trees import dict_steps, every_type

jax = pytest.importorskip("jax")
from garage_batches.jax import to_jax, to_numpy  # noqa: E402


@pytest.mark.parametrize("batch", every_type(), ids=type)
def test_every_type_goes_through_jit_and_back(batch):
    moved = to_jax(batch)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(moved))
    back = to_numpy(jax.jit(lambda batch: batch)(moved))
    assert back == batch
    assert_frozen(back)


def test_jit_traces_once_for_every_sample_and_takes_numpy_batches():
    traces = []

    @jax.jit
    def target(steps):
        traces.append(list(steps.observations))
        return steps.rewards + jax.numpy.where(steps.terminals, 0, steps.next_observations["z"])

    assert target(dict_steps()[[0, 1]]).tolist() == [11, 22]
    assert target(dict_steps()[[2, 0]]).tolist() == [30, 11]
    assert traces == [["z", "a"]]


def test_a_batch_that_jit_closes_over_keeps_no_tracer():
    steps = to_jax(dict_steps())
    assert jax.jit(lambda: steps.terminals.sum())() == 1
    assert steps.terminals.tolist() == [False, False, True]


def test_vmap_and_scan_see_one_step_at_a_time():
    steps = to_jax(dict_steps())
    assert jax.vmap(lambda step: step.rewards * step.observations["z"])(steps).tolist() == [
        10,
        40,
        90,
    ]
    total, same = jax.lax.scan(lambda total, step: (total + step.rewards, step), 0.0, steps)
    assert (total, to_numpy(same)) == (60, dict_steps())


def test_stacked_minibatches_are_scanned_over():
    stacked = jax.tree.map(lambda *xs: np.stack(xs), dict_steps()[:2], dict_steps()[1:])
    _, sums = jax.lax.scan(lambda _, steps: (None, steps.rewards.sum()), None, to_jax(stacked))
    assert sums.tolist() == [30, 50]
    assert stacked.rewards.flags.writeable


def test_key_paths_are_how_a_leaf_is_spelled():
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(dict_steps())]
    assert paths[:3] == [".observations['z']", ".observations['a'][0]", ".observations['a'][1]"]
    assert ".agent_infos['policy']['value']" in paths


@pytest.mark.parametrize("convert", [to_jax, lambda batch: batch], ids=["jax", "numpy"])
def test_a_map_checks_nothing_and_to_numpy_and_save_check_again(convert, tmp_path):
    mapped = jax.tree.map(lambda x: x + x, convert(dict_steps()[:2]))
    assert mapped.actions.tolist() == [0, 2]
    with pytest.raises(gb.BatchError, match="actions has 2 at row 1"):
        to_numpy(mapped)
    with pytest.raises(gb.BatchError, match="actions has 2 at row 1"):
        gb.save(mapped, tmp_path / "steps")


def test_a_jax_batch_is_saved(tmp_path):
    gb.save(to_jax(two_episodes()), tmp_path / "episodes")
    assert gb.load(tmp_path / "episodes") == two_episodes()


def test_batches_pass_between_jax_and_torch(torch):
    assert to_numpy(to_jax(dict_steps().to("cpu")).to("cpu", dtype=torch.float64)) == dict_steps()


def test_bfloat16_comes_back_as_float32():
    halved = jax.tree.map(
        lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, to_jax(dict_steps())
    )
    assert to_numpy(halved) == dict_steps()
    assert to_numpy(jax.device_get(halved)).rewards.dtype == np.float32


@pytest.mark.parametrize("seed", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32)])
def test_an_integer_that_would_change_is_refused(seed):
    batch = two_episodes(episode_infos={"seed": np.array([1, seed], seed.dtype)})
    with pytest.raises(gb.BatchError, match=rf"\['seed'\] has {seed} at row 1.*jax_enable_x64"):
        to_jax(batch)
    with jax.enable_x64():
        assert to_jax(batch).episode_infos_by_episode["seed"].tolist() == [1, seed]


def test_floats_are_rounded_quietly_but_do_not_overflow_so():
    assert to_jax(two_episodes(rewards=np.full(7, 0.1))).rewards[0] == np.float32(0.1)
    with pytest.raises(gb.BatchError, match=r"rewards has 1e\+39 at row 0, which becomes inf"):
        to_jax(two_episodes(rewards=np.full(7, 1e39)))


def test_text_infos_are_left_out():
    batch = two_episodes(
        env_infos={"said": np.array(list("abcdefg")), "n": np.arange(7, dtype=">i8")}
    )
    with pytest.warns(gb.DataWarning, match=r"left out: env_infos\['said'\]\.$"):
        moved = to_jax(batch)
    assert to_numpy(moved) == two_episodes(env_infos={"n": np.arange(7)})


def test_text_spaces_are_left_out_of_the_spec_too():
    text, count = spaces.Text(1), spaces.Discrete(3)
    seen = {"mission": ["a"], "pair": (["b"], [2])}
    steps = gb.TimeStepBatch.from_arrays(
        env_spec=gb.EnvSpec(spaces.Dict(mission=text, pair=spaces.Tuple([text, count])), text),
        observations=seen,
        next_observations=seen,
        actions=["c"],
        rewards=[1],
        terminals=[True],
    )
    with pytest.warns(gb.DataWarning, match=r"observations\['mission'\], .*actions"):
        back = to_numpy(to_jax(steps))
    assert list(back.observations) == list(back.env_spec.observation_space) == ["pair"]
    assert (back.observations["pair"], back.actions) == (((), [2]), ())
    assert "mission" in steps.env_spec.observation_space.spaces


def test_only_batches_are_taken():
    for convert in (to_jax, to_numpy):
        with pytest.raises(TypeError, match="dict"):
            convert({})
