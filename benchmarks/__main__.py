"""Run the benchmarks, each in a process of its own, and rewrite their tables in the docs.

python -m benchmarks [NAME ...]
"""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
TABLE = re.compile(r"<!-- (?P<command>.+) -->\n(?:\|.*\n)*")


def refresh(table):
    """A table stands under a comment that holds its module's name and arguments."""
    name, *arguments = table["command"].split()
    if sys.argv[1:] and name not in sys.argv[1:]:
        return table[0]
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    printed = subprocess.check_output(command, encoding="utf-8")
    rows = "".join(line for line in printed.splitlines(keepends=True) if line.startswith("|"))
    print(rows, flush=True)
    return f"<!-- {table['command']} -->\n{rows}" if rows else table[0]


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(refresh, PAGE.read_text(encoding="utf-8")), encoding="utf-8")
