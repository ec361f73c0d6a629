"""What the command shows: lines that are safe to print, and progress."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator

from garage_batches.audit.findings import Finding, Remedy
from garage_batches.core.errors import require


class WrongCall(Exception):
    """Arguments that cannot work, whatever the data."""


def one_line(text: object) -> str:
    """Text from a file or a library as one line, with no control codes for a terminal to obey."""
    line = " ".join(filter(None, (part.strip() for part in str(text).split("\n"))))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def describe(finding: Finding, most: int = 5) -> str:
    """A finding, whose remedy names an option of the command."""
    return finding.describe(most, _as_option)


def _as_option(remedy: Remedy) -> str:
    flag = "--" + remedy.option.replace("_", "-")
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
