"""The types in the estimators' signatures, by which a result follows its arguments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from numpy.typing import NDArray


class Shaped(Protocol):
    """A numpy array, a tensor or a JAX array."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> object:
        """The type of its entries."""


class JaxArray(Protocol):
    """A JAX array, told by a method that the others lack."""

    def block_until_ready(self) -> object:
        """Wait for its values."""


Numbers: TypeAlias = Sequence[object]
"""A list or tuple of numbers, which may nest."""

Factor: TypeAlias = float | Shaped | Numbers
"""gamma or lambda: a number, or an array that broadcasts to the result."""

if TYPE_CHECKING:  # typing has no defaults for type variables before Python 3.13
    from torch import Tensor
    from typing_extensions import TypeVar

    ResultT = TypeVar("ResultT", bound=Shaped, default=NDArray[Any])
    BatchArrayT = TypeVar("BatchArrayT", bound=NDArray[Any] | Tensor)
    # A list leaves ValuesT unsolved, and so it is the type of the batch's own arrays.
    ValuesT = TypeVar("ValuesT", bound=NDArray[Any] | Tensor, default=BatchArrayT)
else:
    from typing import TypeVar

    ResultT, BatchArrayT, ValuesT = TypeVar("ResultT"), TypeVar("BatchArrayT"), TypeVar("ValuesT")
