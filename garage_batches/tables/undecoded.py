"""What becomes of a column that cannot be decoded. Only an info is left out without being asked."""

import contextlib
from collections.abc import Iterator, Sequence

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Blank, Message, sentences
from garage_batches.tables.mapping import Columns, names_in

_ESSENTIAL = ("observations", "next_observations", "actions", "rewards")


def includes(names: object, name: str) -> bool:
    """Whether a value of `columns` has this column, by itself or in a group."""
    return any(f"{name}/".startswith(f"{chosen}/") for chosen in names_in(names))


def undecoded(reason: str, name: str, default: str | None, columns: Columns | None) -> Finding:
    """An error if the column would be observed, or be an action or the reward.

    Args:
        reason: A sentence that says why it cannot be decoded.
        name: Its name in `columns`.
        default: The field that it is part of unless `columns` says otherwise. None for an info.
        columns: The caller's choices.
    """
    chosen = columns or {}
    for field in _ESSENTIAL:
        if includes(chosen[field], name) if field in chosen else field == default:
            message = Message(
                reason, " $columns can name others in its place.", columns={field: Blank.NAMES}
            )
            return Finding("error", "undecodable", message, field=name)
    message = Message(reason, " It is left out.")
    return Finding("note" if default else "warning", "skipped", message, field=name)


@contextlib.contextmanager
def with_reasons(findings: Sequence[Finding]) -> Iterator[None]:
    """Add these to an error about a missing column, which may be among those left out."""
    try:
        yield
    except StorageError as error:
        raise StorageError(sentences(error, *findings[:5])) from None
