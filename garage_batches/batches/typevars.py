"""The type parameters of a batch: its observations, its actions, and its other arrays."""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:  # typing has no defaults for type variables before Python 3.13
    from typing_extensions import TypeVar

    ObsT = TypeVar("ObsT", default=Any)
    ActT = TypeVar("ActT", default=Any)
    ArrayT = TypeVar("ArrayT", default=NDArray[Any])
else:
    from typing import TypeVar

    ObsT, ActT, ArrayT = TypeVar("ObsT"), TypeVar("ActT"), TypeVar("ArrayT")

Infos = dict[str, Any]
