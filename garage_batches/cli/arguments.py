"""The command line's grammar."""

import argparse
import functools
from typing import NoReturn

import garage_batches
from garage_batches.cli import outputs, reports
from garage_batches.cli.terminal import complain
from garage_batches.formats.registry import FORMATS, by_suffix, writable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message}. See '{self.prog} --help'.")
        self.exit(2)


def _at_least(least: int, text: str) -> int:
    if not text.isdecimal() or not least <= int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"needs a whole number of {least} or more, not {text!r}")
    return int(text)


def parser() -> argparse.ArgumentParser:
    """The parser. Each subcommand sets `run`, which takes the arguments and gives the status."""
    root = _Parser(prog="garage-batches", description="Inspect, convert and record RL data sets.")
    root.add_argument("--version", action="version", version=garage_batches.__version__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    subparsers = []
    for run in (reports.info, reports.check, outputs.convert, outputs.collect):
        subparsers.append(
            commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        )
        subparsers[-1].set_defaults(run=run)
    info, check, convert, collect = subparsers
    positive = functools.partial(_at_least, 1)

    for command in (info, check, convert):
        add = command.add_argument
        add(
            "path",
            metavar="SRC" if command is convert else "PATH",
            help="a file, a folder or a local Minari id",
        )
        add("--format", choices=FORMATS, help="the format to read (default: detected)")
        add("--env", metavar="ENV_ID", help="take spaces and time limit from this environment")
        add("--ends", choices=["terminals", "timeouts"], help="split a flat file at this flag only")
    for command in (info, check):
        command.add_argument("--json", action="store_true", help="print JSON")
    info.add_argument("--plot", metavar="FILE", help="draw returns, lengths and endings")

    add = convert.add_argument
    add("out", metavar="DST", help="a new file or folder")
    add(
        "--on-invalid",
        choices=["raise", "skip"],
        default="raise",
        help="stop at an invalid episode (default), or leave it out",
    )

    add = collect.add_argument
    add("env", metavar="ENV_ID", help="a gymnasium id, or module:id to import a module first")
    add("--episodes", type=positive, required=True, metavar="N", help="how many to record")
    add("--out", required=True, metavar="PATH", help="a new file or folder")
    add("--policy", metavar="module:name", help="gives an observation's action (default: random)")
    add("--seed", type=functools.partial(_at_least, 0), metavar="S", help="makes a run repeatable")

    default = ", ".join(f"{name} for {suffix}" for suffix, name in by_suffix().items())
    for command in (convert, collect):
        command.add_argument(
            "--to", choices=writable(), help=f"the format (default: {default}, else dataset)"
        )
    for command in subparsers:
        command.add_argument(
            "--max-episode-length", type=positive, metavar="T", help="the time limit"
        )
    return root
