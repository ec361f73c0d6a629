"""imitation's infos, which are jsonpickle's text for each step, as columns.

Only plain JSON is kept. jsonpickle writes all else as the names of code to run.
"""

import contextlib
import json
from typing import Any, TypeAlias

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import MAX_DEPTH, Nest

Kinds: TypeAlias = dict[KeyPath, object]
"""What each key has held so far: `dict`, `str`, or the shape of its numbers."""


def parse(text: str | None) -> dict[str, Any]:
    """One step's infos. Text that is no JSON object gives a key that will be left out."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(infos := json.loads(text or "{}"), dict):
            return infos
    return {"py/text": text}


def as_columns(
    steps: list[dict[str, Any]], kinds: Kinds, path: KeyPath = ()
) -> tuple[dict[str, Nest], list[Finding]]:
    """A key that only some steps have is zero at the others, and `_key` marks where it is."""
    infos: dict[str, Nest] = {}
    findings = []
    for key in dict.fromkeys(key for step in steps for key, x in step.items() if x is not None):
        here = (*path, key)
        present = np.array([step.get(key) is not None for step in steps])
        values = [step[key] for step in steps if step.get(key) is not None]
        kind, *others = set(map(_kind, values))
        is_plain = kind is not None and not key.startswith("py/") and len(here) < MAX_DEPTH
        if others or not is_plain or kinds.setdefault(here, kind) != kind:
            message = (
                f"{place('infos', here):.200} is not plain numbers of one shape, or text, and is "
                "left out. Nothing is given to jsonpickle."
            )
            findings.append(Finding("warning", "skipped", message, field="infos", path=here))
        elif kind is dict:
            members, found = as_columns([step.get(key) or {} for step in steps], kinds, here)
            infos |= {key: members} if members else {}
            findings += found
        else:
            x = np.array(values)
            infos[key] = np.zeros((len(steps), *x.shape[1:]), x.dtype)
            infos[key][present] = x
            if not present.all():
                infos.setdefault(f"_{key}", present)
    return infos, findings


def _kind(value: Any) -> object:
    """As in `Kinds`, or None for what cannot be a column."""
    if isinstance(value, dict):
        return None if any(key.startswith("py/") for key in value) else dict
    if isinstance(value, str):
        return str
    try:
        x = np.array(value)
    except ValueError:  # ragged
        return None
    return x.shape if x.dtype.kind in "biuf" else None
