"""Wherever two dtypes meet, the values survive or the join is refused."""

import itertools
import math
import tempfile
from types import MappingProxyType

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches.core.casts import common_dtype, copy_to_numpy, exact_array, holds, real_array
from garage_batches.core.layout import RowType
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT, runs

DTYPES = [np.dtype(code) for code in "?bBhHiIqQefd"]
SPEC = gb.EnvSpec(spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Discrete(1))


def hard_values(dtype):
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return [0, 1, -1, 0.1, limits.max, limits.tiny, np.inf, min(2.0**63, float(limits.max))]
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [x for x in (0, 1, -1, 2**24 + 1, 2**53 + 1, 2**62 + 1, low, high) if low <= x <= high]


NUMBERS = [np.array([x], dtype) for dtype in DTYPES for x in hard_values(dtype)]


def run(x=None, last=None, **fields):
    """One step, from `x` to `last`."""
    x = np.zeros(1) if x is None else x
    given = {"observations": x, "last_observations": x if last is None else last, "rewards": x}
    return gb.TrajectoryBatch.from_arrays(
        env_spec=SPEC, actions=[0], step_types=[TIMEOUT], lengths=[1], **given | fields
    )


def with_info(x):
    return run(env_infos={"x": x})


def concatenated(a, b):
    joined = gb.TrajectoryBatch.concatenate(run(a), run(b))
    return joined.observations, joined.rewards, joined.last_observations


def filled(a, b):
    parts = with_info(a), run(), with_info(b)
    return [gb.TrajectoryBatch.concatenate(*parts, fill_missing=True).env_infos["x"][::2]]


def as_tensors(a, b):
    pytest.importorskip("torch")
    return [gb.TrajectoryBatch.concatenate(run(a).to("cpu"), run(b).to("cpu")).rewards]


def from_lists(a, b):
    values = [*a.tolist(), *b.tolist()]
    paths = [*with_info(a).to_list(), *with_info(b).to_list()]
    infos = [runs([[0, 1, 2]], [MID], env_infos={"x": x}) for x in (values, [a[0], b[0]])]
    return [x.env_infos["x"] for x in (*infos, gb.TrajectoryBatch.from_list(SPEC, paths))]


def next_observations(a, b):
    """Of two runs: the first ends at `b`, and the second at a zero of its dtype."""
    batch = gb.TrajectoryBatch.from_arrays(
        env_spec=SPEC,
        observations=a.repeat(3),
        last_observations=np.concatenate([b, np.zeros_like(b)]),
        actions=[0] * 3,
        rewards=[0] * 3,
        step_types=[FIRST, TERMINAL, TERMINAL],
        lengths=[2, 1],
    )
    return [
        batch.next_observations[:2],
        gb.TransitionSampler(batch)[:2].next_observations,
        gb.WindowSampler(batch[0], 2)[0].next_observations[0],
        gb.FrameStack(2).apply(batch).last_observations[0],
    ]


def in_a_segment(a, b):
    segment = gb.SegmentBatch.from_arrays(
        env_spec=SPEC,
        observations=a.repeat(3)[None],
        final_observations=b,
        actions=[[0, 0]],
        rewards=[[0, 0]],
        step_types=[[FIRST, TERMINAL]],
    )
    return [segment.to_time_steps().next_observations]


def replayed(a, b):
    buffer = gb.ReplayBuffer(SPEC, 2, seed=0)
    for order, x in enumerate((a, b)):
        buffer.add(run(x, env_infos={"x": x, "order": [order]}))
    sample = buffer.sample_timesteps(20)
    sample = sample[np.unique(sample.env_infos["order"], return_index=True)[1]]
    return sample.observations, sample.rewards, sample.env_infos["x"]


def stored(a, b, flush=True):
    with tempfile.TemporaryDirectory() as folder:
        with gb.DatasetWriter(folder, SPEC) as writer:
            for x in (a, b):
                writer.append(run(x, env_infos={"x": x}))
                if flush:
                    writer.flush()
        with gb.Dataset(folder) as dataset:
            shards = gb.TrajectoryBatch.concatenate(*dataset.iter_shards())
            batches = gb.load(folder), dataset[:], gb.TransitionSampler(dataset)[:], shards
    return [x for batch in batches for x in (batch.rewards, batch.env_infos["x"])]


def stored_together(a, b):
    return stored(a, b, flush=False)


def collected(a, b):
    builder = gb.SegmentBuilder(SPEC, 1, 2)
    builder.start([0])
    for x in (a, b):
        builder.add([0], [0], [0], [False], [False], {"x": x}, agent_infos={"x": x})
    segment = builder.build()
    return segment.env_infos["x"][0], segment.agent_infos["x"][0]


def some_dtype_holds(values):
    whole = all(math.isfinite(x) and x == int(x) for x in values)
    fits = whole and (max(values) < 2**63 and min(values) >= -(2**63))
    fits |= whole and min(values) >= 0 and max(values) < 2**64
    return fits or all(float(x) == x for x in values)


def check(join, a, b):
    """Python compares its integers and floats exactly."""
    values = [*a.tolist(), *b.tolist()]
    if some_dtype_holds(values):
        results = join(a, b)
        assert [x.tolist() for x in results] == [values] * len(results)
    else:
        with pytest.raises(gb.BatchError, match="No dtype holds all its values"):
            join(a, b)


