"""Batches as pytree nodes, in the terms that torch and JAX share."""

from collections.abc import Iterable
from typing import Any

from garage_batches.core import schema
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest
from garage_batches.core.unknown import Unknown

Context = tuple[EnvSpec, tuple[str, ...], Unknown]
"""What is static in a batch: its spec, the names of the fields that it has, and its `unknown`."""


def register_with_torch() -> None:
    """Make batches pytrees for torch. This is cheap to repeat, and safe in threads."""
    import garage_batches.torch  # noqa: F401


def split_batch(batch: Any) -> tuple[list[Nest], Context]:
    """A batch's fields. Absent ones are no children, since torch would take None for a leaf."""
    present = {name: nest for name, nest in schema.contents(batch).items() if nest is not None}
    return list(present.values()), (batch.env_spec, tuple(present), batch.unknown)


def join_batch(cls: type, context: Context, nests: Iterable[Nest]) -> Any:
    """A batch of whatever a tree map made, which is neither checked nor frozen."""
    env_spec, names, unknown = context
    absent = {field.name: None for field in schema.schema(cls)}
    return schema.unchecked(cls, env_spec, absent | dict(zip(names, nests, strict=True)), unknown)
