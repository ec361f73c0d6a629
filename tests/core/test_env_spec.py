import pickle
import subprocess
import sys
import types

import attrs
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.equality import spec_difference

BOX, CHOICE = spaces.Box(0, 1, (2,)), spaces.Discrete(3)


def test_a_spec_is_frozen_even_against_changes_to_its_spaces():
    box = spaces.Box(0, 1, (2,))
    spec = gb.EnvSpec(box, CHOICE)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        spec.action_space = BOX
    assert spec.observation_space is box
    box.high[:] = 5
    assert spec == gb.EnvSpec(BOX, CHOICE)


def test_specs_compare_by_what_they_admit():
    spec = gb.EnvSpec(spaces.Dict(a=BOX, b=CHOICE), CHOICE, 5)
    same = gb.EnvSpec(spaces.Dict(b=CHOICE, a=BOX), spaces.Discrete(3), np.int64(5))
    assert spec == same == pickle.loads(pickle.dumps(spec))
    assert hash(spec) == hash(same)
    for change in (
        {"action_space": spaces.Discrete(3, start=1)},
        {"observation_space": spaces.Dict(a=spaces.Box(0, 1.000005, (2,)), b=CHOICE)},
        {"observation_space": spaces.Dict(a=spaces.Box(0, 1, (2,), np.float64), b=CHOICE)},
        {"max_episode_length": None},
        {"strict_bounds": True},
    ):
        assert spec != attrs.evolve(spec, **change)


@pytest.mark.parametrize("module", ["akro", "gym.spaces"])
def test_akro_and_gym_spaces_equal_gymnasiums(module):
    def spec(source):
        nested = source.Dict({"a": source.Tuple((source.Box(0, 1, (2,)), source.Discrete(3)))})
        return gb.EnvSpec(nested, source.Discrete(2))

    assert spec(pytest.importorskip(module)) == spec(spaces)


@pytest.mark.parametrize(
    "space", [spaces.Sequence(BOX), spaces.Graph(BOX, None), spaces.OneOf([BOX, CHOICE]), None]
)
def test_unsupported_spaces_are_refused_by_name(space):
    with pytest.raises(gb.BatchError, match=type(space).__name__):
        gb.EnvSpec(BOX, space)
    if space is not None:
        with pytest.raises(gb.BatchError, match=r"observation_space\['a'\]\[1\]") as caught:
            gb.EnvSpec(spaces.Dict(a=spaces.Tuple([BOX, space])), CHOICE)
        assert (caught.value.field, caught.value.path) == ("observation_space", ("a", 1))


def test_nesting_has_a_limit():
    space = BOX
    for _ in range(64):
        space = spaces.Tuple([space])
    gb.EnvSpec(space, CHOICE)
    with pytest.raises(gb.BatchError, match="64 levels"):
        gb.EnvSpec(spaces.Tuple([space]), CHOICE)


@pytest.mark.parametrize("limit", [0, -1, 2.5, np.nan, "5", True])
def test_a_time_limit_is_a_positive_integer(limit):
    with pytest.raises(gb.BatchError, match="max_episode_length"):
        gb.EnvSpec(BOX, CHOICE, limit)


def test_an_infinite_time_limit_is_none():
    assert gb.EnvSpec(BOX, CHOICE, np.inf).max_episode_length is None


def bare():
    return gym.make("CartPole-v1").unwrapped.__class__()


def with_a_wrapper_that_does_not_pickle():
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward / 2)


def limited_twice(inner=3, outer=8):
    return gym.wrappers.TimeLimit(gym.make("CartPole-v1", max_episode_steps=inner), outer)


