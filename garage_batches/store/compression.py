"""The argument `compression`: which codec it gives to each leaf of the observations."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, Union

import numpy as np

from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.images import is_image_like
from garage_batches.core.messages import Message, Option
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves
from garage_batches.core.spaces import Leaf
from garage_batches.store.codecs import JPEG, ZSTD, Codec, image_size

Compression: TypeAlias = Union[Literal["zstd", "jpeg", "none"], Mapping[Any, "Compression"], None]  # noqa: UP007
"""A codec for every image-like observation, or a dict that gives observation keys their own."""

# Smaller grids, such as MiniGrid's 7 by 7, hold symbols, which JPEG would turn into others.
_SHORTEST_PICTURE_SIDE = 8


def codecs_for(compression: Compression, env_spec: EnvSpec) -> Nest:
    """A `Codec` or None for each leaf of the observations, in a nest like theirs.

    A name that stands for one key applies to its leaf. Any other applies to the image-like leaves
    under it. There "jpeg" needs an 8-bit image, and gives zstd to the other image-like ones.

    Raises:
        ValueError: An unknown name or key, or a leaf that the codec cannot hold.
        ImportError: The `compression` extra is missing.
    """
    codecs = _resolve(compression, env_spec._observation_leaves, ())
    for _, codec in leaves(codecs):
        if codec:
            codec.require()
    return codecs


def _resolve(given: object, specs: Nest, path: KeyPath) -> Nest:
    where, target = Message(Option("compression"), place("", path)), place("observations", path)
    if given is None or (isinstance(given, str) and given == "none"):
        return map_leaves(lambda _: None, specs)
    if isinstance(given, Mapping):
        keys = [] if isinstance(specs, Leaf) else _keys(specs)
        for key in given:
            if key not in keys:
                has = f"the keys {keys}" if keys else "no keys"
                raise ValueError(Message(where, f" names {key!r}, but {target} has {has}."))
        if isinstance(specs, Leaf):
            return None
        members = {key: _resolve(given.get(key), specs[key], (*path, key)) for key in keys}
        return FrozenDict(members) if isinstance(specs, dict) else tuple(members.values())
    if not isinstance(given, str) or given not in ("zstd", "jpeg"):
        raise ValueError(
            Message(
                where,
                " must be 'zstd', 'jpeg', 'none', None, or a dict from observation keys to those, "
                f"but is {given!r:.60}.",
            )
        )
    if path and isinstance(specs, Leaf):
        codecs = _for_named_leaf(given, specs)
    else:
        codecs = map_leaves(lambda leaf: _for_any_leaf(given, leaf), specs)
    if given == "jpeg" and not any(codec is JPEG for _, codec in leaves(codecs)):
        raise ValueError(
            Message(
                where,
                f" is 'jpeg', but {target} has no 8-bit image: a uint8 Box from 0 to 255, of shape "
                "(height, width), or with 1 or 3 channels. 'zstd' takes any numbers.",
            )
        )
    if path and codecs is None:
        raise ValueError(
            Message(where, f" is {given!r}, but {target} is text, which is not compressed.")
        )
    return codecs


def _keys(specs: Nest) -> list[Any]:
    return list(specs if isinstance(specs, dict) else range(len(specs)))


def _for_named_leaf(name: str, leaf: Leaf) -> Codec | None:
    if name == "jpeg":
        return JPEG if is_8_bit_image(leaf) else None
    return None if leaf.kind == "Text" else ZSTD


def _for_any_leaf(name: str, leaf: Leaf) -> Codec | None:
    size = image_size(leaf.shape) if name == "jpeg" and is_8_bit_image(leaf) else None
    if size and min(size[:2]) >= _SHORTEST_PICTURE_SIDE:
        return JPEG
    return ZSTD if is_image_like(leaf) else None


def is_8_bit_image(leaf: Leaf) -> bool:
    """With narrower bounds, JPEG's errors would leave the space."""
    in_bytes = leaf.kind == "Box" and leaf.dtype == np.uint8
    return in_bytes and (leaf.floor, leaf.ceiling) == (0, 255) and bool(image_size(leaf.shape))
