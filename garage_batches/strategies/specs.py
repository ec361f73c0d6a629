"""Strategies for spaces and specs."""

import inspect
import string
from collections.abc import Collection
from typing import Any

import gymnasium.spaces as gym
import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from garage_batches.core.env_spec import EnvSpec
from garage_batches.strategies.arrays import FLOATS, INTEGERS, draw_array, numbers

_KINDS = ("Discrete", "Box", "MultiDiscrete", "MultiBinary", "Text", "Dict", "Tuple")
_KEYS = ("a", "b", "c", "goal", "0", "x/y.z", "é ")
_CHARSETS = ("ab", string.ascii_letters + string.digits, " \n,'\"é語🙂")

Shapes = st.SearchStrategy[tuple[int, ...]]


def spaces(
    *, kinds: Collection[str] = _KINDS, max_depth: int = 2, max_dims: int = 3, max_side: int = 3
) -> st.SearchStrategy[gym.Space[Any]]:
    """Gymnasium spaces of every supported kind and dtype. They shrink to `Discrete(1)`.

    Args:
        kinds: The names of the classes to use, such as `["Box", "Dict"]`.
        max_depth: How deep Dict and Tuple may nest. Each has up to three members, or none.
        max_dims: The most axes that an array space has.
        max_side: The longest such axis. A Box may also have an axis of length 0.
    """
    if not set(kinds) <= set(_KINDS) or not set(kinds) - {"Dict", "Tuple"}:
        raise InvalidArgument(f"kinds={kinds!r} must be from {_KINDS}, and not only containers.")
    if min(max_depth, max_dims - 1, max_side - 1) < 0:
        raise InvalidArgument("max_depth must be at least 0, and max_dims and max_side at least 1.")
    sides = st.integers(1, max_side)
    shapes = st.lists(sides, min_size=1, max_size=max_dims).map(tuple)
    options: dict[str, st.SearchStrategy[Any]] = {
        "Discrete": _discretes(st.just(())),
        "Box": _boxes(st.tuples(sides) | shapes | st.sampled_from([(), (), (), (0,)])),
        "MultiDiscrete": _discretes(shapes),
        "MultiBinary": st.builds(gym.MultiBinary, sides | shapes),
        "Text": _texts(),
    }
    if max_depth:
        members = spaces(kinds=kinds, max_depth=max_depth - 1, max_dims=max_dims, max_side=max_side)
        # From pairs, because gymnasium would sort the keys of a dict.
        dicts = st.dictionaries(st.sampled_from(_KEYS), members, max_size=3)
        options["Dict"] = dicts.map(lambda members: gym.Dict(list(members.items())))
        options["Tuple"] = st.lists(members, max_size=3).map(gym.Tuple)
    # Takes as few choices as an empty Dict, so that spaces shrink to this instead.
    plain = [st.integers(1, 6).map(gym.Discrete)] * ("Discrete" in kinds)
    chosen = plain + [option for kind, option in options.items() if kind in kinds]
    return st.sampled_from(chosen).flatmap(lambda option: option)


@st.composite
def _discretes(draw: st.DrawFn, shapes: Shapes) -> gym.Space[Any]:
    shape = draw(shapes)
    cls: Any = gym.MultiDiscrete if shape else gym.Discrete
    # Discrete has no dtype in the oldest supported gymnasium.
    typed = {"dtype": draw(st.sampled_from(INTEGERS))} if _takes_dtype(cls) else {}
    dtype = np.dtype(typed.get("dtype", np.int64))
    counts = draw_array(draw, dtype, shape, st.integers(1, 6))
    starts = draw_array(draw, dtype, shape, st.just(0) | numbers(dtype, -100, 100))
    return cls(counts[()], start=starts[()], **typed)  # type: ignore[no-any-return]


def _takes_dtype(cls: type[Any]) -> bool:
    return "dtype" in inspect.signature(cls.__init__).parameters


@st.composite
def _boxes(draw: st.DrawFn, shapes: Shapes) -> gym.Box:
    shape = draw(shapes)
    dtype = np.dtype(draw(st.sampled_from(FLOATS) | st.sampled_from((*INTEGERS, "bool"))))
    widest: tuple[Any, Any] = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        widest = np.iinfo(dtype).min, np.iinfo(dtype).max
    finite = numbers(dtype, -100, 100)
    one, other = (
        draw_array(draw, dtype, shape, st.just(limit) | finite)
        if draw(st.booleans())
        else np.full(shape, limit, dtype)
        for limit in widest
    )
    low, high = (np.asarray(pick(one, other)) for pick in (np.minimum, np.maximum))
    return gym.Box(low, high, shape, dtype.type)


@st.composite
def _texts(draw: st.DrawFn) -> gym.Text:
    longest = draw(st.integers(1, 6))
    shortest, charset = draw(st.integers(0, longest)), draw(st.sampled_from(_CHARSETS))
    return gym.Text(longest, min_length=shortest, charset=charset)


def reward_shapes(*, max_dims: int = 2, max_side: int = 3) -> st.SearchStrategy[tuple[int, ...]]:
    """Values of `reward_shape`, with up to `max_dims` axes. They shrink to `()`, a scalar."""
    if max_dims < 0 or max_side < 1:
        raise InvalidArgument("max_dims must be at least 0, and max_side at least 1.")
    return st.lists(st.integers(1, max_side), max_size=max_dims).map(tuple)


_ANY_SPACE = spaces()
SCALAR: Shapes = st.just(())


def env_specs(
    *,
    observation_spaces: st.SearchStrategy[Any] = _ANY_SPACE,
    action_spaces: st.SearchStrategy[Any] = _ANY_SPACE,
    reward_shapes: st.SearchStrategy[tuple[int, ...]] = SCALAR,
) -> st.SearchStrategy[EnvSpec]:
    """Specs with and without a time limit and strict bounds, over these strategies.

    Rewards are scalars unless `reward_shapes` is given, since most code under test assumes so.
    """
    for name, given in (
        ("observation_spaces", observation_spaces),
        ("action_spaces", action_spaces),
        ("reward_shapes", reward_shapes),
    ):
        if not isinstance(given, st.SearchStrategy):
            raise InvalidArgument(f"{name}={given!r} must be a strategy, such as st.just(...).")
    limits = st.none() | st.integers(1, 10)

    # Not builds(), each of whose arguments Hypothesis would spend seconds explaining on a failure.
    @st.composite
    def specs(draw: st.DrawFn) -> EnvSpec:
        observations, actions = draw(observation_spaces), draw(action_spaces)
        limit, strict, shape = draw(limits), draw(st.booleans()), draw(reward_shapes)
        return EnvSpec(observations, actions, limit, strict_bounds=strict, reward_shape=shape)

    return specs()


st.register_type_strategy(EnvSpec, env_specs())
