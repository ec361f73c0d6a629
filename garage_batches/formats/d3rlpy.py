"""d3rlpy's dumps: the flat ones up to 1.x, and the one entry per episode of 2.x."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.nest import Nest
from garage_batches.core.step_type import TERMINAL, TIMEOUT
from garage_batches.formats import flat
from garage_batches.formats.columns import flagged, pick, scalar, size_of
from garage_batches.formats.names import member_name
from garage_batches.formats.table import Options, Source, Table, places_in


def open_d3rlpy(keys: Mapping[str, Nest], options: Options) -> Source:
    """A dump of any version."""
    if "num_episodes" not in keys:
        return Source.of(_flat_table(keys, options))
    count = int(scalar(keys, "num_episodes"))
    return Source(lambda: _episodes(keys, count), count)


def _flat_table(keys: Mapping[str, Nest], options: Options) -> Table:
    columns = pick(keys, "observations", "actions", "rewards", "terminals")
    rows = size_of(columns["rewards"], "rewards")
    terminals = lasts = flagged(columns.pop("terminals"), "terminals", rows)
    if "episode_terminals" in keys:
        lasts = flagged(keys["episode_terminals"], "episode_terminals", rows)
    timeouts = np.setdiff1d(lasts, terminals)
    lasts = {"terminals": terminals, "timeouts": timeouts, None: lasts}[options.ends]
    lengths, endings = flat.split(rows, lasts, terminals, timeouts)
    findings = flat.odd_flags(lengths, terminals, timeouts)
    if "version" in keys:
        return Table(lengths, endings, columns, findings=findings)
    message = (
        "This dump has no version, so each reward is stored one row late and is moved back. An "
        "episode's last row gives its final observation, and is not a step."
    )
    places = places_in(lengths, np.cumsum(lengths) - 1)
    findings.append(Finding("warning", "late-rewards", message, places))
    return Table(
        lengths - 1,
        endings,
        columns,
        extra_rows={"observations": "last", "actions": "last", "rewards": "first"},
        findings=findings,
    )


def _episodes(keys: Mapping[str, Nest], count: int) -> Iterator[Table]:
    def entry(name: str) -> Nest:
        names = itertools.takewhile(
            keys.__contains__, map(f"{name}_{{}}".format, itertools.count())
        )
        members = {member_name(i): keys[key] for i, key in enumerate(names)}
        return members or pick(keys, name)[name]

    for episode in range(count):
        columns = {n: entry(f"{n}_{episode}") for n in ("observations", "actions", "rewards")}
        length = size_of(columns["rewards"], f"rewards_{episode}")
        ending = TERMINAL if scalar(keys, f"terminated_{episode}") else TIMEOUT
        yield Table(np.array([length]), np.array([ending]), columns)
