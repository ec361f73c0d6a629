"""The entries of `features` in a folder that is being written."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from garage_batches.files.containers.video import LOSSLESS, Codec
from garage_batches.formats.lerobot.depth import camera_info, is_depth
from garage_batches.formats.lerobot.texts import LANGUAGE

_MAX_AXES = 5
_AXES = ["height", "width", "channels"]


def stored_shape(x: NDArray[Any]) -> tuple[int, ...]:
    """lerobot calls a scalar's shape (1,), and has a limit on the axes."""
    return x.shape[1:] if 1 < x.ndim <= _MAX_AXES + 1 else (x[0].size,)


def array_feature(
    name: str, x: NDArray[Any], stated: Mapping[str, Any], fps: float
) -> dict[str, Any]:
    """What the source stated, such as the joints' names, carries over if the shape is the same."""
    shape = list(stored_shape(x))
    dtype = "language" if name in LANGUAGE else "string" if x.dtype.kind == "U" else x.dtype.name
    feature = {"dtype": dtype, "shape": shape}
    if not stated or stated.get("shape", shape) != shape:
        return feature | {"names": None}
    return {**stated, **feature} | ({"fps": fps} if "fps" in stated else {})


def camera_feature(
    frames: NDArray[Any], stated: Mapping[str, Any], codec: Codec | None, fps: float
) -> dict[str, Any]:
    """That of channel-last frames, in a video or, with no codec, as images."""
    height, width, channels = shape = frames.shape[1:]
    feature = {"dtype": "video" if codec else "image", "shape": [*shape], "names": _AXES}
    names = stated.get("names")
    if isinstance(names, list) and len(names) == 3:
        is_last = names[2] in ("channel", "channels")  # which is how lerobot tells
        if stated.get("shape") == ([*shape] if is_last else [channels, height, width]):
            feature |= {"shape": stated["shape"], "names": names}
    before = camera_info(stated)
    info = {key: x for key, x in before.items() if not key.startswith(("video.", "audio."))}
    depth_key = "video.is_depth_map" if "video.is_depth_map" in before else "is_depth_map"
    if codec:
        video = dict(zip(_AXES, shape, strict=True)) | _encoding(codec, shape) | {"fps": fps}
        info |= {f"video.{key}": x for key, x in video.items()}
        info |= {"has_audio": False, depth_key: False}
    elif is_depth(stated) and channels == 1:
        info["is_depth_map"] = True
        if stated.get("dtype") == "video":  # whose depths are read in millimetres by default
            info["depth_unit"] = info.get("depth_unit") or "mm"
    return feature | ({"info": info} if info else {})


def _encoding(codec: Codec, shape: tuple[int, ...]) -> dict[str, Any]:
    """lerobot encodes with these when it cuts a video, and has no encoder for RGB."""
    pixel_format = "yuv444p" if codec is LOSSLESS else codec.pixel_format(shape)
    settings = {key: int(codec.options[key]) for key in ("g", "crf")}
    return {"codec": codec.name, "pix_fmt": pixel_format, **settings}
