"""The command line's grammar."""

import argparse
import contextlib
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

import garage_batches
from garage_batches.cli import reports
from garage_batches.cli.collect import collect
from garage_batches.cli.convert import convert
from garage_batches.cli.show import show
from garage_batches.cli.terminal import complain
from garage_batches.formats.registry import FORMATS, by_suffix, writable

_LONGEST_SIDE = 4096


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message}. See '{self.prog} --help'.")
        self.exit(2)


def _at_least(least: int, text: str) -> int:
    if not text.isdecimal() or not least <= int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"needs a whole number of {least} or more, not {text!r}")
    return int(text)


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (rate := float(text)) < math.inf:
            return int(rate) if rate.is_integer() else rate
    raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")


def _by_key(text: str) -> dict[str, Any]:
    """A JSON object, or `a=x,b=y,z,c=` for `{"a": "x", "b": ["y", "z"], "c": null}`."""
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    lists: dict[str, list[str]] = {}
    for item in text.split(","):
        key, is_pair, value = item.partition("=")
        if is_pair and key not in lists:
            lists[key] = latest = [value]
        elif is_pair or not lists:
            raise argparse.ArgumentTypeError(
                f"needs KEY=VALUE, once for each key, or a JSON object, not {text!r}"
            )
        else:
            latest.append(item)
    return {key: x if len(x) > 1 else x[0] or None for key, x in lists.items()}


