"""d3rlpy's dumps: the flat ones up to 1.x, and the one entry per episode of 2.x."""

import itertools
import re
from collections.abc import Iterator, Mapping

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.tables.columns import flagged, pick, scalar, size_of
from garage_batches.tables.episodes import absent, flag_rows
from garage_batches.tables.flat import Runs, count_rows, find_runs
from garage_batches.tables.mapping import replaced, required
from garage_batches.tables.own_fields import member_name
from garage_batches.tables.raw import RawTable, odd_flags, raw_table, split, warning_at
from garage_batches.tables.source import Format, Location, Options, RawData


def _detect(location: Location) -> bool:
    """A D4RL file may have any extra keys, so its own keys must be absent."""
    if location.has("observations"):
        return location.has("episode_terminals", "discrete_action") and not location.has("timeouts")
    is_dump = location.has("num_episodes") and location.has("version", "columns", "terminated_0")
    return is_dump or location.has("episode_terminals", "discrete_action")


def _open(location: Location, options: Options) -> RawData:
    keys = location.keys
    if "num_episodes" not in keys:
        return RawData.of(_flat(keys, options))
    claimed = int(scalar(keys, "num_episodes"))
    ids = sorted(int(m[1]) for key in keys if (m := re.fullmatch("rewards_([0-9]+)", key)))
    message = f"num_episodes is {claimed:,}, but there are {len(ids):,}."
    findings = []
    if len(ids) < claimed:
        findings.append(absent(message, "num_episodes"))
    elif len(ids) > claimed:
        message += " All of them are read."
        findings.append(Finding("warning", "conflict", message, field="num_episodes"))
    return RawData(lambda: _episodes(keys, ids, options), len(ids), findings=findings)


def _flat(keys: Mapping[str, Nest], options: Options) -> RawTable:
    columns = required(keys, options.columns, "observations", "actions", "rewards", "terminals")
    columns = replaced(columns, keys, options.columns, "terminals")
    if "episode_terminals" in keys:
        runs = _marked_runs(columns, keys["episode_terminals"], options)
    else:  # as in D4RL, `terminals` may then mark time limits or success too
        limit = options.max_episode_length
        rows = limit and limit + ("version" not in keys)
        runs = find_runs(columns, options._replace(max_episode_length=rows))
    lengths, endings, flags, findings = runs
    if "version" in keys:
        return raw_table(lengths, endings, columns, findings, flags=flags)
    message = (
        "This dump has no version, so each reward is stored one row late and is moved back. An "
        "episode's last row gives its final observation, and is not a step."
    )
    findings += warning_at("late-rewards", message, lengths, np.cumsum(lengths) - 1)
    return raw_table(
        lengths - 1,
        endings,
        columns,
        findings,
        extra_rows={"observations": "last", "actions": "last", "rewards": "first"},
        flags=flags,
    )


def _marked_runs(columns: dict[str, Nest], marks: Nest, options: Options) -> Runs:
    """`episode_terminals` marks every end, and `terminals` on that row says why."""
    if not columns.keys() & {"rewards", "terminals"}:
        raise StorageError(
            Message("It has neither rewards nor end flags. Read it with $format.", format="table")
        )
    rows = count_rows(columns)
    terminals = flag_rows(columns, "terminals", rows)
    lasts = flagged(marks, "episode_terminals", rows)
    timeouts = np.setdiff1d(lasts, terminals)
    both = np.union1d(terminals, timeouts)
    lasts = {"terminals": terminals, "timeouts": timeouts, "both": both, None: lasts}[options.ends]
    lengths, endings = split(rows, lasts, terminals, timeouts)
    return Runs(lengths, endings, None, odd_flags(lengths, terminals, timeouts))


def _episodes(keys: Mapping[str, Nest], ids: list[int], options: Options) -> Iterator[RawTable]:
    """An end that is no termination is what d3rlpy calls a time-out."""

    def entry(name: str) -> Nest:
        names = itertools.takewhile(keys.__contains__, (f"{name}_{i}" for i in itertools.count()))
        members = {member_name(i): keys[key] for i, key in enumerate(names)}
        return members or pick(keys, name)[name]

    for episode in ids:
        columns = {n: entry(f"{n}_{episode}") for n in ("observations", "actions", "rewards")}
        length = size_of(columns["rewards"], f"rewards_{episode}")
        ending = Ending.TERMINATED if scalar(keys, f"terminated_{episode}") else Ending.TIMED_OUT
        columns = replaced(columns, columns, options.columns)
        yield raw_table(np.array([length]), np.array([ending]), columns)


FORMAT = Format("d3rlpy", _detect, _open, options=("ends", "columns"))
