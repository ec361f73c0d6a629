"""What the command shows: lines that are safe to print, and progress."""

import contextlib
import importlib.util
import re
import shlex
import sys
from collections.abc import Callable, Iterator

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import require
from garage_batches.core.messages import Option, literal, spell
from garage_batches.files.remote.requests import without_secrets


class WrongCall(Exception):
    """Arguments that cannot work, whatever the data."""


@contextlib.contextmanager
def as_wrong_call() -> Iterator[None]:
    """For a call that checks its arguments."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) not in (ValueError, TypeError):
            raise
        raise WrongCall(str(error)) from error


def with_flags(message: object) -> str:
    """A text, an error or a warning, with the command's flags for the options that it names."""
    return spell(str(message), _as_flag)


def _as_flag(option: Option) -> str:
    flag = "--env" if option.name == "env_spec" else "--" + option.name.replace("_", "-")
    if (value := option.value) is None:
        return flag
    return f"{flag} {shlex.quote(value if isinstance(value, str) else literal(value, 'null'))}"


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
    return with_flags(finding.describe(most))


def complain(rank: str, message: object) -> None:
    """Print one line to standard error, with flags for options, and no secret of a URL."""
    line = re.sub(r"://\S+", lambda url: without_secrets(url[0]), one_line(with_flags(message)))
    print(f"garage-batches: {rank}: {line}", file=sys.stderr)


@contextlib.contextmanager
def progress(episodes: int, work: str | None = None) -> Iterator[Callable[[int], object]]:
    """A function to tell how many episodes are done. It draws a bar on a terminal, given tqdm."""
    if not sys.stderr.isatty() or importlib.util.find_spec("tqdm") is None:
        yield lambda done: None
        return
    tqdm = require("tqdm", "progress").tqdm
    with tqdm(desc=work, total=episodes, unit="episode", leave=False) as bar:
        yield lambda done: bar.update(done - bar.n)
