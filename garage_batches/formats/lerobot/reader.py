"""Opening a LeRobot folder. Everything but the cameras and wide columns is read into memory."""

import itertools
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending, endings_of
from garage_batches.core.unknown import Flag
from garage_batches.formats.lerobot.cameras import Cameras
from garage_batches.formats.lerobot.checks import absent_episodes, stale_metadata, uneven_times
from garage_batches.formats.lerobot.endings import FLAGS, flag_column, read_endings
from garage_batches.formats.lerobot.fields import (
    default_columns,
    drop_undecodable,
    mapped,
    mapped_finals,
)
from garage_batches.formats.lerobot.folder import COUNTERS, TASK, Folder
from garage_batches.formats.lerobot.own import UNRECOGNISED, Own, OwnPart, open_own, own_layout
from garage_batches.formats.lerobot.rows import Episodes, read_episodes
from garage_batches.formats.lerobot.tasks import TEXT
from garage_batches.tables.mapping import Columns, names_in
from garage_batches.tables.raw import RawTable, raw_table
from garage_batches.tables.source import Location, Options, RawData

_BITS = "unknown_flags"


def open_lerobot(location: Location, options: Options) -> RawData:
    """No frame is decoded."""
    folder = Folder(location.path, location.stack)
    findings: list[Finding] = []
    layout = own_layout(folder)  # first, so that any commit that it shows is noticed
    stored = read_episodes(folder, options.only, findings)
    cameras = Cameras(folder, stored, options.columns, findings)
    findings += [*absent_episodes(folder, stored), *stale_metadata(folder, stored, cameras.sizes)]
    episodes = cameras.filmed(stored, findings)
    findings += [*uneven_times(episodes, folder.fps), *cameras.mismatches(episodes)]
    own = open_own(folder, layout, episodes, cameras, findings)
    maker = _Parts(folder, episodes, cameras, options.columns or {}, findings)

    # An episode whose video is at fault is a part of its own, so that it can be skipped.
    faulty = np.flatnonzero(np.isin(episodes.ids, cameras.faulty()))
    parts_of = np.where(own.numbers == UNRECOGNISED, UNRECOGNISED, own.part_of) if own else None
    changes = faulty if parts_of is None else np.flatnonzero(np.diff(parts_of))
    bounds = np.unique([0, *faulty, *(faulty + 1), *(changes + 1), len(episodes.ids)]).tolist()
    parts = [
        maker.ours(episodes.select(runs), own, runs) if own else maker.theirs(episodes.select(runs))
        for runs in itertools.starmap(slice, itertools.pairwise(bounds))
    ]
    source = RawData(parts.__iter__, bounds[-1], findings=findings, metadata=folder.metadata())
    # Without an episode's rows, only the metadata says how many frames of a video it takes.
    stated = [folder.episodes.get(episode, {}).get("length") for episode in stored.ids.tolist()]
    if options.only or stated == stored.lengths.tolist():
        source = source._replace(ids=episodes.ids.tolist())
    if own is None:
        return source
    spaces = own.spaces(maker.own_fields)
    return source._replace(
        env_spec=own.env_spec if len(spaces) == 2 else None,
        max_episode_length=own.env_spec.max_episode_length,
        spaces=spaces,
        metadata={**source.metadata, **own.metadata()},
    )


