"""Messages that keep the options they name as data, so that the command can spell them as flags."""

import enum
import json
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self


class Blank(enum.Enum):
    """A value that the reader of a message is to fill in."""

    NAMES = "..."
    NUMBER = "N"


class Option(NamedTuple):
    """An argument by its name, with the value to give it, if any."""

    name: str
    value: object = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name
        value = repr(self.value) if isinstance(self.value, str) else literal(self.value, "None")
        return f"{self.name}={value}"


def literal(value: object, none: str) -> str:
    """A value as JSON, with its blanks, and with this word for None."""
    if isinstance(value, Mapping):
        items = (f"{literal(key, none)}: {literal(x, none)}" for key, x in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, Blank):
        return value.value
    return none if value is None else json.dumps(value, ensure_ascii=False)


class Message(str):
    """Texts and options, joined, as a caller in Python should read them.

    In a text, `$name` stands for the keyword of that name: `Message("Pass $ends.", ends="both")`
    is "Pass ends='both'.". `str()` of it, or of an error that was made with it, is still a
    `Message`. An f-string is not, so build a longer one as `Message(before, message, after)`.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *texts: str | Option, **options: object) -> Self:
        """A keyword whose value is None stands for the bare name."""
        parts = [part for text in texts for part in _parts(text, options)]
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(parts)
        return message

    def __str__(self) -> str:
        return self


def _parts(text: str | Option, options: Mapping[str, object]) -> Iterator[str | Option]:
    if not isinstance(text, Message | Option):
        for name, value in options.items():
            before, found, after = text.partition(f"${name}")
            if found:
                yield from _parts(before, options)
                yield Option(name, value)
                yield from _parts(after, options)
                return
    yield text


def sentences(*texts: object) -> Message:
    """Texts, errors or findings, with spaces between them."""
    return Message(*[part for text in texts for part in (" ", str(text))][1:])


def spell(text: str | Option, how: Callable[[Option], str]) -> str:
    """A text in which each option is spelled in another way."""
    if isinstance(text, Message):
        return "".join(spell(part, how) for part in text.parts)
    return how(text) if isinstance(text, Option) else text
