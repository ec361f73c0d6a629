"""What counts as an image, for codecs, audits and readers alike."""

import math
from typing import Any

import numpy as np

from garage_batches.core.columns import Column, is_encoded
from garage_batches.core.spaces import Leaf

# A reader holds fewer floats than this in memory, since they are more often a state than a picture.
_LEAST_UNREAD_FLOATS = 1024


def _has_image_rows(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Numbers on several axes: 256 or more, or 64 if they are bytes."""
    least = 64 if dtype.itemsize == 1 else 256
    return dtype.kind in "biuf" and len(shape) > 1 and math.prod(shape) >= least


def is_image_like(leaf: Leaf) -> bool:
    """Whether a leaf of a space is a Box of images."""
    return leaf.kind == "Box" and _has_image_rows(leaf.shape, leaf.dtype)


def is_image(column: Column) -> bool:
    """Whether a column is encoded, or has images that a reader leaves in their file."""
    shape, dtype = column.shape[1:], column.dtype
    is_state = dtype.kind == "f" and math.prod(shape) < _LEAST_UNREAD_FLOATS
    return is_encoded(column) or (_has_image_rows(shape, dtype) and not is_state)
