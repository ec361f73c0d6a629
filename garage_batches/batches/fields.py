"""The fields that every batch type has, and the decorator that makes a batch type."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

import attrs
import numpy as np

from garage_batches.core import transfer
from garage_batches.core.arrays import device_of, is_tensor
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import first_difference
from garage_batches.core.nest import map_leaves, same_leaves
from garage_batches.core.ownership import freeze, own
from garage_batches.core.schema import (
    REQUIRED,
    STEP_TYPE,
    add_defaults,
    contents,
    declare,
    holds_tensors,
    is_frozen,
    note_tensors,
    note_unknown,
    rebuild,
    schema,
    stored,
)
from garage_batches.core.types import (
    ActT,
    ArrayT,
    Device,
    FloatDtype,
    Infos,
    ObsT,
    Parametrized,
    Tensor,
)
from garage_batches.core.unknown import ENDINGS, KNOWN, REWARDS, Unknown, require_known

T = TypeVar("T")


@dataclass_transform(
    frozen_default=True, kw_only_default=True, eq_default=False, field_specifiers=(declare,)
)
def batch_type(cls: type[T]) -> type[T]:
    """Freeze a class whose body `declare`s fields, and derive its constructor's signature."""
    made: Any = attrs.frozen(cls, init=False, eq=False, repr=False, slots=False, kw_only=True)
    defaults = {"env_spec": inspect.Parameter.empty} | {
        field.argument: inspect.Parameter.empty if field.default is REQUIRED else None
        for field in schema(made)
        if not field.is_internal
    }
    if made._takes_terminals:
        defaults |= {"step_types": None, "terminals": None}
    made.__signature__ = inspect.Signature(
        [
            inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=v)
            for k, v in defaults.items()
        ]
    )
    # A second name for `__dict__`. torch.compile up to 2.11 takes `batch.__dict__[name]` for the
    # attribute of that name, so a property that read it would call itself. Later versions find
    # this one empty in a batch that the compiled code made.
    made._values = next(vars(x)["__dict__"] for x in made.__mro__ if "__dict__" in vars(x))
    for field in schema(made):
        if field.holds == "infos":
            setattr(made, field.name, _infos_property(field.name))
        elif field.name in made._gates:
            setattr(made, field.name, _gated_property(field.name, made._gates[field.name]))
    return made  # type: ignore[no-any-return]


def _gated_property(name: str, needs: str) -> property:
    """A field that holds only placeholders when `needs` is unknown."""

    def read(batch: Any) -> Any:
        if needs in batch._unknown and not batch._omits(name):
            require_known(batch._unknown, name, needs)
        return (batch._values or batch.__dict__)[name]

    return property(read)


def _infos_property(name: str) -> property:
    """garage's callers expect `batch.env_infos` to be the very dict that they passed.

    So it is, for as long as it holds the same arrays. From then on it is the batch's own copy.
    """

    def read(batch: Any) -> Any:
        values = batch._values or batch.__dict__
        given = values.get("_given_infos", {}).get(name)
        return given if given is not None and same_leaves(given, values[name]) else values[name]

    return property(read)


class derived(Generic[T]):
    """A frozen property. It is cached, unless the batch's leaves can change, as tensors can."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, batch: Any, owner: object = None) -> T:
        if batch is None:
            return self  # type: ignore[return-value]
        value: T = map_leaves(freeze, self.compute(batch))
        if is_frozen(batch):
            stored(batch)[self.compute.__name__] = value
        return value


@batch_type
class StepFields(Parametrized, Generic[ObsT, ActT, ArrayT]):
    """The base of every batch type, windows included. A field declared here is in them all."""

    env_spec: EnvSpec[ObsT, ActT]
    observations: ObsT = declare("step", "observation")
    actions: ActT = declare("step", "action")
    rewards: ArrayT = declare("step", "reward")
    step_types: ArrayT = declare("step", STEP_TYPE)
    env_infos: Infos = declare("step", "infos")
    agent_infos: Infos = declare("step", "infos")

    _takes_terminals: ClassVar[bool] = False
    """Whether the constructor takes bool `terminals` in place of `step_types`."""
    _gates: ClassVar[Mapping[str, str]] = {"rewards": REWARDS, "step_types": ENDINGS}
    """The fields that can be unknown, and the member of `unknown` that says so."""
    _unknown: ClassVar[Unknown] = KNOWN
    """A batch has its own only if it is not empty."""

    @property
    def unknown(self) -> frozenset[str]:
        """What the source does not say. Whatever depends on it raises an `UnknownError`.

        It may hold "endings", "rewards", "final_observations" and "boundaries".
        """
        return self._unknown

    def _find_unknown(self) -> Unknown:
        """What the fields show to be unknown."""
        return KNOWN

    def _omits(self, name: str) -> bool:
        """Whether a field is None because it was not asked for."""
        return False

    @property
    def _device(self) -> Any:
        """The device of its tensors, or None."""
        return device_of(self.__dict__["step_types"])

    def to(
        self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
    ) -> "StepFields[Any, Any, Tensor]":
        """The batch with tensor leaves on `device`. See `garage_batches.torch.to_torch`."""
        moved: Any = transfer.to_tensors(self, device, dtype, non_blocking)
        return moved  # type: ignore[no-any-return]

    def pin_memory(self) -> Self:
        """The batch with its tensors in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        return rebuild(self, lambda _, x: x.pin_memory() if is_tensor(x) else x)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return first_difference(self, other) is None

    __hash__ = None  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        unknown = {"_unknown": self._unknown} if self._unknown else {}
        return {"env_spec": self.env_spec, **contents(self), **unknown}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        def refreeze(x: Any) -> Any:
            return own(x) if isinstance(x, np.ndarray) else x

        stored(self).update({name: map_leaves(refreeze, nest) for name, nest in state.items()})
        add_defaults(self)
        note_unknown(self, state.get("_unknown"))
        if holds_tensors(dict(state)):
            note_tensors()
