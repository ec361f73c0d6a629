"""Columns of text that hold each distinct value once, and lerobot's language columns as JSON."""

import contextlib
import copy
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError, require

LANGUAGE = ("language_persistent", "language_events")
"""The columns whose rows lerobot takes for lists of messages, whatever their features state."""

TIMED = LANGUAGE[0]
"""The one whose messages have times, in seconds since their episode began."""


class Texts(Column):
    """A `Column` whose row i is `values[codes[i]]`.

    An array would give every row the room of the longest text, so this counts as encoded, and a
    `Dataset` leaves it as it is.
    """

    encoded = any_order = True

    def __init__(self, codes: NDArray[Any], values: Sequence[str] | NDArray[Any]) -> None:
        self.codes, self.values = codes, np.asarray(values, object)
        self.shape: tuple[int, ...] = codes.shape
        self.dtype: np.dtype[Any] = np.dtype(f"U{max(map(len, values), default=0) or 1}")

    @classmethod
    def from_arrow(cls, array: Any) -> "Texts":
        """Those of a chunked array of dictionaries. A null is empty text."""
        array = array.unify_dictionaries().combine_chunks()
        values = array.dictionary.to_pylist()
        return cls(array.indices.fill_null(len(values)).to_numpy(), [*values, ""])

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Texts":
        selected = copy.copy(self)
        selected.codes = self.codes[rows]
        selected.shape = selected.codes.shape
        return selected

    def gather(self, rows: Rows) -> NDArray[np.str_]:
        """These rows."""
        texts: NDArray[np.str_] = self.values[self.codes[rows]].astype(self.dtype)
        return texts

    def blanked(self, rows: NDArray[np.bool_]) -> "Texts":
        """The column with empty text in these rows."""
        return Texts(np.where(rows, len(self.values), self.codes), [*self.values, ""])


def as_json(array: Any) -> Any:
    """An arrow array's rows as a dictionary of JSON text. A row that repeats is converted once."""
    pa = require("pyarrow", "lerobot")
    numbers: dict[str, int] = {}
    codes, previous, code = [], None, 0
    for row in array:
        if previous is None or not row.equals(previous):
            text = json.dumps(_with_parsed_calls(row.as_py()), ensure_ascii=False)
            previous, code = row, numbers.setdefault(text, len(numbers))
        codes.append(code)
    texts = pa.array(list(numbers), pa.string())
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32()), texts)


def _with_parsed_calls(row: Any) -> Any:
    """lerobot's annotator stores a message's tool calls as structs, and its other tools as JSON."""
    for message in row if isinstance(row, list) else ():
        if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = [json.loads(x) if isinstance(x, str) else x for x in calls]
    return row


def shifted(texts: NDArray[np.str_], starts: NDArray[Any]) -> NDArray[np.str_]:
    """Rows of `TIMED`, for episodes that now begin at these times. An earlier time is negative."""

    @functools.cache
    def shift(text: str, start: float) -> str:
        # What is not a list of messages is refused when it is written.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            messages = json.loads(text)
            return json.dumps([x | {"timestamp": x["timestamp"] - start} for x in messages])
        return text

    return np.array(list(map(shift, texts.tolist(), starts.tolist())))


def language_column(name: str, texts: NDArray[np.str_]) -> Any:
    """The arrow array for one of `LANGUAGE`, from JSON. Empty text is a row with no messages."""
    pa = require("pyarrow", "lerobot")
    words = [(key, pa.string()) for key in ("role", "content", "style")]
    time = [("timestamp", pa.float32())] * (name == TIMED)
    fields = [*words, *time, ("camera", pa.string()), ("tool_calls", pa.list_(pa.string()))]
    distinct, codes = np.unique(texts, return_inverse=True)
    try:
        rows = [json.loads(text or "[]") for text in distinct.tolist()]
        for message in (message for row in rows for message in row or ()):
            if unknown := message.keys() - dict(fields):
                raise ValueError(f"a message has the keys {sorted(unknown)}")
            if calls := message.get("tool_calls"):
                message["tool_calls"] = list(map(json.dumps, calls))
        return pa.array(rows, pa.list_(pa.struct(fields))).take(codes)
    except (ValueError, TypeError, AttributeError) as error:
        raise StorageError(
            f"lerobot takes {name} for lists of messages, but its text is not their JSON: {error}."
        ) from error
