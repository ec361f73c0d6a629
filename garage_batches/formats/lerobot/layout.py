"""Where each array of a batch goes in a LeRobot folder, and under which name.

An array with a row for each step becomes a feature, unless lerobot could not load it or a copy
would have more features than its source. Those, and the arrays with a row for each run, go in our
own subfolder.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.nest import Nest, member
from garage_batches.core.schema import Field, schema
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import Table
from garage_batches.core.unknown import ENDINGS, REWARDS
from garage_batches.files.containers.video_copy import coding_of
from garage_batches.formats.lerobot.depth import depth_levels, is_depth
from garage_batches.formats.lerobot.endings import FLAGS, flags_to_write, suffice
from garage_batches.formats.lerobot.folder import COUNTERS, REWARD, TASK
from garage_batches.formats.lerobot.frames import Frames
from garage_batches.formats.lerobot.tasks import ANNOTATION, TEXT
from garage_batches.formats.lerobot.texts import LANGUAGE
from garage_batches.store.metadata import featureless
from garage_batches.tables.columns import is_numbers
from garage_batches.tables.export import Export
from garage_batches.tables.own_fields import numbered

_MIN_SIDE = 16
# The channels and dtypes that an image file holds exactly.
_IMAGE_TYPES = ((1, "uint8"), (3, "uint8"), (4, "uint8"), (1, "uint16"), (1, "float32"))
_RESERVED = (*COUNTERS, TASK, "lengths", "fingerprint")

Places = dict[str, tuple[str, KeyPath]]
"""By name, the field and the path of each array."""


class Layout:
    """The layout for runs that are like those of a table.

    With `fixed`, the stated features are all that the folder has, and any other array is private.

    Attributes:
        stated: The features of the source, if that is a LeRobot data set.
        fields: By field, a nest of [name, row shape].
        steps: The arrays with a row for each step.
        runs: Those with a row for each run.
        private: The names of the `steps` that are no features.
        cameras: How each camera is stored, by name. Final frames are images.
        channels_first: Whether the batch has each camera that way.
        colour: The cameras to which `compression` applies.
        flags: The columns of end flags.
        annotations: The infos that index the tasks. Their text is under the name with `TEXT`.
    """

    def __init__(self, table: Table, export: Export, *, fixed: bool = False) -> None:
        stated = export.metadata.get("features")
        pairs = stated.items() if isinstance(stated, dict) else ()
        self.stated: dict[str, Any] = {name: x for name, x in pairs if isinstance(x, dict)}
        self.steps: Places = {}
        self.runs: Places = {}
        self.private: set[str] = set()
        self.cameras: dict[str, Literal["video", "image"]] = {}
        self.channels_first: dict[str, bool] = {}
        self.colour: set[str] = set()
        self._camera_at: dict[KeyPath, str] = {}
        arrays = export.fields(table.select(slice(1)), may_be_camera)
        self._export, self._infos = export, arrays["env_infos"]
        # A column that is named like a flag, but has NaN or text, is no flag.
        flags = [name for name in self.stated if _is_flag(self._infos.get(name, np.zeros(0, bool)))]
        self.flags = flags_to_write(flags, ENDINGS not in export.unknown)
        if fixed or (self.stated and suffice(flags, export.source.table().index.endings)):
            self.flags = [name for name in FLAGS.values() if name in flags]
        self.annotations = [key for key in self._infos if _is_annotation(key, self._infos)]
        self.fields = {
            field.argument: self._names(field, (), arrays[field.name])
            for field in schema(TrajectoryBatch)
            if field.name != "lengths" and arrays[field.name] is not None
        }
        if fixed:
            self.private |= self.steps.keys() - self.stated.keys()

    def _names(self, field: Field, path: KeyPath, nest: Nest) -> Nest:
        if isinstance(nest, dict | tuple):
            keys = nest if isinstance(nest, dict) else range(len(nest))
            spelled = zip(keys, numbered(nest), strict=True)
            return {text: self._names(field, (*path, key), nest[key]) for key, text in spelled}
        shape, is_text = nest.shape[1:], nest.dtype.kind == "U"
        is_loadable = not (0 in shape or (is_text and shape))
        if not is_loadable and field.name in ("observations", "actions"):
            where = place(field.argument, path)
            problem = f"{where} has rows of {nest.dtype}{list(shape)}"
            raise StorageError(f"{problem}, which lerobot cannot load.")
        is_task = field.argument in ("env_infos", "episode_infos") and path == (TASK,)
        if is_task and is_text and not shape and TASK not in self.steps:
            name = TASK
        else:
            name = self._name(field, path, nest)
            while name in (*self.steps, *self.runs, *self.flags, *_RESERVED):
                name += "_"
        (self.steps if field.axis == "step" else self.runs)[name] = field.name, path
        if field.axis == "step" and not (is_loadable and self._is_feature(field, path, name)):
            self.private.add(name)
        if field.holds == "observation":
            self._add_camera(field, path, name, nest)
        return [name, list(shape)]

    def _is_feature(self, field: Field, path: KeyPath, name: str) -> bool:
        is_unstated = field.holds == "infos" and name not in self.stated
        if is_unstated and info_name(field.name, path[0]) in featureless(self._export.metadata):
            return False
        if field.name == "env_infos" and len(path) == 1:
            key = path[0]
            if key in [f"_{flag}" for flag in FLAGS.values()]:  # the mark of one that some have
                key = str(key)[1:]
            is_sources_counter = key in COUNTERS and "episode_index" in self._infos
            is_sources_flag = key in FLAGS.values() and _is_flag(self._infos.get(key))
            return not (is_sources_counter or is_sources_flag or key == f"_{TASK}")
        is_unknown = field.name == "rewards" and REWARDS in self._export.unknown
        return not is_unknown and field.name != "step_types"

    def _name(self, field: Field, path: KeyPath, x: NDArray[Any]) -> str:
        """The source's name for an array, or lerobot's usual one. It is safe as a folder's."""
        keys = [re.sub(r"[^\w.-]", "_", str(key)) for key in path]
        if field.name == "observations":
            bare = "image" if _is_rgb(self._leaf(field, path), x) else "state"
            choices = [["observation", *(keys or [bare])], ["observations", *keys]]
            choices.append(keys or ["observation"])
        elif field.name == "actions":
            choices = [["action", *keys], ["actions", *keys]]
        elif field.name == "rewards" and REWARDS not in self._export.unknown:
            choices = [[REWARD], ["reward"]]
        elif field.name == "env_infos":
            choices = [["info", *keys] if self._is_taken(".".join(keys), x) else keys]
        else:
            choices = [[field.argument, *keys]]
        names = [".".join(choice).encode()[:200].decode(errors="ignore") for choice in choices]
        free = (name for name in names if name not in (*self._infos, *_RESERVED))
        return next(filter(self.stated.__contains__, free), names[0])

    def _is_taken(self, name: str, x: NDArray[Any]) -> bool:
        """Whether lerobot or a reader would take an info of this name for something else."""
        if name in ("", *_RESERVED, *self.flags):
            return True
        if name in FLAGS.values() and _is_flag(x):
            return True
        if name in LANGUAGE:
            return x.dtype.kind != "U" or x.ndim > 1
        is_meaningful = name in (*FLAGS.values(), REWARD, "subtask_index")
        return (
            is_meaningful or name.startswith(("observation", "action"))
        ) and name not in self.stated

    def _leaf(self, field: Field, path: KeyPath) -> Leaf:
        leaf: Leaf = member(field.specs(self._export.env_spec), path)
        return leaf

    def _add_camera(self, field: Field, path: KeyPath, name: str, x: Any) -> None:
        """Frames keep their form. Raw colour becomes video, and depths stay exact as images."""
        if field.axis == "run":
            if camera := self._camera_at.get(path):
                self.cameras[name], self.channels_first[name] = "image", self.channels_first[camera]
            return
        stated, compression = self.stated.get(name, {}), self._export.compression
        is_rgb = _is_rgb(self._leaf(field, path), x) and not is_depth(stated)
        kind, is_first = stated.get("dtype"), is_rgb and x.shape[3] != 3
        if not is_rgb:
            is_stated = kind in ("video", "image") and len(x.shape) == 4
            if not (is_stated and (x.shape[3], x.dtype.name) in _IMAGE_TYPES):
                return
            is_video = kind == "video" and self._can_be_copied(name, path)
        elif compression or kind in ("video", "image"):
            is_video = compression != "jpeg" if compression else kind == "video"
        else:
            is_video = not Frames(x, np.arange(1), is_first).files()[0]
        self.cameras[name] = "video" if is_video else "image"
        self.channels_first[name], self._camera_at[path] = is_first, name
        if is_rgb:
            self.colour.add(name)

    def _can_be_copied(self, name: str, path: KeyPath) -> bool:
        """Whether every run is in a video that can be cut exactly, on the stated scale if any."""
        table, stated, videos = self._export.source.table(), self.stated[name], set()
        column = member(table.steps["observations"], path)
        levels: Any = depth_levels(name, stated) if is_depth(stated) else None
        for first, last in zip(table.index.firsts, table.index.lasts, strict=True):
            stored = Frames(column, np.arange(first, last + 1), False).stored
            if not stored or not np.array_equal(stored.levels, levels):  # type: ignore[arg-type]
                return False
            videos.add(stored.video)
        return levels is None or all(coding_of(video)[0] == "hevc" for video in videos)


