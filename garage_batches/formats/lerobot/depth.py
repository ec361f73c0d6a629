"""Depth cameras, whose videos hold 12-bit codes on a scale that their feature states."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError

_CODES = 1 << 12
# What lerobot takes where a feature does not state them. Lengths are in metres.
_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def camera_info(feature: Mapping[str, Any]) -> dict[str, Any]:
    """What a feature states of its camera, under the present key or the former one."""
    infos = (feature.get(key) for key in ("video_info", "info"))
    return {key: x for info in infos if isinstance(info, dict) for key, x in info.items()}


def is_depth(feature: Mapping[str, Any]) -> bool:
    """Whether a feature is of a depth camera."""
    info = camera_info(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def depth_levels(name: str, feature: Mapping[str, Any]) -> NDArray[Any] | None:
    """The depth of each code: in float32 metres if that is the unit, or else in whole millimetres.

    None for a video that only shows depths as colours.
    """
    info = camera_info(feature)
    if "video.depth_min" not in info and not str(info.get("video.pix_fmt")).endswith("12le"):
        return None
    stated = {key: x for key in _DEFAULTS if (x := info.get(f"video.{key}")) is not None}
    low, high, shift, use_log = map(float, (_DEFAULTS | stated).values())
    unit = info.get("depth_unit") or "mm"
    if not low < high or (use_log and low + shift <= 0) or unit not in ("m", "mm"):
        raise StorageError(f"{name} has no usable scale of depths: {stated}, in {unit!r:.20}.")
    if use_log:
        metres = np.geomspace(low + shift, high + shift, _CODES) - shift
    else:
        metres = np.linspace(low, high, _CODES)
    if unit == "m":
        return metres.astype(np.float32)
    millimetres = np.rint(1000 * metres)
    return millimetres.astype(np.uint16 if low >= 0 and millimetres[-1] < 1 << 16 else np.float32)
