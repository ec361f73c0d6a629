"""Strategies for batches. Each draws the order of the steps, and the schema gives the rest."""

import functools
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from garage_batches.batches.base import Batch
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import map_leaves
from garage_batches.core.schema import schema
from garage_batches.core.step_type import FIRST, MID, TERMINAL, TIMEOUT
from garage_batches.sampling.windows import WindowSampler
from garage_batches.strategies.arrays import (
    FLOATS,
    INTEGERS,
    Shape,
    draw_array,
    draw_infos,
    draw_recast,
    draw_values,
    numbers,
)
from garage_batches.strategies.specs import SCALAR, env_specs

Order = tuple[dict[str, Any], dict[str, Shape]]
"""The arguments that say how the steps are ordered, and the leading shape on each axis."""


class BatchOptions(TypedDict, total=False):
    """What every batch strategy takes besides its sizes.

    Attributes:
        infos: False leaves the infos empty.
        exact_dtypes: True gives observations and actions their space's dtype, and rewards float32.
            By default they come in any dtype that a batch accepts.
        max_reward: The greatest magnitude of a reward, by default 1000. It may be `math.inf`.
        reward_shapes: A strategy for the `reward_shape` of drawn specs, such as `reward_shapes()`.
            By default rewards are scalars. A given `env_spec` has its own.
    """

    infos: bool
    exact_dtypes: bool
    max_reward: float
    reward_shapes: st.SearchStrategy[tuple[int, ...]]


def time_step_batches(
    env_spec: EnvSpec | None = None,
    *,
    min_size: int = 0,
    max_size: int = 8,
    discounts: bool | None = None,
    **options: Unpack[BatchOptions],
) -> st.SearchStrategy[TimeStepBatch]:
    """Batches of `min_size` to `max_size` transitions. `discounts` says whether they have any."""
    sizes = _between("size", min_size, max_size, 0)

    def order(draw: st.DrawFn) -> Order:
        size = (draw(sizes),)
        given = {"step_types": draw_array(draw, np.int8, size, st.integers(FIRST, TIMEOUT))}
        absent = not draw(st.booleans()) if discounts is None else not discounts
        return given | ({"discounts": None} if absent else {}), {"step": size}

    return _batches(TimeStepBatch, env_spec, order, **options)


def trajectory_batches(
    env_spec: EnvSpec | None = None,
    *,
    min_size: int = 0,
    max_size: int = 4,
    min_length: int = 1,
    max_length: int = 6,
    **options: Unpack[BatchOptions],
) -> st.SearchStrategy[TrajectoryBatch]:
    """Batches of `min_size` to `max_size` runs, with all three endings, from a reset or not."""
    order = _runs(min_size, max_size, min_length, max_length, whole=False)
    return _batches(TrajectoryBatch, env_spec, order, **options)


def episode_batches(
    env_spec: EnvSpec | None = None,
    *,
    min_size: int = 0,
    max_size: int = 4,
    min_length: int = 1,
    max_length: int = 6,
    **options: Unpack[BatchOptions],
) -> st.SearchStrategy[EpisodeBatch]:
    """Batches of `min_size` to `max_size` episodes, each terminated or timed out."""
    order = _runs(min_size, max_size, min_length, max_length, whole=True)
    return _batches(EpisodeBatch, env_spec, order, **options)


def segment_batches(
    env_spec: EnvSpec | None = None,
    *,
    min_size: int = 0,
    max_size: int = 3,
    min_length: int = 1,
    max_length: int = 6,
    **options: Unpack[BatchOptions],
) -> st.SearchStrategy[SegmentBatch]:
    """Segments of `min_size` to `max_size` environments, with same-step and next-step resets."""
    sizes = _between("size", min_size, max_size, 0)
    lengths = _between("length", min_length, max_length, 1)

    def order(draw: st.DrawFn) -> Order:
        envs, steps = shape = draw(sizes), draw(lengths)
        step_types, valids = np.full(shape, MID, np.int8), np.ones(shape, bool)
        from_reset = np.ones(envs, bool)
        for env in range(envs):
            from_reset[env] = fresh = not draw(st.booleans())
            ended = not fresh  # a row that does not begin at a reset may begin with one
            for step in range(steps):
                if ended and draw(st.booleans()):
                    valids[env, step], fresh, ended = False, True, False
                    continue
                step_type = draw(
                    st.sampled_from([FIRST if fresh else MID] * 2 + [TERMINAL, TIMEOUT])
                )
                step_types[env, step] = step_type
                fresh = ended = step_type >= TERMINAL
        ends = int(np.count_nonzero(step_types >= TERMINAL))
        given = {"step_types": step_types, "valids": valids, "from_reset": from_reset}
        return given, {"step": shape, "slot": (envs, steps + 1), "end": (ends,)}

    return _batches(SegmentBatch, env_spec, order, **options)


def window_batches(
    env_spec: EnvSpec | None = None,
    *,
    min_size: int = 0,
    max_size: int = 4,
    min_length: int = 1,
    max_length: int = 6,
    **options: Unpack[BatchOptions],
) -> st.SearchStrategy[WindowBatch]:
    """Batches of `min_size` to `max_size` windows of every field, with either kind of padding."""
    sizes = _between("size", min_size, max_size, 0)
    lengths = _between("length", min_length, max_length, 1)
    sources = trajectory_batches(env_spec, min_size=1, max_length=max_length, **options)

    @st.composite
    def windows(draw: st.DrawFn) -> WindowBatch:
        padding: Any = draw(st.sampled_from(["zero", "repeat"]))
        sampler = WindowSampler(draw(sources), draw(lengths), padding=padding)
        return sampler[draw_array(draw, np.int64, (draw(sizes),), st.integers(0, len(sampler) - 1))]

    return windows()


