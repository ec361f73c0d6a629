"""The entries of `features` in a folder that is being written."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from garage_batches.files.containers.video_copy import Stored, coding_of, keeps_pace
from garage_batches.files.containers.video_encoder import LOSSLESS, Codec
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
    shape: tuple[int, ...], stated: Mapping[str, Any], encoding: Codec | Stored | None, fps: float
) -> dict[str, Any]:
    """That of channel-last frames: in a video that is encoded or copied, or else as images."""
    height, width, channels = shape
    feature: dict[str, Any]
    feature = {"dtype": "video" if encoding else "image", "shape": [*shape], "names": _AXES}
    names, info = stated.get("names"), camera_info(stated)
    is_last = isinstance(names, list) and names[2:] in (["channel"], ["channels"])  # as in lerobot
    if stated.get("shape") == ([*shape] if is_last or not names else [channels, height, width]):
        feature = {**stated, "dtype": feature["dtype"]} | ({"fps": fps} if "fps" in stated else {})
        feature.pop("video_info", None)
    if not encoding:
        info = _without_video(info)
        if is_depth(stated) and channels == 1:
            info["is_depth_map"] = True
            if stated.get("dtype") == "video":  # whose depths are read in millimetres by default
                info["depth_unit"] = info.get("depth_unit") or "mm"
    elif isinstance(encoding, Stored) and "video.codec" in info:
        # lerobot merges only sets that state the same, so nothing is added.
        codec, _ = coding_of(encoding.video)
        info |= {"video.codec": codec} | ({"video.fps": fps} if "video.fps" in info else {})
    else:
        depth_key = "video.is_depth_map" if "video.is_depth_map" in info else "is_depth_map"
        video = dict(zip(_AXES, shape, strict=True)) | _encoding(encoding, shape) | {"fps": fps}
        info = info if isinstance(encoding, Stored) else _without_video(info)
        info |= {f"video.{key}": x for key, x in video.items()}
        info |= {"has_audio": info.get("has_audio", False), depth_key: is_depth(stated)}
    if info.get("has_audio") and not (
        isinstance(encoding, Stored) and keeps_pace(encoding.video, fps)
    ):
        info = {k: x for k, x in info.items() if not k.startswith("audio.")} | {"has_audio": False}
    return feature | ({"info": info} if info or feature.get("info") else {})


def _without_video(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in info.items() if not key.startswith(("video.", "audio."))}


def _encoding(encoding: Codec | Stored, shape: tuple[int, ...]) -> dict[str, Any]:
    """lerobot encodes with these when it cuts a video, and has no encoder for RGB."""
    if isinstance(encoding, Stored):
        codec, pixel_format = coding_of(encoding.video)
        if pixel_format != "gbrp":
            return {"codec": codec, "pix_fmt": pixel_format}
        encoding = LOSSLESS
    pixel_format = "yuv444p" if encoding is LOSSLESS else encoding.pixel_format(shape)
    settings = {key: int(encoding.options[key]) for key in ("g", "crf")}
    return {"codec": encoding.name, "pix_fmt": pixel_format, **settings}
