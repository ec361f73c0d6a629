"""Run benchmarks, each in its own process, and rewrite their rows in the manual.

python -m benchmarks [NAME ...]

With no names it runs all but those that need 25 GB of disk, ten minutes, or lerobot.
"""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/reference/benchmarks.md"
TABLE = re.compile(r"^(\| Benchmark .*\n\|-.*\n)((?:\|.*\n)*)", re.MULTILINE)
USUAL = ["batches", "targets", "collecting", "sampling", "feeding", "replay"]
USUAL += ["sequences", "storage", "images", "converting", "editing", "opening", "ray_data"]
BY_NAME = {
    "lerobot": "lerobot",
    "curating": "curating",
    "remote": "remote",
    "recording": "recording",
    "images_20gb": "images --gigabytes 20",
    "converting_10gb": "converting --gigabytes 10",
    "ray_10gb": "ray_data --large",
}
NAMES = [*USUAL, *BY_NAME]


def comparison(row):
    """A row's benchmark, work and peer, without the figures."""
    name, work, _, peer = (cell.strip() for cell in row.split("|")[1:5])
    return name, work, peer.rpartition(":")[0]


def with_rows(page, name, rows):
    """The page with these rows in place of the benchmark's old ones. The others stay.

    A row keeps its place if it is in the first table, which is chosen by hand. The second has the
    rest.
    """
    rows = [f"| {name} {row}\n" for row in rows]
    first, second = TABLE.finditer(page)
    chosen, rest = (table[2].splitlines(keepends=True) for table in (first, second))
    new = {comparison(row): row for row in rows}
    chosen = [new.get(comparison(row), row) for row in chosen]
    rest = [row for row in rest if comparison(row)[0] != name]
    rest += [row for row in rows if row not in chosen]
    rest.sort(key=lambda row: NAMES.index(comparison(row)[0]))
    between = page[first.end(2) : second.start(2)]
    return "".join([page[: first.start(2)], *chosen, between, *rest, page[second.end(2) :]])


def measure(name):
    module, *arguments = BY_NAME.get(name, name).split()
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    printed = subprocess.check_output(command, encoding="utf-8")
    print(printed, flush=True)
    return [line for line in printed.splitlines() if line.startswith("|")][2:]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
    for name in sys.argv[1:] or USUAL:
        if rows := measure(name):  # one that had to skip keeps its old rows
            page = PAGE.read_text(encoding="utf-8")
            PAGE.write_text(with_rows(page, name, rows), encoding="utf-8")
