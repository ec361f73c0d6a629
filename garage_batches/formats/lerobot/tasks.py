"""The table of tasks, and the columns that index it: `task_index`, and GR00T's annotations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows
from garage_batches.core.nest import Nest
from garage_batches.formats.lerobot.folder import TASK, Folder
from garage_batches.formats.lerobot.texts import Texts
from garage_batches.tables.columns import is_numbers

ANNOTATION, TEXT = "annotation.", ".text"
"""How the name of an annotation starts, and what is added to it for the info with its text."""

_MAX_NUMBER = 1 << 20


def read_tasks(
    folder: Folder, arrays: dict[str, Nest], episodes: Rows, findings: list[Finding]
) -> Texts | None:
    """Each row's, by `task_index`, or else a column of text, or else its episode's metadata."""
    column = arrays.pop(TASK) if isinstance(arrays.get(TASK), Texts) else None
    indices: Any = arrays.get("task_index")
    if is_numbers(indices) and (folder.tasks or column is None):
        keys, rows = np.unique(np.ma.filled(indices, -1).ravel(), return_inverse=True)
        texts = [folder.tasks.get(key) for key in keys.tolist()]
        if None in texts:
            message = f"The tasks lack task_index {keys[texts.index(None)]}, so its text is empty."
            findings.append(Finding("warning", "stale-metadata", message, field=TASK))
        texts = [text or "" for text in texts]
    elif column is not None:
        rows, texts = column.codes, column.values.tolist()
    else:
        keys, rows = np.unique(episodes, return_inverse=True)
        stated = (folder.episodes.get(key, {}).get("tasks") for key in keys.tolist())
        texts = [str(x[0]) if isinstance(x, list) and x else None for x in stated]
    if all(text is None for text in texts):
        return None
    distinct, order = np.unique(np.array([x or "" for x in texts], object), return_inverse=True)
    return Texts(order[rows], distinct)


def annotation_texts(folder: Folder, arrays: Mapping[str, Nest]) -> dict[str, Texts]:
    """The text of each annotation whose values are all in the table."""
    found = {}
    for name, x in arrays.items():
        is_index = is_numbers(x) and x.dtype.kind in "iu" and not np.ma.is_masked(x)
        if name.startswith(ANNOTATION) and is_index and name + TEXT not in arrays:
            keys, rows = np.unique(x.ravel(), return_inverse=True)
            if folder.tasks.keys() >= set(keys.tolist()):
                found[name + TEXT] = Texts(rows, [folder.tasks[key] for key in keys.tolist()])
    return found


def changes_in(texts: NDArray[np.str_]) -> Rows:
    """The first row, and each whose text is not that of the row before."""
    return np.flatnonzero(np.append(True, texts[1:] != texts[:-1]))


class TaskTable:
    """The table of a folder that is being written. It starts as that of the source."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = dict(enumerate(texts))
        self._numbers = {text: number for number, text in reversed(self._texts.items())}
        self._next = len(texts)

    def numbers(self, texts: NDArray[np.str_], former: NDArray[Any] | None = None) -> Rows:
        """The number of each row's text. It keeps its `former` one, unless another has that."""
        changes = changes_in(texts)
        _, firsts, rows = np.unique(texts[changes], return_index=True, return_inverse=True)
        firsts, numbers = changes[firsts], np.empty(len(firsts), np.int64)
        for i in np.argsort(firsts).tolist():
            wanted = -1 if former is None else int(former[firsts[i]].item())
            numbers[i] = self._number(str(texts[firsts[i]]), wanted)
        return numbers[rows].repeat(np.diff(changes, append=len(texts)))

    def _number(self, text: str, wanted: int) -> int:
        if self._texts.get(wanted) == text:
            return wanted
        if text not in self._numbers:
            is_free = 0 <= wanted < _MAX_NUMBER and wanted not in self._texts
            number = self._numbers[text] = wanted if is_free else self._next
            self._texts[number], self._next = text, max(self._next, number + 1)
        return self._numbers[text]

    def texts(self) -> list[str]:
        """Every text, in order. lerobot finds a task by its position, so there are no gaps."""
        return [self._texts.get(i, f"(unused task {i})") for i in range(self._next)]
