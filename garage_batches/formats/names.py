"""Keys of nests as names in a file, where a slash would start a group."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH, Nest

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "\0": "%00"})


def member_name(index: int) -> str:
    """The name of a tuple's member, as Minari spells it."""
    return f"_index_{index}"


def numbered(nest: Nest, rename: Callable[[Any], str] = str) -> Nest:
    """A nest of dicts alone, with text for keys."""
    if isinstance(nest, tuple):
        return {member_name(i): numbered(sub, rename) for i, sub in enumerate(nest)}
    if isinstance(nest, dict):
        return {rename(key): numbered(sub, rename) for key, sub in nest.items()}
    return nest


def escaped(nest: Nest) -> Nest:
    """A nest of dicts alone, whose keys are safe as names."""
    return numbered(
        nest, lambda key: {"": "%", ".": "%2E"}.get(key) or str(key).translate(_ESCAPES)
    )


def unescaped(nest: Nest) -> Nest:
    """The nest with the keys that it had before `escaped`."""
    if not isinstance(nest, dict):
        return nest
    return {"" if key == "%" else unquote(key): unescaped(sub) for key, sub in nest.items()}


def flattened(nest: Mapping[str, Nest], prefix: str = "") -> Iterator[tuple[str, Nest]]:
    """Each array, and each empty dict, under its keys joined by slashes."""
    for key, sub in nest.items():
        if isinstance(sub, dict) and sub:
            yield from flattened(sub, f"{prefix}{key}/")
        else:
            yield prefix + key, sub


def nested(named: Mapping[str, Nest]) -> dict[str, Nest]:
    """The reverse of `flattened`."""
    root: dict[str, Nest] = {}
    for name, value in named.items():
        *groups, last = name.split("/")
        if len(groups) > MAX_DEPTH:
            raise StorageError(f"{name:.80} nests deeper than the limit of {MAX_DEPTH} levels.")
        node = root
        for key in groups:
            node = node.setdefault(key, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or last in node:
            raise StorageError(f"{name} is both an array and part of a group.")
        node[last] = value
    return root