def like_garages(limit):
    """garage's environments have their spaces, and a spec of garage's own type."""
    spec = type("EnvSpec", (), {"__module__": "garage._environment"})()
    spec.observation_space, spec.action_space = bare().observation_space, spaces.Discrete(2)
    env = types.SimpleNamespace(**vars(spec), spec=spec, close=lambda: None)
    spec.max_episode_length = limit
    return env


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: gym.make("CartPole-v1"), 500),
        (lambda: gym.make("CartPole-v1", max_episode_steps=7), 7),
        (bare, None),
        (lambda: gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(bare(), 9)), 9),
        (lambda: gym.make_vec("CartPole-v1", 2), 500),
        (lambda: gym.make_vec("CartPole-v1", 2, max_episode_steps=7), 7),
        (lambda: gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=7), 7),
        (lambda: gym.make_vec("CartPole-v1", 2, "async"), 500),
        (lambda: gym.vector.SyncVectorEnv([bare]), None),
        (lambda: gym.vector.AsyncVectorEnv([bare]), None),
        (lambda: gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(bare(), 9)]), 9),
        (lambda: gym.vector.AsyncVectorEnv([with_a_wrapper_that_does_not_pickle]), 500),
        (limited_twice, 3),
        (lambda: limited_twice(8, 3), 3),
        (lambda: gym.vector.SyncVectorEnv([limited_twice, lambda: limited_twice(5, 9)]), 5),
        (lambda: gym.vector.AsyncVectorEnv([limited_twice]), 3),
        (lambda: like_garages(100), 100),
        (lambda: like_garages(np.inf), None),
    ],
)
def test_from_env(make, limit):
    env = make()
    assert gb.EnvSpec.from_env(env) == gb.EnvSpec(
        bare().observation_space, spaces.Discrete(2), limit
    )
    env.close()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, garage_batches; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {
        "torch",
        "numba",
        "triton",
        "gym",
        "akro",
        "h5py",
        "pyarrow",
        "hypothesis",
        "ray",
        "tqdm",
    }
    assert "garage_batches" in loaded
    assert not heavy & loaded


@pytest.mark.parametrize(
    ("blocked", "code", "extra"),
    [
        ("torch", "import garage_batches.torch", "torch"),
        ("numba", "gb.functional.returns_to_go([1], [0], [0], gamma=1, backend='numba')", "fast"),
    ],
)
def test_a_missing_extra_is_named(blocked, code, extra):
    start = f"import sys; sys.modules[{blocked!r}] = None; import garage_batches as gb\n"
    works = "print(gb.functional.returns_to_go([1, 1], [0, 0], [0, 0], gamma=0.5).tolist())\n"
    done = subprocess.run(
        [sys.executable, "-c", start + works + code], capture_output=True, text=True
    )
    assert done.stdout == "[1.5, 1.0]\n"
    assert f"'{extra}' extra" in done.stderr.splitlines()[-1]


def test_a_spec_takes_one_or_two_type_parameters():
    assert gb.EnvSpec[np.ndarray, np.ndarray](BOX, CHOICE) == gb.EnvSpec[np.ndarray](BOX, CHOICE)


def test_garages_own_spec_is_refused_with_the_remedy():
    theirs = like_garages(100).spec
    with pytest.raises(TypeError, match=r"type garage._environment.EnvSpec.*EnvSpec.from_env"):
        gb.SegmentBuilder(theirs, 1, 1)
    assert gb.EnvSpec.from_env(theirs).max_episode_length == 100


class MissionSpace(spaces.Space):
    """As MiniGrid's: strings, made by a function, with no characters or lengths declared."""

    def __init__(self):
        super().__init__(dtype=str)
        self.mission_func = lambda: "go"


def test_a_space_of_missions_is_text_that_pickles_and_saves(tmp_path):
    theirs = spaces.Dict(view=BOX, orders=spaces.Tuple([MissionSpace()]))
    spec = gb.EnvSpec(theirs, CHOICE)
    assert isinstance(theirs["orders"][0], MissionSpace)
    assert isinstance(spec.observation_space["orders"][0], spaces.Text)
    assert list(spec.observation_space) == ["view", "orders"]
    seen = {"view": np.zeros((2, 2)), "orders": (["open the door, then go left", ""],)}
    path = {"observations": seen, "actions": [0], "rewards": [1], "dones": [True]}
    batch = gb.EpisodeBatch.from_list(spec, [path])
    gb.save(batch, tmp_path / "missions")
    assert gb.load(tmp_path / "missions") == pickle.loads(pickle.dumps(batch)) == batch


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            spaces.Box(0, 255, (96, 128, 3), np.uint8),
            spaces.Box(0, 255, (48, 64, 3), np.uint8),
            " differs: Box(0, 255, (96, 128, 3), uint8) and Box(0, 255, (48, 64, 3), uint8)",
        ),
        (
            spaces.Box(0, np.array([1, 2]), dtype=np.int8),
            spaces.Box(0, np.array([1, 3]), dtype=np.int8),
            " differs: Box(0, [1, 2], (2,), int8) and Box(0, [1, 3], (2,), int8)",
        ),
        (
            spaces.Box(0, np.arange(20), dtype=np.int8),
            spaces.Box(0, np.arange(20) + (np.arange(20) == 10), dtype=np.int8),
            ".high differs at row 10: 10 and 11",
        ),
    ],
)
def test_a_difference_between_spaces_shows_in_its_message(first, second, message):
    specs = (gb.EnvSpec(x, spaces.Discrete(2)) for x in (first, second))
    assert spec_difference(*specs) == f"env_spec.observation_space{message}"
