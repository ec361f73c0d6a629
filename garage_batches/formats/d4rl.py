"""D4RL's flat layout, in HDF5 or `.npz`."""

import json
from collections.abc import Mapping

import numpy as np

from garage_batches.audit.findings import Finding, Remedy
from garage_batches.core.arrays import Rows, offsets_of, ranges
from garage_batches.core.errors import DataWarning, StorageError, warn
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.core.spaces import space_kind
from garage_batches.core.step_type import FIRST, MID
from garage_batches.formats import hdf5
from garage_batches.formats.columns import NO_ROWS, flagged, pick, scalar
from garage_batches.formats.mapping import replaced, required
from garage_batches.formats.own_fields import (
    OWN,
    escaped,
    flag_findings,
    flat_rows,
    own_columns,
    unescaped,
    warning_of_stand_ins,
)
from garage_batches.formats.parts import FLAGS, make_part, pop_flags, split
from garage_batches.formats.source import Export, Format, Location, Options, Source
from garage_batches.store.metadata import NO_METADATA
from garage_batches.store.spec_json import spec_from_json, spec_to_json

_KEYS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")


def _open(location: Location, options: Options) -> Source:
    """Episodes end at either flag. With no `timeouts` they also end at the limit, as in D4RL."""
    keys = location.keys
    columns = required(keys, options.columns, *_KEYS[:4])
    columns |= {name: keys[name] for name in _KEYS[4:] if name in keys}
    columns["env_infos"], findings = _infos(keys)
    own, env_spec, metadata = keys.get(OWN), None, NO_METADATA
    if own is not None:
        env_spec = spec_from_json(json.loads(scalar(own, "env_spec")))
        metadata = json.loads(scalar(own, "metadata")) if "metadata" in own else metadata
        columns = unescaped(columns | own_columns(own))
        if "step" in own:
            columns["step"] = own["step"]
    columns = replaced(columns, keys, options.columns, *FLAGS)
    has_timeouts = "timeouts" in columns
    rows, terminals, timeouts = pop_flags(columns)
    cuts = NO_ROWS if own is None else timeouts[np.isin(timeouts, _cuts(own, rows))]
    ends = {"terminals": terminals, "timeouts": timeouts, None: np.union1d(terminals, timeouts)}
    lasts = ends[None if options.ends == "both" else options.ends]
    limit = None if has_timeouts else options.max_episode_length
    if limit:
        lasts = np.union1d(lasts, _at_limit(split(rows, lasts, terminals, timeouts)[0], limit))
    lengths, endings = split(rows, lasts, terminals, np.setdiff1d(timeouts, cuts))
    if limit:
        endings[lengths == limit] = Ending.UNKNOWN
    findings += flag_findings(lengths, terminals, timeouts, columns, cuts)
    source = Source.of(make_part(lengths, endings, columns, findings, repeated=True), env_spec)
    remedies = {} if options.ends else _remedies(terminals, timeouts)
    return source._replace(remedies=remedies, metadata=metadata).less_spaces(options.columns)


def _infos(keys: Mapping[str, Nest]) -> tuple[dict[str, Nest], list[Finding]]:
    """The group `infos`, and the other arrays that are not D4RL's."""
    others = {key: keys[key] for key in keys if key not in (*_KEYS, "infos", "metadata", OWN)}
    infos = keys.get("infos", {})
    infos = infos if isinstance(infos, dict) else {"infos": infos}
    findings = [
        Finding("warning", "skipped", f"{key} is left out, as there is infos/{key}.", field=key)
        for key in others
        if key in infos
    ]
    return others | infos, findings


def _cuts(own: Mapping[str, Nest], rows: int) -> Rows:
    """The rows at which a time-out flag would stand for a cut. Release 0.1.0 did not list them."""
    if "cuts" in own:
        return flagged(own["cuts"], "cuts", rows)
    (step_types,) = pick(own, "step_types").values()
    return np.concatenate([flagged(step_types, "step_types", rows, t) for t in (FIRST, MID)])


def _at_limit(lengths: Rows, limit: int) -> Rows:
    """The rows at which each stretch between two flags has gone another `limit` steps."""
    counts = lengths // limit
    steps = ranges(np.ones_like(counts), counts + 1) * limit
    return np.repeat(offsets_of(lengths)[:-1], counts) + steps - 1


def _remedies(terminals: Rows, timeouts: Rows) -> dict[str, Remedy]:
    """One flag can be passed over only if the other is there to end the episodes."""
    remedies = {}
    if len(timeouts):
        remedies["terminal-run"] = Remedy("If it does, read the file with {}.", "ends", "timeouts")
    if len(terminals):
        text = "If the time-outs are wrong, read the file with {}."
        remedies["timeout-carries-on"] = Remedy(text, "ends", "terminals")
    return remedies


def _write(export: Export) -> None:
    """Every run ends at exactly one flag, since other readers know no other way to end one."""
    for space in (export.env_spec.observation_space, export.env_spec.action_space):
        if (kind := space_kind(space)) in ("Dict", "Tuple", "Text"):
            raise StorageError(
                f"D4RL's layout holds one array of numbers for each space, not a {kind}. "
                "Write 'minari' or 'parquet', or flatten the space first."
            )
    count = 0
    with hdf5.create(export.path) as file:
        # Text of a fixed length, since damage to that of a variable one can make HDF5 hang.
        file[f"{OWN}/env_spec"] = np.bytes_(json.dumps(spec_to_json(export.env_spec)))
        if export.metadata:
            file[f"{OWN}/metadata"] = np.bytes_(json.dumps(export.metadata))
        for batch in warning_of_stand_ins(export.batches, "D4RL's layout"):
            index = batch._table.index
            for flat in flat_rows(batch):
                runs = flat.pop("episode")
                is_last = flat["step"] == index.lengths[runs] - 1
                flat["cuts"] = is_last & (index.endings[runs] == Ending.CUT)
                flat["timeouts"] |= flat["cuts"]
                count += int(flat["cuts"].sum())
                columns = {name: flat.pop(name) for name in _KEYS}
                columns |= {"infos": flat.pop("env_infos"), OWN: flat}
                hdf5.append(file, escaped(columns), chunk_rows=max(batch.num_steps, 256))
    if count:
        message = (
            f"D4RL's layout has no cut runs, so other libraries will see {count:,} as timed out."
        )
        warn(message, DataWarning)


FORMAT = Format(
    "d4rl",
    lambda location: all(map(location.has, _KEYS[:4])),
    _open,
    _write,
    options=("ends", "columns"),
    suffixes=(".hdf5", ".h5"),
    compares_images=True,
    one_layout=True,
)
