"""What the command shows: lines that are safe to print, and progress."""

import ast
import contextlib
import importlib.util
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterator

from garage_batches.audit.findings import Finding, Remedy
from garage_batches.core.errors import require

_NAMED = (
    "format|ends|on_invalid|missing_final|unknown_ending|split|columns|compression|pairing"
    "|missing_chunks"
)
_STRING, _DICT = "'[^']*'|\"[^\"]*\"", r"\{(?:[^{}]|\{[^{}]*\})*\}"
# An argument of `read` and its value, as a word of a sentence, and not as part of a file's name.
_ARGUMENT = re.compile(rf"(?<![^ (])({_NAMED})=({_STRING}|{_DICT})(?![^ ,.;:)]|\.\w)")


class WrongCall(Exception):
    """Arguments that cannot work, whatever the data."""


@contextlib.contextmanager
def as_wrong_call() -> Iterator[None]:
    """For a call that checks its arguments. Its messages begin with the one at fault."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) not in (ValueError, TypeError):
            raise
        raise WrongCall(re.sub(rf"^({_NAMED})\b", lambda m: _flag(m[1]), str(error))) from error


def with_flags(message: str) -> str:
    """A message for callers of `read`, with the options of the command for its arguments."""

    def respell(match: re.Match[str]) -> str:
        try:
            value = ast.literal_eval(match[2])
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        except (ValueError, SyntaxError, TypeError):  # it has gaps to fill in
            text = match[2].replace("'", '"').replace(": None", ": null")
        return f"{_flag(match[1])} {shlex.quote(text)}"

    message = message.replace("max_episode_length=N", "--max-episode-length N")
    message = re.sub(r"(Pass|an) env_spec\b", r"\1 --env", _ARGUMENT.sub(respell, message))
    return re.sub(r"(?<= )split(?= (also )?takes )|(?<= as )split(?=\.)", "--split", message)


def _flag(argument: str) -> str:
    return "--" + argument.replace("_", "-")


def in_bytes(size: float) -> str:
    """A size with three digits or so, and its unit."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def one_line(text: object) -> str:
    """Text from a file or a library as one line, with no control codes for a terminal to obey."""
    line = " ".join(filter(None, (part.strip() for part in str(text).split("\n"))))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def shortened(text: object, most: int) -> str:
    """`one_line`, cut to about so many characters."""
    line = one_line(str(text)[: 4 * most])
    return line if len(line) <= most else f"{line[: most - 3]}..."


def describe(finding: Finding, most: int = 5) -> str:
    """A finding, whose remedy names an option of the command."""
    return with_flags(finding.describe(most, _as_option))


def _as_option(remedy: Remedy) -> str:
    flag = _flag(remedy.option)
    return remedy.text.format(f"{flag} {remedy.value}" if remedy.value else flag)


def complain(rank: str, message: object) -> None:
    """Print one line to standard error."""
    print(f"garage-batches: {rank}: {one_line(message)}", file=sys.stderr)


@contextlib.contextmanager
def progress(episodes: int) -> Iterator[Callable[[int], object]]:
    """A function to tell how many episodes are done. It draws a bar on a terminal, given tqdm."""
    if not sys.stderr.isatty() or importlib.util.find_spec("tqdm") is None:
        yield lambda done: None
        return
    with require("tqdm", "progress").tqdm(total=episodes, unit="episode", leave=False) as bar:
        yield lambda done: bar.update(done - bar.n)
