"""What is known of the keys of one infos field, so that all its buffers store them alike."""

from typing import Any

from garage_batches.core.errors import DataWarning, KeyPath, place, warn
from garage_batches.core.layout import RowType

UNTYPED = (0,)
"""The shape of an empty list, which says nothing of its items."""

_KINDS = dict.fromkeys("biufc", "numbers") | {"U": "text", "T": "text", "S": "bytes"}


class InfoKeys:
    """The keys of the field `name`.

    Attributes:
        omitted: Those that are left out at every step.
        shapes: For each whose shape has changed, the least shape that holds all its values.
        any_renamed: Whether some values were put under a key of their own.
    """

    def __init__(self, name: str) -> None:
        self.name, self.any_renamed = name, False
        self.omitted: set[KeyPath] = set()
        self.shapes: dict[KeyPath, tuple[int, ...]] = {}
        self._types: dict[KeyPath, RowType | None] = {}
        self._reported: set[tuple[KeyPath, str]] = set()

    def omit(self, path: KeyPath, reason: str, *, whole: bool) -> None:
        """Report one value, or with `whole` the key at every step, as left out."""
        if whole:
            self.omitted.add(path)
        extent = "altogether" if whole else "at such steps"
        self._warn_once(path, "", f"{reason}, so it is left out {extent}.")

    def admit(self, path: KeyPath, now: RowType | None) -> KeyPath:
        """Note a value of this type, or a dict for None, and return the key to store it under."""
        was = self._types.setdefault(path, now)
        if was is None or now is None:
            return path if was is now else self.admit(self.rename(path, _kind(now)), now)
        if was.shape == UNTYPED and now.shape not in ((), UNTYPED):
            self._types[path], self.shapes[path] = now, now.shape
        elif now.shape == UNTYPED and was.shape not in ((), UNTYPED):
            self.shapes.setdefault(path, was.shape)
        elif _kind(was) != _kind(now) and not was.shape == now.shape == UNTYPED:
            return self.admit(self.rename(path, _kind(now)), now)
        elif was.shape != now.shape:
            self.shapes[path] = tuple(map(max, self.shapes.get(path, was.shape), now.shape))
        return path

    def empty_type(self, path: KeyPath) -> RowType:
        """That of an empty list under a key that holds arrays."""
        known: Any = self._types[path]
        return RowType(known.dtype, (0,) * len(known.shape))

    def rename(self, path: KeyPath, kind: str) -> KeyPath:
        """The key for those values of `path` that cannot lie in one array with its others."""
        key, self.any_renamed = f"{path[-1]}_{kind}", True
        message = f"has values that cannot share an array with its first. They are under {key!r}."
        self._warn_once(path, kind, message)
        return (*path[:-1], key)

    def _warn_once(self, path: KeyPath, topic: str, text: str) -> None:
        if (path, topic) not in self._reported:
            self._reported.add((path, topic))
            warn(f"{place(self.name, path)} {text}", DataWarning)


def _kind(row_type: RowType | None) -> str:
    if row_type is None:
        return "dict"
    kind = _KINDS.get(row_type.dtype.kind) or row_type.dtype.type.__name__
    return f"{kind}_{len(row_type.shape)}d" if row_type.shape else kind
