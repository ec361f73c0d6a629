"""Reading back what our writer keeps beside the format's own columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.formats.arrow import from_arrow
from garage_batches.formats.lerobot.cameras import Cameras
from garage_batches.formats.lerobot.folder import (
    COUNTERS,
    DONE,
    OWN_FOLDER,
    OWN_RUNS,
    TASK,
    TRUNCATED,
    Folder,
    read_table,
    require_fetched,
)
from garage_batches.formats.lerobot.rows import Episodes
from garage_batches.formats.own_fields import OWN
from garage_batches.formats.parts import FIELDS
from garage_batches.formats.video import Video
from garage_batches.store.metadata import SEEDS
from garage_batches.store.spec_json import expect, spec_from_json

_BY_RUN = [field.argument for field in FIELDS if field.axis == "run"]


class Own:
    """The spec, the nests and the run fields of a folder that we wrote.

    Attributes:
        env_spec: The spec.
    """

    def __init__(self, folder: Folder, cameras: Cameras) -> None:
        self._folder, self._cameras, self._stated = folder, cameras, folder.info[OWN]
        self.env_spec = spec_from_json(self._stated["env_spec"])
        self._fields: dict[str, Nest] = expect(self._stated["fields"], dict)
        self._channels_first: dict[str, bool] = expect(self._stated["cameras"], dict)
        self._names = {name for _, (name, _) in leaves(self._fields)}
        table = read_table(folder.path / OWN_RUNS)
        self._runs = {f.name: from_arrow(table[f.name], f) for f in table.schema}
        self._finals: dict[str, Video] = {}
        for _, (name, _) in leaves(self._fields["last_observations"]):
            if name in self._channels_first:
                if "/" in name or "\\" in name:
                    raise StorageError(f"The name {name!r:.80} leads out of the folder.")
                path = folder.path / OWN_FOLDER / f"{name}.mp4"
                if path.is_file():
                    self._finals[name] = Video(require_fetched(path))
        cameras.videos += self._finals.values()

    def describes(self, episodes: Episodes) -> bool:
        """Whether the episodes and the columns are still those that were written, or some."""
        lengths, ids = self._runs["lengths"], episodes.ids
        known = {TASK, *episodes.arrays, *self._cameras.sizes, *self._runs, *self._finals}
        in_range = ids.min() >= 0 and ids.max() < len(lengths)
        return self._names <= known and in_range and np.array_equal(lengths[ids], episodes.lengths)

    def columns(self, episodes: Episodes, named: Mapping[str, Nest]) -> dict[str, Nest]:
        """The nest of each field. A column that was added since is an info."""
        found = {**named, **{name: x[episodes.ids] for name, x in self._runs.items()}}
        mark, _ = self._fields.get("episode_infos", {}).get(MISSING_FINAL, (None, None))
        repeated = np.ravel(found.get(mark, False)).astype(bool)
        pairs = (leaves(self._fields[field]) for field in ("observations", "last_observations"))
        for (_, (name, _)), (_, (final, _)) in zip(*pairs, strict=True):
            if (first := self._channels_first.get(name)) is not None:
                camera = self._cameras.filmed_by[name]
                found[name] = camera.column(episodes.ids, channels_first=first)
                found[final] = camera.finals(episodes.ids, self._finals[final], repeated, first)

        def column(field: str, name: str, shape: list[int]) -> Nest:
            x = episodes.task(by_step=field not in _BY_RUN) if name == TASK else found[name]
            return x.reshape(len(x), *shape) if isinstance(x, np.ndarray) else x

        columns = {
            field: map_leaves(lambda leaf, field=field: column(field, *leaf), nest)
            for field, nest in self._fields.items()
        }
        used = (*self._names, *COUNTERS, DONE, TRUNCATED)
        added = {name: x for name, x in named.items() if name not in used}
        return columns | {"env_infos": columns["env_infos"] | added}


def open_own(
    folder: Folder, episodes: Episodes, cameras: Cameras, findings: list[Finding]
) -> Own | None:
    """None for a folder that another program wrote, or has changed past recognition."""
    if OWN not in folder.info:
        return None
    if (folder.path / OWN_RUNS).is_file() and (own := Own(folder, cameras)).describes(episodes):
        return own
    message = (
        f"Episodes, columns or files were changed after {OWN} wrote it, so its spec, final "
        "observations and episode infos are left out. It is read as any other LeRobot folder."
    )
    findings.append(Finding("warning", "stale-metadata", message, field=OWN))
    return None


def own_metadata(folder: Folder, ids: Rows) -> dict[str, Any]:
    """The metadata that the writer was given, if there was one, for these episodes."""
    metadata = dict(expect(folder.info[OWN]["metadata"], dict)) if OWN in folder.info else {}
    if isinstance(seeds := metadata.get(SEEDS), list):
        metadata[SEEDS] = [seeds[i] if 0 <= i < len(seeds) else None for i in ids.tolist()]
    return metadata