class _Parts:
    """Makes a part of some episodes, by choices that hold for the whole folder.

    Attributes:
        own_fields: Those that came as our writer had them.
    """

    def __init__(
        self,
        folder: Folder,
        episodes: Episodes,
        cameras: Cameras,
        given: Columns,
        findings: list[Finding],
    ) -> None:
        self._folder, self._cameras, self._given = folder, cameras, given
        named = episodes.arrays | cameras.columns(episodes)
        self._defaults = default_columns(named)
        before = set(names_in(self._defaults))
        findings += drop_undecodable(named, self._defaults, given)
        self._left_out = before - set(names_in(self._defaults))
        self._task_changes = episodes.task_changes()
        self.own_fields: set[str] = set()

    def theirs(self, episodes: Episodes) -> RawTable:
        """Episodes that another program wrote."""
        named, found = self._named(episodes), self._cameras.faults(episodes)
        columns = mapped(self._folder, named, self._defaults, self._given)
        flags = {field: columns.pop(field) for field in FLAGS if field in columns}
        endings = read_endings(episodes.lengths, flags, found)
        self._add_flags(episodes, columns, flags, endings)
        self._add_task(episodes, columns)
        self._add_counter(episodes, columns)
        return raw_table(episodes.lengths, endings, columns, found)

    def ours(self, episodes: Episodes, own: Own, runs: slice) -> RawTable:
        """Episodes of a folder that we wrote, which are all of one part, or all not recognised."""
        part, numbers = own.parts[own.part_of[runs.start]], own.numbers[runs]
        columns = self._own_columns(episodes, part, numbers, counted=own.has_counters)
        found = self._cameras.faults(episodes)
        flags = {field: columns.pop(field) for field in FLAGS if field in columns}
        bits = columns.get(_BITS, np.zeros(len(numbers), np.int32))
        if len(flags) < 2 and "step_types" in columns and not self._given.keys() & FLAGS:
            endings = endings_of(columns["step_types"][offsets_of(episodes.lengths)[1:] - 1])
            # Such a step type only holds a place. The repair rules take the ending from the bits.
            endings[bits & Flag.ENDING > 0] = Ending.CUT
        else:
            # Flags in mid-episode were reported when they were first read.
            endings = read_endings(episodes.lengths, flags, [])
            bits = bits & ~(Flag.ENDING | Flag.ENDED | Flag.DROPPED)
        if self._given.get("rewards") or "rewards" in self._defaults:
            bits = bits & ~Flag.REWARDS
        if _BITS in columns:
            columns[_BITS] = bits
        has_task = any(TASK in columns.get(infos, ()) for infos in ("env_infos", "episode_infos"))
        is_default = episodes.tasks is None or [*episodes.tasks.values] == [own.default_task]
        if self._task_changes or not (has_task or is_default):
            self._add_task(episodes, columns)
        if numbers[0] == UNRECOGNISED:
            self._add_flags(episodes, columns, flags, endings)
            self._add_counter(episodes, columns)
        return raw_table(episodes.lengths, endings, columns, found)

    def _own_columns(
        self, episodes: Episodes, own: OwnPart, numbers: Rows, *, counted: bool
    ) -> dict[str, Nest]:
        """A field that the caller has chosen, or whose columns changed, is read as from any set."""
        private = own.steps(episodes, numbers)
        named = self._named(episodes) | private
        fields = own.columns(episodes, numbers, named)
        kept = {field: nest for field, nest in fields.items() if field not in self._given}
        self.own_fields |= kept.keys()
        defaults = {
            field: names
            for field, names in self._defaults.items()
            if field in ("observations", "actions") or names not in own.names
        }
        if "rewards" in defaults:  # another program has added them
            kept.pop("rewards", None)
        done = dict.fromkeys(kept.keys() & {"observations", "actions", "rewards"})
        columns = mapped(self._folder, named, defaults, {**self._given, **done})
        if "observations" not in kept or "next_observations" in columns:
            kept.pop("last_observations", None)
        if "observations" not in kept and "next_observations" not in columns:
            names = self._given.get("observations", defaults["observations"])
            finals = mapped_finals(self._folder, own.finals(episodes, numbers, named), names)
            kept |= {} if finals is None else {"last_observations": finals}
        if "env_infos" in kept:  # a column that no field has is an info, as in any folder
            used = {*own.names_of(kept), *(name + TEXT for name in own.names), *private}
            used |= {name for name in COUNTERS if not counted or name in kept["env_infos"]}
            added = {name: x for name, x in columns["env_infos"].items() if name not in used}
            kept["env_infos"] = {**kept["env_infos"], **added}
        return columns | kept

    def _named(self, episodes: Episodes) -> dict[str, Nest]:
        named = episodes.arrays | self._cameras.columns(episodes)
        return {name: x for name, x in named.items() if name not in self._left_out}

    def _add_flags(
        self, episodes: Episodes, columns: dict[str, Any], flags: dict[str, Nest], endings: Any
    ) -> None:
        """A flag that says more than how its episode ends, such as when it succeeded, is kept."""
        for field in () if "env_infos" in self._given else flags.keys() - self._given.keys():
            name, x = FLAGS[field], np.ravel(flags[field]).astype(bool)
            if (x != flag_column(name, episodes.lengths, endings)).any():
                columns["env_infos"] = {**columns.get("env_infos", {}), name: x}

    def _add_task(self, episodes: Episodes, columns: dict[str, Any]) -> None:
        if episodes.tasks is not None:
            infos = "env_infos" if self._task_changes else "episode_infos"
            task = episodes.task(by_step=self._task_changes)
            columns[infos] = {TASK: task, **columns.get(infos, {})}

    def _add_counter(self, episodes: Episodes, columns: dict[str, Any]) -> None:
        """With it, the repair rules cut a run where rows are missing."""
        counter = episodes.counter()
        if counter is not None and (counter != episodes.step_numbers()).any():
            columns["step"] = counter
