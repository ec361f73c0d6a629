"""What the command shows: lines that are safe to print, and progress."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator

from garage_batches.core.errors import require


class WrongCall(Exception):
    """Arguments that cannot work, whatever the data."""


def one_line(text: object) -> str:
    """Text from a file or a library as one line, with no control codes for a terminal to obey."""
    line = re.sub(r"\s*\n\s*", " ", str(text))
    # The library's messages name its arguments, and here they are options.
    line = re.sub(
        r"\b(on_invalid|ends)='(\w+)'", lambda m: f"--{m[1].replace('_', '-')} {m[2]}", line
    )
    line = re.sub(r"\bmax_episode_length(?= would)", "--max-episode-length", line)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def complain(rank: str, message: object) -> None:
    """Print one line to standard error."""
    print(f"garage-batches: {rank}: {one_line(message)}", file=sys.stderr)


@contextlib.contextmanager
def progress(episodes: int | None) -> Iterator[Callable[[int], object]]:
    """A function to tell how many episodes are done. It draws a bar on a terminal, given tqdm."""
    if not sys.stderr.isatty() or importlib.util.find_spec("tqdm") is None:
        yield lambda done: None
        return
    with require("tqdm", "progress").tqdm(total=episodes, unit="episode", leave=False) as bar:
        yield lambda done: bar.update(done - bar.n)