def _between(name: str, least: int, most: int, floor: int) -> st.SearchStrategy[int]:
    if not floor <= least <= most:
        raise InvalidArgument(f"{floor} <= min_{name}={least} <= max_{name}={most} must hold.")
    return st.integers(least, most)


def _runs(
    min_size: int, max_size: int, min_length: int, max_length: int, *, whole: bool
) -> Callable[[st.DrawFn], Order]:
    sizes = _between("size", min_size, max_size, 0)
    lengths = _between("length", min_length, max_length, 1)
    endings = st.sampled_from([TERMINAL, TIMEOUT] if whole else [TERMINAL, TIMEOUT, None])
    # A run from a reset may open with MID, as data that knows only terminals does.
    openings = [(FIRST, True), (FIRST, True), (MID, True)] + [(MID, False)] * 2 * (not whole)
    run = st.tuples(lengths, st.sampled_from(openings), endings)

    def order(draw: st.DrawFn) -> Order:
        runs = [draw(run) for _ in range(draw(sizes))]
        step_types: list[int] = []
        for length, (opening, _), ending in runs:
            step_types += [opening] + [MID] * (length - 1)
            step_types[-1] = ending or step_types[-1]
        given = {
            "step_types": np.array(step_types, np.int8),
            "lengths": np.array([length for length, _, _ in runs], np.int64),
            "from_reset": np.array([from_reset for _, (_, from_reset), _ in runs], bool),
        }
        return given, {"step": (len(step_types),), "run": (len(runs),)}

    return order


def _batches(
    cls: Any,
    env_spec: EnvSpec | None,
    order: Callable[[st.DrawFn], Order],
    *,
    infos: bool = True,
    exact_dtypes: bool = False,
    max_reward: float = 1000,
    reward_shapes: st.SearchStrategy[Shape] = SCALAR,
) -> st.SearchStrategy[Any]:
    if not isinstance(env_spec, EnvSpec | None):
        raise InvalidArgument(
            f"env_spec={env_spec!r} must be an EnvSpec or None. For a strategy of specs, use its "
            "flatmap, as in env_specs().flatmap(episode_batches)."
        )
    if not max_reward >= 0:
        raise InvalidArgument(f"max_reward={max_reward!r} must be at least 0.")
    if env_spec is not None and reward_shapes is not SCALAR:
        raise InvalidArgument("reward_shapes is for drawn specs. Give env_spec a reward_shape.")
    specs = env_specs(reward_shapes=reward_shapes) if env_spec is None else st.just(env_spec)
    reward_dtypes = st.sampled_from(
        ["float32"] if exact_dtypes else [*FLOATS * 4, *INTEGERS, "bool"]
    )

    @st.composite
    def batches(draw: st.DrawFn) -> Any:
        # The order comes first, so that it survives the shrinking of the spec.
        given, sizes = order(draw)
        spec = draw(specs)
        arguments, fields = {}, [field for field in schema(cls) if not field.is_internal]
        for field in fields:
            name, leaf_specs = field.argument, field.specs(spec)
            if name in given:
                arguments[name] = given[name]
            elif name == "rewards":
                dtype = np.dtype(draw(reward_dtypes))
                elements = numbers(dtype, -max_reward, max_reward)
                arguments[name] = draw_array(
                    draw, dtype, sizes["step"] + spec.reward_shape, elements
                )
            elif leaf_specs is None:
                arguments[name] = draw_infos(draw, sizes[field.axis]) if infos else None
            else:
                values = functools.partial(draw_values, draw, sizes[field.axis])
                arguments[name] = map_leaves(values, leaf_specs)
        if cls is SegmentBatch:
            _match_reset_slots(arguments)
        recast = functools.partial(draw_recast, draw)
        for field in fields if not exact_dtypes and draw(st.booleans()) else ():
            if field.holds != "infos" and arguments[field.argument] is not None:
                nest = arguments[field.argument]
                arguments[field.argument] = map_leaves(recast, field.specs(spec), nest)
        # Through builds(), so that a failing example is printed as the call that makes it.
        shown = {name: st.just(x) for name, x in arguments.items() if x is not None}
        return draw(st.builds(cls, env_spec=st.just(spec), **shown))

    return batches()


def _match_reset_slots(arguments: dict[str, Any]) -> None:
    """A step that only resets has a reward of 0, and holds the final observation before it."""
    invalid = ~arguments["valids"]
    arguments["rewards"][invalid] = 0
    envs, steps = (arguments["step_types"] >= TERMINAL).nonzero()
    repeated = np.pad(invalid, ((0, 0), (0, 1)))[envs, steps + 1]

    def match(x: Any, final: Any) -> Any:
        final = final.astype(np.result_type(x, final))  # text differs in width
        final[repeated] = x[envs, steps + 1][repeated]
        return final

    nests = arguments["observations"], arguments["final_observations"]
    arguments["final_observations"] = map_leaves(match, *nests)


st.register_type_strategy(TimeStepBatch, time_step_batches())
st.register_type_strategy(TrajectoryBatch, trajectory_batches())
st.register_type_strategy(EpisodeBatch, episode_batches())
st.register_type_strategy(SegmentBatch, segment_batches())
st.register_type_strategy(WindowBatch, window_batches())
st.register_type_strategy(RunBatch, episode_batches() | trajectory_batches())
st.register_type_strategy(Batch, time_step_batches() | episode_batches() | trajectory_batches())
