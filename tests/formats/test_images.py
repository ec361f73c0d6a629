"""Columns of PNG and JPEG bytes."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.columns import Column
from garage_batches.files.containers.images import Images
from tests.formats.builders import encode

pytest.importorskip("PIL.Image")

FRAMES = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)


class Rows(Column):
    """A column of bytes that notes which rows were asked for."""

    def __init__(self, rows):
        self.rows, self.asked = np.array([*rows, None], object)[:-1], []
        self.shape, self.dtype = self.rows.shape, self.rows.dtype

    def take(self, rows):
        self.asked += np.arange(len(self.rows))[rows].tolist()
        return self.rows[rows]


def test_each_row_that_is_asked_for_is_decoded_once():
    rows = Rows(map(encode, FRAMES))
    images = Images(rows, "camera", "rlds", (6, 8, 3))
    wanted = np.array([[3, 0], [3, 3]])
    assert np.array_equal(images.take(wanted), FRAMES[wanted])
    assert rows.asked == [0, 3]
    assert np.array_equal(images.take(slice(1, 3)), FRAMES[1:3])
    assert images.take(np.zeros((0, 2), int)).shape == (0, 2, 6, 8, 3)


def test_the_first_header_gives_the_size():
    assert Images(Rows([encode(FRAMES[0], "JPEG")]), "camera", "rlds").shape == (1, 6, 8, 3)


def test_depth_keeps_its_16_bits_and_grey_widens_to_colour():
    depth, grey = FRAMES[0, ..., 0].astype(np.uint16) * 257, FRAMES[0, ..., 0]
    column = Images(Rows([encode(depth)]), "depth", "rlds", (6, 8, 1), dtype=np.uint16)
    assert np.array_equal(column.take(slice(1))[0, ..., 0], depth)
    column = Images(Rows([encode(grey)]), "grey", "rlds", (6, 8, 3))
    assert np.array_equal(column.take(slice(1))[0], np.stack([grey] * 3, -1))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode(FRAMES[0, :5]), "is an image of 5 by 8"),
        (encode(np.zeros((6, 8, 4), np.uint8)), "in RGBA"),
        (encode(FRAMES[0])[:-60], "is a damaged image"),
        (encode(FRAMES[0], "BMP"), "is not a PNG or JPEG"),
        ("frames/0.png", "never followed"),
        (None, "holds no image"),
    ],
    ids=["size", "alpha", "cut short", "bitmap", "name", "null"],
)
def test_a_row_that_is_not_such_an_image_is_named(data, message):
    images = Images(Rows([encode(FRAMES[0]), data]), "camera", "rlds", (6, 8, 3))
    with pytest.raises(gb.StorageError, match=f"Row 1 of camera .*{message}"):
        images.take(np.array([0, 1]))


@pytest.mark.parametrize("shape", [(1 << 16, 1 << 16, 3), (3, 8, 8), (0, 8, 3), (8,)])
def test_a_shape_that_no_image_has_is_refused(shape):
    with pytest.raises(gb.StorageError, match="claims images"):
        Images(Rows([]), "camera", "rlds", shape)
