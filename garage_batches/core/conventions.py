"""What metadata says that the numbers mean, which data sets must agree on to be joined."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from garage_batches.core.errors import BatchError, KeyPath, place

Conventions: TypeAlias = Mapping[KeyPath, Any]
"""The frame rate, and the names of each feature's entries, by their places in the metadata."""

FPS: KeyPath = ("fps",)


def conventions_in(metadata: Mapping[str, Any]) -> Conventions:
    """Those that the metadata states. A camera's names are left out: they only label its axes."""
    found: dict[KeyPath, Any] = {}
    if isinstance(fps := metadata.get("fps"), (int, float)):
        found[FPS] = fps
    features = metadata.get("features")
    for key, feature in features.items() if isinstance(features, Mapping) else ():
        if not isinstance(feature, Mapping) or feature.get("dtype") in ("video", "image"):
            continue
        if names := list(_names(feature.get("names"))):
            found["features", key, "names"] = names
    return found


def as_metadata(conventions: Conventions) -> dict[str, Any]:
    """New metadata that states these and no more."""
    features = {path[1]: {"names": x} for path, x in conventions.items() if path != FPS}
    return {"fps": conventions.get(FPS), "features": features}


def _names(node: Any) -> Iterator[str]:
    """LeRobot has a list of names, lists by group, or a position for each name."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, Mapping) and all(isinstance(x, int) for x in node.values()):
        yield from sorted(node, key=node.__getitem__)
    elif isinstance(node, (Mapping, list)):
        for member in node.values() if isinstance(node, Mapping) else node:
            yield from _names(member)


def require_agreement(parts: Sequence[Conventions], noun: str, *, only_order: bool = False) -> None:
    """Refuse sources that contradict each other. One that states nothing contradicts nothing.

    Args:
        parts: Those of each source.
        noun: What the error calls a source, before its number.
        only_order: Accept other rates and other names, but not the same names in another order.
    """
    seen: dict[object, tuple[int, Any]] = {}
    for number, conventions in enumerate(parts):
        for path, value in conventions.items():
            if only_order and path == FPS:
                continue
            key = (path, *sorted(value)) if only_order else path
            first, stated = seen.setdefault(key, (number, value))
            if stated != value:
                raise BatchError(
                    f"{place('metadata', path)} is {stated!s:.300} in {noun} {first}, but "
                    f"{value!s:.300} in {noun} {number}. {_advice(path, stated, value)} If they do "
                    f"mean the same, say so with the Dataset's with_metadata({path[0]}=...).",
                    "metadata",
                    path,
                )


def _advice(path: KeyPath, a: Any, b: Any) -> str:
    if path == FPS:
        return "A step would not be one length of time. A Mixture can draw from both."
    if sorted(a) == sorted(b):
        return "These are the same names in another order, so reorder the entries of one."
    return "An entry would not have one meaning. A Mixture can draw from both."
