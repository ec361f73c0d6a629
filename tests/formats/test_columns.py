"""Every kind of file column gives the rows that numpy would."""

import contextlib

import numpy as np
import pytest

from garage_batches.files.containers import arrow, hdf5, npz
from garage_batches.tables import columns
from tests.formats.files import save_keys

X = np.arange(60).reshape(30, 2)
ROWS = [slice(3, 20), slice(20, 30), slice(0, 0), slice(1, 2), np.array([[29, 0], [7, 7]])]


@pytest.fixture(params=["npz", "hdf5", "parquet"])
def column(request, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_BLOCK_BYTES", 64)
    path = tmp_path / f"a.{request.param}"
    with contextlib.ExitStack() as stack:
        if request.param == "parquet":
            table = pytest.importorskip("pyarrow").table({"x": X.tolist()})
            pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=7)
            yield arrow.Parquet(path, stack).columns()["x"]
        else:
            opened = npz.open_npz if request.param == "npz" else hdf5.Hdf5
            yield opened(save_keys(path, x=X), stack)["x"]


def test_rows_are_taken_in_any_order(column):
    for rows in (*ROWS, *reversed(ROWS), np.zeros(0, int)):
        assert np.array_equal(column.take(rows), X[rows])


@pytest.mark.parametrize("extra", [[0, 5, 6, 20], [4, 5, 19, 29]])
def test_extra_rows_are_a_column_of_their_own(column, extra):
    rest, kept = columns.Remainder(column, np.array(extra)), np.delete(X, extra, 0)
    for start, stop in [(0, 4), (4, 4), (4, 17), (17, 26), (2, 3), (0, 26)]:
        assert np.array_equal(rest.take(slice(start, stop)), kept[start:stop])
        assert np.array_equal(rest.extras.take(np.array([1, 2])), X[extra[1:3]])
    assert np.array_equal(rest.extras.take(slice(0, 4)), X[extra])
