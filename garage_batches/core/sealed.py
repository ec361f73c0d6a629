"""Refusing an attribute that nothing would read."""

from typing import TYPE_CHECKING, Any


class Sealed:
    """A base for objects whose settings are fixed once they are made.

    `sampler.gamma = 0.9` would do nothing, so it raises. A name that the class has, such as a
    method to patch, can still be set, and so can any name in a user's subclass.
    """

    __slots__ = ()

    if not TYPE_CHECKING:  # to type checkers, it would declare every name

        def __setattr__(self, name: str, value: Any) -> None:
            cls = type(self)
            if name[:1] == "_" or hasattr(cls, name) or not _is_ours(cls):
                return object.__setattr__(self, name, value)
            raise AttributeError(
                f"Setting {name} on a {cls.__name__} would do nothing, as its settings are fixed "
                "when it is made. Make another."
            )


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "garage_batches"
