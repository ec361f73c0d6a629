"""Nests: dicts and tuples, to any depth, with arrays at the leaves."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

from garage_batches.core.errors import BatchError, KeyPath, StorageError, place

Nest: TypeAlias = Any
"""Any nest, inside the package. Public signatures use `core.types`."""

MAX_DEPTH = 64
"""Spaces and infos that nest deeper than this are refused."""


class FrozenDict(dict[Any, Any]):
    """A read-only dict. `copy()` and `|` give plain ones."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A batch's dicts are read-only. Use evolve() or with_agent_infos().")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type["FrozenDict"], tuple[dict[Any, Any]]]:
        return FrozenDict, (dict(self),)


EMPTY = FrozenDict()


def map_leaves(fn: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `fn` to the matching leaves of nests, in the first one's structure and key order."""
    if isinstance(nest, dict):
        if not nest:
            return EMPTY
        if not others:  # apart for speed, as samplers come here at every draw
            return FrozenDict({key: map_leaves(fn, sub) for key, sub in nest.items()})
        return FrozenDict(
            {key: map_leaves(fn, sub, *[o[key] for o in others]) for key, sub in nest.items()}
        )
    if isinstance(nest, tuple):
        return tuple([map_leaves(fn, *subs) for subs in zip(nest, *others, strict=True)])
    return fn(nest, *others)


def map_with_paths(fn: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """As `map_leaves`, but `fn` gets each leaf's key path first."""
    paths = (path for path, _ in leaves(nest))
    return map_leaves(lambda *xs: fn(next(paths), *xs), nest, *others)


def with_leaves(nest: Nest, values: Iterable[Any]) -> Nest:
    """A nest of the same structure whose leaves are `values`, in order."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), nest)


def in_order_of(specs: Nest, nest: Nest) -> Nest:
    """`nest` with its keys in the order that `specs` has them."""
    return map_leaves(lambda _, x: x, specs, nest)


def leaves(nest: Nest, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf with its key path, in the order that `map_leaves` visits them."""
    if isinstance(nest, (dict, tuple)):
        for key, sub in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from leaves(sub, (*path, key))
    else:
        yield path, nest


def member(nest: Nest, path: KeyPath) -> Nest:
    """What stands at a key path."""
    for key in path:
        nest = nest[key]
    return nest


def same_leaves(nest: Nest, other: Nest) -> bool:
    """Whether two nests hold the very same objects under the same keys."""
    if isinstance(nest, dict) and isinstance(other, dict):
        return nest.keys() == other.keys() and all(same_leaves(nest[k], other[k]) for k in nest)
    if isinstance(nest, tuple) and isinstance(other, tuple):
        return len(nest) == len(other) and all(map(same_leaves, nest, other))
    return nest is other


def match(
    specs: Nest,
    nest: Nest,
    name: str,
    fn: Callable[[KeyPath, Any, Any], Any] = lambda path, leaf, x: x,
    *,
    adapt: Callable[[KeyPath, Any, Any], Any] | None = None,
    path: KeyPath = (),
) -> Nest:
    """Walk a nest against a space's, and give `fn(path, leaf, x)` for each leaf, in its order.

    A missing or extra member, or the wrong container, is a BatchError about the field `name`.
    `adapt(path, specs, node)` may first respell each node where the space has a dict or a tuple.
    """
    if not isinstance(specs, (dict, tuple)):
        return fn(path, specs, nest)
    if adapt is not None:
        nest = adapt(path, specs, nest)
    members = {
        key: match(specs[key], nest[key], name, fn, adapt=adapt, path=(*path, key))
        for key in _matching_keys(specs, nest, name, path)
    }
    return FrozenDict(members) if isinstance(specs, dict) else tuple(members.values())


def _matching_keys(specs: Nest, nest: Nest, name: str, path: KeyPath) -> Any:
    """The keys of a dict or tuple of specs, which `nest` must have too, and no others."""
    kind = dict if isinstance(specs, dict) else tuple
    if not isinstance(nest, kind):
        raise BatchError(
            f"{place(name, path)} is of type {type(nest).__name__}, but {name} must conform to "
            f"the space, which has a {kind.__name__} there.",
            name,
            path,
        )
    wanted, got = (list(n) if isinstance(n, dict) else range(len(n)) for n in (specs, nest))
    if odd := set(wanted) ^ set(got):
        key = next(key for key in (*wanted, *got) if key in odd)
        raise BatchError(
            f"{place(name, (*path, key))} is {'missing' if key in wanted else 'not in the space'}, "
            f"but {name} must conform to the space, whose members there are {list(wanted)}.",
            name,
            (*path, key),
        )
    return wanted


def nested(named: Mapping[str, Nest]) -> dict[str, Nest]:
    """Columns in groups, by the slashes in their names."""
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
