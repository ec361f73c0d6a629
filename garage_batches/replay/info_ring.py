"""The infos of a ring's steps or runs."""

from typing import Any

from garage_batches.collect.info_buffer import InfoBuffer, marks_in, shapes_in
from garage_batches.collect.info_keys import InfoKeys
from garage_batches.core.arrays import (
    Rows,
    take,
    take_rows,
)
from garage_batches.core.columns import as_rows
from garage_batches.core.errors import KeyPath
from garage_batches.core.layout import shape_key
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.table import missing_finals


class InfoRing(InfoBuffer):
    """Infos whose rows are written over. Keys and presence masks are never removed.

    Attributes:
        is_stale: Set whenever what `arrays` gives may have changed, for the owner to clear.
    """

    def __init__(self, size: int, keys: InfoKeys, device: Any) -> None:
        super().__init__(size, keys, device)
        self._marked: set[KeyPath] = set()
        self.is_stale, self._num_omitted = False, 0

    def reserve(self, size: int) -> None:
        """Make room for at least `size` rows."""
        self.is_stale |= size > self._size
        super().reserve(size)

    def copy(
        self, rows: slice | Rows, staged: InfoBuffer, sources: slice | Rows, is_first: bool
    ) -> None:
        """`replace`, with some rows of another buffer."""
        if not self._has_layout_of(staged):
            infos = staged.read(lambda x: take(x, as_rows(sources)))
            return self.replace(as_rows(rows), infos, is_first)
        if len(staged._present) < len(self._present):
            self.erase(rows)
        for path, x in staged._present.items():
            self._present[path][rows] = x[sources]
        for path, x in staged._values.items():
            self._values[path][rows] = x[sources]
        if len(self._marked) < len(self._present):
            for path, present in self._present.items():
                if path not in self._marked and 0 in present[rows].tobytes():
                    self.is_stale = True
                    self._marked.add(path)

    def _has_layout_of(self, staged: InfoBuffer) -> bool:
        """Whether the other's rows can be copied just as they are."""
        if self._device or self._keys.shapes or len(self._keys.omitted) != self._num_omitted:
            return False
        for path, x in staged._values.items():
            own = self._values.get(path)
            if own is None or own.dtype != x.dtype or own.shape[1:] != x.shape[1:]:
                return False
        return staged._present.keys() <= self._present.keys()

    def update(self, rows: Rows, infos: Nest) -> None:
        """Write over some keys of these rows."""
        self.is_stale = True
        self.write(rows, infos)

    def replace(self, rows: Rows, infos: Nest, is_first: bool) -> None:
        """Put a batch's infos in these rows. `is_first` says that none were written before."""
        if not len(rows):
            return
        self.is_stale, self._num_omitted = True, len(self._keys.omitted)
        given: dict[KeyPath, bool] = {}
        bare = _without_marks(infos, (), given)
        held = set(self._present)
        new = given.keys() - held
        self._marked |= held - given.keys()
        self._marked |= {path for path in given if given[path] or (path in new and not is_first)}
        if new:  # which brings in even a key that all these rows lack
            self.write(rows[:1], take_rows(bare, slice(1)))
        self.erase(rows)
        self.write(rows, infos)
        if self._keys.any_renamed:  # some may have gone under other keys than those given
            for path, present in self._present.items():
                if not present[rows].all() or not (is_first or path in held):
                    self._marked.add(path)

    def arrays(self) -> dict[str, Any]:
        """The arrays themselves, and the presence masks of the keys that some row has lacked."""
        dicts: dict[KeyPath, dict[str, Any]] = {(): {}}
        for path in self._present:
            parent, values = dicts.get(path[:-1]), self._values.get(path)
            if parent is not None and self._is_kept(path):
                parent[str(path[-1])] = dicts.setdefault(path, {}) if values is None else values
                if path in self._shapes:
                    parent[shape_key(path[-1])] = self._shapes[path]
        for path, present in self._present.items():
            if path in self._marked and path[-1] in dicts.get(path[:-1], ()):
                dicts[path[:-1]][f"_{path[-1]}"] = present
        return dicts[()]


def _without_marks(infos: Nest, path: KeyPath, found: dict[KeyPath, bool]) -> Nest:
    """The infos less all companions. `found` gets each key's path, and whether it has a mask."""
    if not isinstance(infos, dict):
        return infos
    marks = {f"_{key}" for key, x in marks_in(infos).items() if x.ndim == 1}
    companions = marks.union(map(shape_key, shapes_in(infos)))
    keys = [key for key in infos if key not in companions]
    found |= {(*path, key): f"_{key}" in marks for key in keys}
    return {key: _without_marks(infos[key], (*path, key), found) for key in keys}


def without_missing_finals(episode_infos: Nest) -> tuple[Nest, bool]:
    """Episode infos less the mask that the ring keeps in its index, and whether they had that."""
    if MISSING_FINAL not in episode_infos or missing_finals(episode_infos) is None:
        return episode_infos, False
    apart = (MISSING_FINAL, f"_{MISSING_FINAL}")
    return {key: x for key, x in episode_infos.items() if key not in apart}, True
