"""Writing one blank step, to learn before a recording begins which features its runs will have."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.batches.open_table import HeldRuns
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.casts import holds
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, StorageError, place
from garage_batches.core.nest import Nest, map_leaves, map_with_paths, member
from garage_batches.core.schema import contents, trusted
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import TERMINAL
from garage_batches.files import writing
from garage_batches.files.file import read_json
from garage_batches.formats.lerobot.continuing import compression_of, video_keys
from garage_batches.formats.lerobot.declared import declared_infos, with_info
from garage_batches.formats.lerobot.endings import FLAGS
from garage_batches.formats.lerobot.folder import COUNTERS, INFO
from garage_batches.formats.lerobot.layout import Layout
from garage_batches.formats.lerobot.writer import Writer, rate_of
from garage_batches.store.metadata import Metadata
from garage_batches.tables.export import Export

_ASKED_BY = {"exact": "None", "h264": "'h264'", "av1": "'av1'"}


class Trial:
    """What the writer makes of a spec. It raises whatever a real run would, for that spec.

    Args:
        env_spec: The spec.
        compression: The writer's.
        metadata: Its "features", if any, name the joints and declare infos as features.
        fields: Where the folder has its infos, as in a `Layout`, if we wrote it.

    Attributes:
        layout: That of the blank step.
        info: The info.json of its folder.
        declared: The infos that are features.
    """

    def __init__(
        self, env_spec: EnvSpec, compression: Any, metadata: Metadata, fields: Mapping[str, Nest]
    ) -> None:
        rate_of(metadata)
        self._env_spec, blank = env_spec, _blank(env_spec)
        with writing.temporary_folder() as folder, contextlib.ExitStack() as stack:
            export = Export(HeldRuns(blank), folder, folder, metadata, compression)
            self.layout = layout = Layout(blank._table, export)
            others = {
                name: x
                for name, x in layout.stated.items()
                if name not in (*layout.steps, *COUNTERS, *FLAGS.values())
            }
            for name, x in others.items():
                if name.startswith(("observation", "action")) or x.get("dtype") in (
                    "video",
                    "image",
                ):
                    names = [
                        n for n, at in layout.steps.items() if at[0] in ("observations", "actions")
                    ]
                    raise StorageError(f"The spec gives {names}, and not the feature {name}.")
            self.declared, values = declared_infos(others, fields), contents(blank)
            for declared in self.declared:
                values = with_info(values, declared.path, declared.zeros(1))
            source = HeldRuns(trusted(TrajectoryBatch, env_spec, values))
            writer = Writer(export._replace(source=source), stack)
            writer.add(source.table())
            writer.finish()
            self.info = read_json(folder / INFO)
            self._compressions = {
                name: compression_of(folder, name) for name in video_keys(self.info["features"])
            }

    def require_fit(self, folder: Path, features: Mapping[str, Any]) -> None:
        """Refuse a folder with other observations or actions, or videos in another codec."""
        for name, (field, path) in self.layout.steps.items():
            if field not in ("observations", "actions"):
                continue
            ours, theirs = _described(self.info["features"][name]), _described(features.get(name))
            if ours != theirs:
                remedy = " See compression." * ({ours[:5], theirs[:5]} == {"video", "image"})
                raise StorageError(
                    f"{place(field, path)} would be the feature {name}, as {ours}, but {folder} "
                    f"has {theirs} under that name.{remedy}"
                )
        # lerobot joins a camera's videos, which takes one codec.
        for name, asked in self._compressions.items():
            if (found := compression_of(folder, name)) not in (None, asked):
                raise StorageError(
                    f"The videos of {name} in {folder} are {found}, so new ones must be too. "
                    + (
                        f"Pass compression={_ASKED_BY[found]}."
                        if found in _ASKED_BY
                        else "That codec is not written: record in another folder."
                    )
                )

    def in_dtypes(self, fields: Mapping[str, Nest], features: Mapping[str, Any]) -> dict[str, Nest]:
        """A batch's fields in the dtypes of the features. A value that would change is refused."""
        names = {at: name for name, at in self.layout.steps.items()}

        def cast(field: str, path: Any, x: Any) -> Any:
            name = names["observations" if field == "last_observations" else field, path]
            if name not in features or x.dtype.kind not in "biuf":
                return x
            dtype = self._dtype(name, features[name]["dtype"])
            if not holds(dtype, x):
                message = f"has values that {dtype}, the dtype of the feature {name}, cannot hold."
                raise BatchError(f"{place(field, path)} {message} Cast them first.", field, path)
            return x if x.dtype == dtype else x.astype(dtype)

        def cast_field(field: str) -> Nest:
            return map_with_paths(lambda path, x: cast(field, path, x), fields[field])

        typed = ("observations", "last_observations", "actions", "rewards")
        return {**fields, **{field: cast_field(field) for field in typed}}

    def _dtype(self, name: str, stated: str) -> np.dtype[Any]:
        if name not in self.layout.cameras:
            return np.dtype(stated)
        leaf: Leaf = member(self._env_spec._observation_leaves, self.layout.steps[name][1])
        return leaf.dtype


def _described(feature: Mapping[str, Any] | None) -> str:
    return f"{feature.get('dtype')}{feature.get('shape')}" if feature else "nothing"


def _blank(env_spec: EnvSpec) -> TrajectoryBatch[Any, Any]:
    def row(leaf: Leaf) -> Any:
        return np.zeros((1, *leaf.shape), str if leaf.kind == "Text" else leaf.dtype)

    fields = {
        "observations": map_leaves(row, env_spec._observation_leaves),
        "last_observations": map_leaves(row, env_spec._observation_leaves),
        "actions": map_leaves(row, env_spec._action_leaves),
        "rewards": np.zeros(1, np.float32),
        "step_types": np.array([TERMINAL], np.int8),
        "lengths": np.ones(1, np.int64),
        "from_reset": np.ones(1, bool),
    }
    return trusted(TrajectoryBatch, env_spec, fields)