def info_name(field: str, key: object) -> str:
    """How the metadata lists an info that has no feature. Its mark has the same name."""
    return f"{field}.{str(key).removeprefix('_')}"


def may_be_camera(column: Any) -> bool:
    """Whether a member of the observations has the axes and the dtype of one."""
    return len(column.shape) == 4 and column.dtype in (np.uint8, np.uint16, np.float32)


def _is_flag(x: Nest) -> bool:
    return is_numbers(x) and x.dtype.kind == "b"


def _is_annotation(key: str, infos: Mapping[str, Nest]) -> bool:
    numbers, texts = infos[key], infos.get(key + TEXT)
    is_index = key.startswith(ANNOTATION) and is_numbers(numbers) and numbers.dtype.kind in "iu"
    is_text = isinstance(texts, np.ndarray) and (texts.dtype.kind, texts.ndim) == ("U", 1)
    return is_index and is_text and re.fullmatch(r"[\w.-]+", key) is not None


def _is_rgb(leaf: Leaf, x: NDArray[Any]) -> bool:
    """With narrower bounds, or only a few pixels, the values are unlikely to be colours."""
    is_bytes = x.dtype == np.uint8 and (leaf.floor, leaf.ceiling) == (0, 255)
    sizes = sorted(leaf.shape)
    has_three = len(sizes) == 3 and sizes[0] == 3 and 3 in leaf.shape[::2]
    return leaf.kind == "Box" and is_bytes and has_three and sizes[1] >= _MIN_SIDE