@pytest.mark.parametrize(
    "join",
    [
        *(concatenated, filled, as_tensors, from_lists, next_observations, in_a_segment),
        *(replayed, stored, stored_together, collected),
    ],
)
@settings(max_examples=10)
@given(a=st.sampled_from(NUMBERS), b=st.sampled_from(NUMBERS))
@example(a=np.int64([2**62 + 1]), b=np.uint64([2**63 + 5]))
@example(a=np.uint64([2**64 - 1]), b=np.int8([-1]))
@example(a=np.float32([2]), b=np.int64([-(2**62) - 1]))
@example(a=np.int64([2**53 + 1]), b=np.float64([0.5]))
@example(a=np.float16([0.1]), b=np.int32([2**24 + 1]))
def test_every_way_of_joining_two_dtypes(join, a, b):
    # A collector keeps values that do not join under a second key.
    if join is not collected or some_dtype_holds([*a.tolist(), *b.tolist()]):
        check(join, a, b)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_pair_of_hard_values(dtype):
    def join(a, b):
        common = common_dtype([a, b], "x")
        return [np.concatenate([a.astype(common), b.astype(common)])]

    for a, b in itertools.product([x for x in NUMBERS if x.dtype == dtype], NUMBERS):
        check(join, a, b)
        check(lambda a, b: [exact_array([a.item(), b[0]], "x")], a, b)


@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_a_dtype_holds_an_array_only_if_it_holds_every_value(target):
    def survives(value):
        if target.kind == "f":
            with np.errstate(over="ignore"):
                return float(target.type(value)) == value
        low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
        return low <= value <= high and value % 1 == 0

    for x in NUMBERS:
        both = np.concatenate([x, np.zeros_like(x), x])
        assert holds(target, both) == survives(x.item()), x
        assert holds(target, x[:0])


def test_values_that_are_not_numbers_or_not_there():
    complex64, float32 = np.dtype(np.complex64), np.dtype(np.float32)
    assert holds(complex64, np.array([1j, np.nan])) and not holds(complex64, np.array([0.1j]))
    assert holds(float32, np.array([np.nan])) and not holds(np.dtype(int), np.array([np.nan]))
    assert holds(np.dtype(object), np.array([2**63 + 5], np.uint64))
    unread, large = RowType(np.dtype(np.int64), ()), np.uint64([2**63 + 5])
    assert common_dtype([unread, np.float32([0.5])], "x") == np.float64
    assert common_dtype([RowType(np.dtype(np.uint8), ()), np.int8([1]), large], "x") == np.uint64
    with pytest.raises(gb.BatchError):  # since what is unread may be negative
        common_dtype([unread, large], "x")


def test_lists_are_copied_by_the_rules_of_their_field():
    fortran = np.asfortranarray(np.zeros((2, 2)))
    assert exact_array(fortran, "x").flags.c_contiguous
    assert exact_array([np.nan, "nan"], "x").dtype == object
    with pytest.raises(gb.BatchError, match="changes some"):
        exact_array([2**53 + 1, np.nan], "x")
    copied = copy_to_numpy(None, MappingProxyType({"none": [], "rows": [{"a": 1}]}), "infos")
    assert (copied["none"].shape, copied["rows"]["a"].tolist()) == ((0,), [1])
    assert copy_to_numpy(None, [{"a": 1}, 2], "infos").tolist() == [{"a": 1}, 2]
    with pytest.raises(gb.BatchError, match=r"\['b'\] at row 1, but \['a'\] at row 0"):
        copy_to_numpy(None, [{"a": 1}, {"b": 2}], "infos")
    with pytest.raises(gb.BatchError, match=r"actions\['arm'\] cannot become one array"):
        copy_to_numpy(SPEC._action_leaves, [[1], [1, 2]], "actions", ("arm",))
    with pytest.raises(gb.BatchError, match="MaskedArray"):
        run(rewards=np.ma.masked_array([1.0], [True]))


def test_only_real_tensors_are_real_arrays(torch):
    tracked = torch.ones(1, requires_grad=True)
    assert real_array("x", tracked) is tracked
    with pytest.raises(gb.BatchError, match="real numbers"):
        real_array("x", torch.ones(1, dtype=torch.complex64))


def test_numpys_dtype_stays_wherever_it_is_exact():
    assert common_dtype([np.int64([2**60]), np.uint64([3])], "x") == np.float64
    assert common_dtype([np.int64([1]), np.complex64([np.nan])], "x") == np.complex128
    assert exact_array([2**60, 0.5, np.nan], "x").dtype == np.float64
    assert exact_array(["a", "bc"], "x").dtype == "U2"


def test_a_refusal_names_the_place():
    parts = [with_info(np.array([x])) for x in (2**62 + 1, 0.5)]
    with pytest.raises(gb.BatchError, match=r"env_infos\['x'\] joins float64 and int64"):
        gb.TrajectoryBatch.concatenate(*parts)
    with pytest.raises(gb.BatchError, match=r"env_infos\['x'\] has large integers"):
        with_info([[2**53 + 1, 1j]])


def test_dates_that_a_finer_unit_cannot_hold():
    far, near, fine = (
        np.array([x], "M8") for x in ("9000", "2000", "2000-01-01T00:00:00.000000001")
    )
    assert holds(fine.dtype, near)
    with pytest.raises(gb.BatchError, match="changes some"):
        common_dtype([far, fine], "x")


@pytest.mark.parametrize("values", [[b"\x01\x00\x00", b"\x02"], ["a\0", "b"], [1, "a"]])
def test_lists_of_text_keep_what_numpy_would_change(values):
    assert runs([[0, 1, 2]], [MID], env_infos={"x": values}).env_infos["x"].tolist() == values


def test_bytes_join_bytes_that_had_to_stay_objects():
    parts = [with_info(x) for x in ([b"a"], [b"b\0"])]
    assert gb.TrajectoryBatch.concatenate(*parts).env_infos["x"].tolist() == [b"a", b"b\0"]
