import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.layout import RowType, conform, has_layout, join, layout_of, union
from garage_batches.core.nest import map_leaves

FLOATS, BOOLS = RowType(np.dtype("f4"), (2,)), RowType(np.dtype(bool), ())
NEST = {"a": np.zeros((3, 2), "f4"), "b": (np.zeros(3, bool), np.zeros(3, bool)), "c": None}
LAYOUT = {"a": FLOATS, "b": (BOOLS, BOOLS), "c": None}


def test_a_nest_has_its_own_layout():
    assert layout_of(NEST) == LAYOUT
    assert has_layout(NEST, LAYOUT)


@pytest.mark.parametrize(
    "change",
    [
        {"a": np.zeros((3, 2))},
        {"a": np.zeros((3, 1), "f4")},
        {"a": {}},
        {"b": (np.zeros(3, bool), np.zeros(3))},
        {"c": np.zeros(3)},
        {"d": np.zeros(3)},
    ],
)
def test_and_no_other(change):
    assert not has_layout(NEST | change, LAYOUT)
    assert not has_layout({"x": NEST["a"]}, {"x": LAYOUT})


def test_layouts_join_as_their_arrays_do():
    wide = RowType(np.dtype("f8"), (2,))
    parts = [{"x": FLOATS, "ax": FLOATS}, {"x": np.zeros((5, 2)), "y": FLOATS, "ax": FLOATS}]
    assert union(parts, "infos") == {"x": wide, "ax": FLOATS, "y": FLOATS, "_y": BOOLS}
    with pytest.raises(gb.BatchError, match=r"shape \(2,\) in batch 0, but .* \(3, 2\) in batch 1"):
        union([{"x": FLOATS}, {"x": RowType(np.dtype("f4"), (3, 2))}], "infos")


def test_only_an_underscore_makes_a_mark():
    parts = [{"x": np.ones(1)}, {"x": np.ones(1), "ax": np.ones(1)}]
    joined = map_leaves(np.ndarray.tolist, join(parts, [(1,), (1,)], "infos"))
    assert joined == {"x": [1, 1], "ax": [0, 1], "_ax": [False, True]}


def test_a_key_named_like_a_mark_may_hold_anything_if_all_parts_have_it():
    parts = [{"x": np.ones(1), "_x": np.full(1, 7)}] * 2
    assert join(parts, [(1,), (1,)], "infos")["_x"].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"xy": FLOATS}, {"_xy": {"z": FLOATS}}], r"infos\['_xy'\] is not a bool.*have 'xy'"),
        ([{"x": {}}, {"x": FLOATS}], r"holds a dict in batch 0, but numbers of shape \(2,\)"),
        (
            [{"x": np.array([b"a"])}, {"x": np.array([1], "m8[s]")}],
            r"bytes_ of shape \(\).*timedelta",
        ),
    ],
)
def test_what_cannot_be_joined_is_described(parts, message):
    with pytest.raises(gb.BatchError, match=message):
        union(parts, "infos")


def test_a_missing_key_is_located():
    with pytest.raises(gb.BatchError, match="is in batch 1 but not in batch 0"):
        union([{}, {"x": FLOATS}], "infos", fill_missing=False)


def test_dicts_inside_tuples_conform():
    layout = ({"x": FLOATS, "_x": BOOLS},)
    (part,) = conform(({"x": np.ones((1, 2), "f2")},), layout, (1,))
    assert (part["x"].dtype, part["_x"].tolist()) == ("f4", [True])


def test_what_is_filled_is_on_the_parts_device(torch):
    parts = [{}, {"x": torch.ones(2, device="meta")}]
    joined = join(parts, [(1,), (2,)], "infos", device=torch.device("meta"))
    assert [(x.device.type, x.shape) for x in joined.values()] == [("meta", (3,))] * 2


def test_layouts_with_rows_of_two_shapes_have_no_union():
    parts = [{"a": FLOATS}, {"a": RowType(np.dtype("f4"), (3,))}]
    with pytest.raises(gb.BatchError, match=r"\(2,\).* in batch 0, but .*\(3,\).* in batch 1"):
        union(parts, "env_infos")
