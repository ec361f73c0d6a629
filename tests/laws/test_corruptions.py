"""Every fault is refused, and blamed on the right place."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.errors import place
from tests.laws.model import each_type


@each_type
@given(data=st.data())
def test_every_corruption_is_refused_with_its_field_path_and_row(batches, data):
    batch = data.draw(batches())
    corruptions = gbst.corruptions(batch)
    for _ in range(8):
        corruption = data.draw(corruptions)
        with pytest.raises(gb.BatchError) as caught:
            type(batch)(**corruption.arguments)
        error = caught.value
        assert (error.field, error.path) == (corruption.field, corruption.path)
        assert error.row == corruption.row
        assert place(error.field, error.path[:-1]) in str(error)
        assert error.row is None or f"row {error.row}" in str(error)
