"""Run benchmarks, each in a process of its own, and rewrite their rows in docs/benchmarks.md.

python -m benchmarks [NAME ...]

With no names it runs all but the two that need 25 GB of disk.
"""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
TABLE = re.compile(r"^(\| Benchmark .*\n\|-.*\n)((?:\|.*\n)*)", re.MULTILINE)
USUAL = ["batches", "targets", "collecting", "sampling", "storage", "converting", "ray_data"]
LARGE = {"converting_10gb": "converting --gigabytes 10", "ray_10gb": "ray_data --large"}
NAMES = [*USUAL, *LARGE]


def with_rows(page, name, rows):
    """The page with these rows in place of the benchmark's old ones. The others stay."""
    table = TABLE.search(page)
    kept = [row for row in table[2].splitlines(keepends=True) if row.split()[1] != name]
    rows = kept + [f"| {name} {row}\n" for row in rows]
    rows.sort(key=lambda row: NAMES.index(row.split()[1]))
    return page[: table.start(2)] + "".join(rows) + page[table.end(2) :]


def measure(name):
    module, *arguments = LARGE.get(name, name).split()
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