def _options(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError("needs a JSON object")  # which is not shown: it may be secret


def _compression(text: str) -> str | dict[str, Any]:
    return _by_key(text) if "=" in text or "{" in text else text


def _episodes(text: str) -> list[slice]:
    parts = []
    for item in text.split(","):
        if re.fullmatch("[0-9]{1,18}", item):
            item = f"{item}:{int(item) + 1}"
        ends = re.fullmatch("([0-9]{0,18}):([0-9]{0,18})", item)
        if not ends or (ends[2] and int(ends[1] or 0) >= int(ends[2])):
            raise argparse.ArgumentTypeError(
                f"needs numbers and ranges of them, such as 0:10,15 for 0 to 9 and 15, not {text!r}"
            )
        parts.append(_steps(item))
    return parts


def _steps(text: str) -> slice:
    if not (ends := re.fullmatch("(-?[0-9]{1,18})?:(-?[0-9]{1,18})?", text)):
        raise argparse.ArgumentTypeError(f"needs START:STOP, such as 10:-5 or :200, not {text!r}")
    return slice(*(None if end is None else int(end) for end in ends.groups()))


def _names(text: str) -> dict[str, Any]:
    names = _by_key(text)
    if not all(isinstance(new, str) for new in names.values()):
        raise argparse.ArgumentTypeError(f"needs OLD=NEW for each key, not {text!r}")
    return names


def _task(text: str) -> tuple[list[slice], str]:
    """The episodes, and their task. Only numbers before an equals sign name episodes."""
    named = re.fullmatch("([0-9:,]+)=(.*)", text, re.DOTALL)
    episodes, task = (_episodes(named[1]), named[2]) if named else ([slice(None)], text)
    if not task.strip():
        raise argparse.ArgumentTypeError(f"needs the text of a task, not {text!r}")
    return episodes, task


def _size(text: Any) -> tuple[int, int]:
    """The height and the width."""
    sides = re.fullmatch("([1-9][0-9]{0,8})x([1-9][0-9]{0,8})", str(text))
    if not sides or max(map(int, sides.groups())) > _LONGEST_SIDE:
        raise argparse.ArgumentTypeError(
            f"needs WIDTHxHEIGHT, such as 320x240, each up to {_LONGEST_SIDE}, not {text!r}"
        )
    return int(sides[2]), int(sides[1])


def _sizes(text: str) -> tuple[int, int] | dict[str, Any]:
    if "=" not in text and "{" not in text:
        return _size(text)
    return {key: _size(size) for key, size in _by_key(text).items()}


class _Merge(argparse.Action):
    """An option by key may be given in several parts."""

    def __call__(self, _: Any, arguments: Any, value: Any, flag: str | None = None) -> None:
        if (before := getattr(arguments, self.dest)) is not None:
            by_key = isinstance(before, dict) and isinstance(value, dict)
            if not by_key or before.keys() & value.keys():
                raise argparse.ArgumentError(self, "can be repeated only with other keys")
            value = before | value
        setattr(arguments, self.dest, value)


def parser() -> argparse.ArgumentParser:
    """The parser. Each subcommand sets `run`, which takes the arguments and gives the status."""
    root = _Parser(prog="garage-batches", description="Inspect, convert and record RL data sets.")
    root.add_argument("--version", action="version", version=garage_batches.__version__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    subparsers = []
    for run in (reports.info, reports.check, show, convert, collect):
        subparsers.append(
            commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        )
        subparsers[-1].set_defaults(run=run)
    info, check, draw, rewrite, record = subparsers
    natural, positive = (functools.partial(_at_least, least) for least in (0, 1))

    for command in (info, check, draw, rewrite):
        add = command.add_argument
        add(
            "paths" if command is rewrite else "path",
            nargs="+" if command is rewrite else None,
            metavar="SRC" if command is rewrite else "PATH",
            help="a file, a folder, a URL or a local Minari id",
        )
        add("--cache", metavar="FOLDER", help="where what is fetched from a URL is kept")
        add("--no-cache", dest="cache", action="store_const", const=False, help="keep none of it")
        add("--format", choices=FORMATS, help="the format to read (default: detected)")
        add("--env", metavar="ENV_ID", help="take spaces and time limit from this environment")
        add(
            "--ends",
            choices=["terminals", "timeouts", "both"],
            help="the flags that end a flat file's episodes",
        )
        add(
            "--columns",
            type=_by_key,
            action=_Merge,
            metavar="FIELD=NAME,...",
            help="the file's columns for each field, as in observations=x,y,actions=a, or as JSON",
        )
        add(
            "--missing-final",
            choices=["drop", "repeat"],
            help="with no final observation, drop a run's last row, or repeat its observation",
        )
        add(
            "--unknown-ending",
            choices=["cut", "terminated", "timeout"],
            help="how episodes ended, where the file does not say",
        )
        add("--split", metavar="NAME", help="an RLDS split or a robomimic mask")
        add(
            "--pairing",
            choices=["before", "after"],
            help="whether a row's observation came before or after its action",
        )
        add("--missing-chunks", choices=["fill"], help="read absent zarr chunks as the fill value")
    for command in (info, check):
        command.add_argument("--json", action="store_true", help="print JSON")
    info.add_argument("--plot", metavar="FILE", help="draw returns, lengths and endings")

    add = draw.add_argument
    add("--episode", type=natural, default=0, metavar="N", help="counted from 0 (default: 0)")
    add("--out", required=True, metavar="FILE", help="a .png for film strips, or an .mp4")

    add = rewrite.add_argument
    add("out", metavar="DST", help="a new file or folder")
    add(
        "--on-invalid",
        choices=["raise", "skip"],
        default="raise",
        help="stop at an invalid episode (default), or leave it out",
    )

    _add_edits(rewrite.add_argument_group("edits, which are made in this order").add_argument)

    add = record.add_argument
    add("env", metavar="ENV_ID", help="a gymnasium id, or module:id to import a module first")
    add("--episodes", type=positive, required=True, metavar="N", help="how many to record")
    add("--out", required=True, metavar="PATH", help="a new file or folder")
    add("--policy", metavar="module:name", help="gives an observation's action (default: random)")
    add("--seed", type=natural, metavar="S", help="makes a run repeatable")

    default = ", ".join(f"{name} for {suffix}" for suffix, name in by_suffix().items())
    for command in (rewrite, record):
        add = command.add_argument
        add("--to", choices=writable(), help=f"the format (default: {default}, else dataset)")
        add(
            "--compression",
            type=_compression,
            action=_Merge,
            metavar="CODEC",
            help="for frames: zstd (exact) or jpeg, also by key, as in top=jpeg,depth=zstd; "
            "for lerobot, which is exact by default, jpeg, h264 or av1",
        )
        add(
            "--fps",
            type=_rate,
            help="states the data's steps a second, and drops none; lerobot needs it",
        )
    for command in subparsers:
        command.add_argument(
            "--storage-options",
            type=_options,
            metavar="JSON",
            help="""for a URL, its file system's arguments, as in '{"anon": true}'""",
        )
        command.add_argument(
            "--max-episode-length", type=positive, metavar="T", help="the time limit"
        )
    return root


def _add_edits(add: Callable[..., object]) -> None:
    listed: dict[str, Any] = {"action": "extend", "default": []}
    episodes = listed | {"type": _episodes, "metavar": "N,START:STOP,..."}
    add("--episodes", **episodes, help="keep only these, counted from 0 through all the sources")
    add("--drop-episodes", **episodes, help="leave these out")
    add(
        "--task",
        type=_task,
        action="append",
        default=[],
        metavar="[EPISODES=]TEXT",
        help="the task of every episode, or of some, as in '3,5:8=Lift it.'; may be repeated",
    )
    add("--crop", type=_steps, metavar="START:STOP", help="the steps to keep, as a Python slice")
    add("--resample", type=_rate, metavar="FPS", help="merge steps, down to so many a second")
    add("--actions", choices=["first", "last", "sum"], help="the action of a merged step")
    keys = functools.partial(str.split, sep=",")
    add("--drop", **listed, type=keys, metavar="KEY,...", help="leave out these observations")
    add("--rename", type=_names, action=_Merge, metavar="OLD=NEW,...", help="rename observations")
    add(
        "--resize",
        type=_sizes,
        action=_Merge,
        metavar="WIDTHxHEIGHT",
        help="resize every camera, or by key, as in top=320x240,wrist=128x128",
    )
