"""The types that public signatures share. `garage_batches.typing` exports them."""

import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike as NumpyLike
from numpy.typing import NDArray

if TYPE_CHECKING:  # typing has no defaults for type variables before Python 3.13
    from torch import Tensor as Tensor
    from torch import device as TorchDevice
    from torch import dtype as TorchDtype
    from typing_extensions import TypeVar

    ObsT = TypeVar("ObsT", default=Any)
    ActT = TypeVar("ActT", default=Any)
    ArrayT = TypeVar("ArrayT", default=NDArray[Any])
else:
    from typing import ForwardRef, TypeVar

    ObsT, ActT, ArrayT = TypeVar("ObsT"), TypeVar("ActT"), TypeVar("ArrayT")
    # By name, since importing the package must not import torch.
    Tensor = ForwardRef("torch.Tensor")
    TorchDevice, TorchDtype = ForwardRef("torch.device"), ForwardRef("torch.dtype")

# With Union, because `|` does not take names that are resolved later.
ArrayLike: TypeAlias = Union[NumpyLike, Tensor]  # noqa: UP007
"""An array, a tensor, a number, or nested lists of numbers."""

NestLike: TypeAlias = Union[ArrayLike, Mapping[Any, object], Sequence[object]]  # noqa: UP007
"""Values of a space: an `ArrayLike`, or dicts and tuples of them."""

Device: TypeAlias = Union[TorchDevice, str, int]  # noqa: UP007
"""A torch device, or what names one."""

FloatDtype: TypeAlias = Union[TorchDtype, None]  # noqa: UP007
"""A floating-point torch dtype, or None to keep each leaf's own."""

Index: TypeAlias = Union[  # noqa: UP007
    int, np.integer[Any], slice, Sequence[int], NDArray[Any], Tensor
]
"""What selects from a batch: an integer, a slice, indices or a mask."""

Infos: TypeAlias = dict[str, Any]
"""Arrays by name, in dicts that may nest."""

Seed: TypeAlias = int | np.random.SeedSequence | np.random.Generator | None
"""What starts a random stream. A `Generator` is drawn from, not copied."""


class Parametrized:
    """A base that lets `EpisodeBatch[Obs, Act]` leave out type parameters at run time."""

    __slots__ = ()

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(types.GenericAlias)
