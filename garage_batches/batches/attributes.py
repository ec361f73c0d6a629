"""The two kinds of attribute that a frozen batch computes when it is read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from garage_batches.core.arrays import is_tensor
from garage_batches.core.freezing import freeze
from garage_batches.core.nest import map_leaves, same_leaves

T = TypeVar("T")


class derived(Generic[T]):
    """A frozen property. It is cached, unless the batch holds tensors, which can change."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, batch: Any, owner: object = None) -> T:
        if batch is None:
            return self  # type: ignore[return-value]
        value: T = map_leaves(freeze, self.compute(batch))
        if not is_tensor(batch.rewards):
            batch.__dict__[self.compute.__name__] = value
        return value


def infos_property(name: str) -> Any:
    """The attribute for an infos field.

    A batch stores a read-only copy of the dict that it was given. It hands the caller's own dict
    back for as long as that holds the same arrays, and its copy from then on.
    """

    def read(batch: Any) -> Any:
        stored = batch.__dict__[name]
        given = batch.__dict__.get("_given", {}).get(name)
        return given if given is not None and same_leaves(given, stored) else stored

    return property(read)
