"""How metadata follows an edit. What the edit makes false is put right, or else removed.

Each function takes a plain copy of the metadata, which it changes, then the table as it was before
the edit, and the edit's arguments.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from garage_batches.core.arrays import Rows
from garage_batches.core.errors import KeyPath
from garage_batches.core.layout import RowType
from garage_batches.core.nest import leaves, member
from garage_batches.core.table import Table
from garage_batches.datasets.mapping import Edit
from garage_batches.store.metadata import SEEDS
from garage_batches.transforms.crop import cropped_index

Entries = dict[str, Any]

# These make an environment again, which would step at the old rate.
_ENVIRONMENTS = ("env_spec", "eval_env_spec", "env_args", "env_info")
# robomimic's count of steps.
_TOTAL = "total"
_CAMERA_INFOS = ("info", "video_info")
# The feature that an entry of GR00T's modality.json means, by its group, unless it names one.
_MODALITIES = {"state": "observation.state", "action": "action", "video": "observation.images.{}"}


def after_crop(metadata: Entries, table: Table, starts: Rows | None, stops: Rows | None) -> None:
    """A seed no longer gives the first observation of a run that has lost its start."""
    index = cropped_index(table.index, starts, stops)
    if isinstance(seeds := metadata.get(SEEDS), list) and len(seeds) <= len(index):
        lost = (index.firsts > table.index.firsts).tolist()
        metadata[SEEDS] = [None if gone else seed for seed, gone in zip(seeds, lost, strict=False)]
    if index.num_steps < table.index.num_steps:
        metadata.pop(_TOTAL, None)


def after_resample(metadata: Entries, table: Table, old_fps: float, fps: float, _: str) -> None:
    """Every rate is the new one."""
    if fps == old_fps:
        return
    metadata["fps"] = fps
    for key in (*_ENVIRONMENTS, _TOTAL):
        metadata.pop(key, None)
    for feature in _dicts(metadata.get("features")).values():
        for stated in (feature, *_dicts(feature, *_CAMERA_INFOS).values()):
            stated |= dict.fromkeys(stated.keys() & {"fps", "video.fps"}, fps)


def after_rename(metadata: Entries, table: Table, names: Mapping[Any, str]) -> None:
    """Each feature has the name that a writer gives its new key."""
    moves = {}
    for key, new in names.items():
        for path, _ in leaves(table.layout["observations"][key]) if new != key else ():
            name = ".".join(map(str, (new, *path)))
            if old := _feature_name(metadata, "observations", (key, *path)):
                moves[old] = name if name.startswith("observation.") else f"observation.{name}"
    for stale in {*moves.values()} - moves.keys():
        _remove(metadata, stale)
    if moves:
        metadata["features"] = {moves.get(k, k): x for k, x in metadata["features"].items()}
    for group, key, name in _modalities(metadata):
        if name in moves:
            group[key]["original_key"] = moves[name]


def after_choosing_keys(metadata: Entries, table: Table, keys: list[Any]) -> None:
    """The other observations' features are gone."""
    for path, _ in leaves(table.layout["observations"]):
        if path[0] not in keys:
            _remove(metadata, _feature_name(metadata, "observations", path))


def after_map(metadata: Entries, table: Table, edit: Edit) -> None:
    """A feature has its new shape. Its entries lose their names, as they may have moved."""
    new = dict(leaves(edit.layout, edit.path))
    for path, before in leaves(member(table.layout[edit.field], edit.path), edit.path):
        if not (name := _feature_name(metadata, edit.field, path)):
            continue
        feature, row = metadata["features"][name], new.get(path)
        if row is None:
            _remove(metadata, name)
        elif feature.get("dtype") in ("video", "image") and _is_resized(before, row):
            _resize(feature, before.shape, row.shape)
        else:
            dtype = "string" if row.dtype.kind in "UTO" else row.dtype.name
            feature.clear()
            feature |= {"dtype": dtype, "shape": [*row.shape] or [1], "names": None}
            _remove_modalities(metadata, name)


def _is_resized(before: RowType, after: RowType) -> bool:
    """Whether channel-last frames are still the same kind of frame."""
    alike = before.dtype == after.dtype and before.shape[2:] == after.shape[2:]
    return alike and len(after.shape) == 3


def _resize(camera: Entries, before: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Its stated axes keep their order. What it says of its video is about the old frames."""
    is_channel_first = camera.get("shape") == [before[2], *before[:2]] != [*before]
    camera["shape"] = [shape[2], *shape[:2]] if is_channel_first else [*shape]
    for info in _dicts(camera, *_CAMERA_INFOS).values():
        for key in [*info]:
            if key.startswith("video.") and key not in ("video.fps", "video.is_depth_map"):
                del info[key]


def _feature_name(metadata: Entries, field: str, path: KeyPath) -> str | None:
    """The feature, in LeRobot's terms, that describes a leaf of the observations or actions."""
    keys = list(map(str, path))
    names = [".".join((prefix, *keys)) for prefix in (field[:-1], field)]
    if field == "observations":
        names += [".".join(keys)] if keys else ["observation.state", "observation.image"]
    return next(filter(_dicts(metadata.get("features")).__contains__, names), None)


def _remove(metadata: Entries, name: str | None) -> None:
    if name:
        metadata["features"].pop(name, None)
        _remove_modalities(metadata, name)


def _remove_modalities(metadata: Entries, name: str) -> None:
    for group, key, meant in [*_modalities(metadata)]:
        if meant == name:
            del group[key]


def _modalities(metadata: Entries) -> Iterator[tuple[Entries, str, Any]]:
    """Each entry of GR00T's modality.json: its group, its key there, and its feature's name."""
    for kind, group in _dicts(metadata.get("modality"), *_MODALITIES).items():
        for key, entry in _dicts(group).items():
            yield group, key, str(entry.get("original_key") or _MODALITIES[kind].format(key))


def _dicts(node: Any, *keys: str) -> dict[str, Entries]:
    """The members of a dict, or those under `keys`, that are dicts. Metadata can hold anything."""
    members = node.items() if isinstance(node, dict) else ()
    return {k: x for k, x in members if isinstance(x, dict) and (k in keys or not keys)}
