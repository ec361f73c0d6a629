"""D4RL's flat layout, in HDF5 or `.npz`."""

import json
from collections.abc import Mapping

import numpy as np

from garage_batches.audit.findings import Finding, Remedy
from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import NO_ROWS
from garage_batches.core.errors import DataWarning, StorageError, warn
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.core.spaces import space_kind
from garage_batches.core.step_type import FIRST, MID
from garage_batches.core.unknown import FINALS
from garage_batches.files.containers import hdf5
from garage_batches.store.metadata import NO_METADATA
from garage_batches.store.spec_json import spec_from_json, spec_to_json
from garage_batches.tables.columns import flagged, is_numbers, pick, scalar
from garage_batches.tables.export import Export
from garage_batches.tables.flat import add_time_limits, count_rows, find_runs
from garage_batches.tables.mapping import BOUNDARIES, names_in, replaced, required
from garage_batches.tables.names import row_numbers, spelled_like
from garage_batches.tables.own_fields import OWN, escaped, flat_rows, own_columns, unescaped
from garage_batches.tables.raw import FLAGS, raw_table
from garage_batches.tables.row_numbers import number_episodes
from garage_batches.tables.source import Format, Location, Options, RawData

_KEYS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")


def _open(location: Location, options: Options) -> RawData:
    """Episodes end at either flag. With no `timeouts` they also end at the limit, as in D4RL."""
    keys = location.keys
    columns = required(keys, options.columns, "observations", "actions", "terminals")
    columns |= {name: keys[name] for name in _KEYS if name in keys}
    infos, findings = _infos(keys)
    columns["env_infos"] = infos
    own, env_spec, metadata = keys.get(OWN), None, NO_METADATA
    if own is not None:
        env_spec = spec_from_json(json.loads(scalar(own, "env_spec")))
        metadata = json.loads(scalar(own, "metadata")) if "metadata" in own else metadata
        columns = unescaped(columns | own_columns(own))
        columns |= {name: own[name] for name in ("step", "next_observations") if name in own}
    columns = replaced(columns, keys, options.columns, *FLAGS)
    cuts = NO_ROWS
    if own is not None and "timeouts" in columns:
        rows = count_rows(columns)
        cuts = np.intersect1d(flagged(columns["timeouts"], "timeouts", rows), _cuts(own, rows))
    elif own is None:
        taken = names_in(options.columns)
        others = {key: x for key, x in infos.items() if key not in taken}
        _add_other_marks(columns, others, "timeouts" in {*columns, *(options.columns or {})})
    lengths, endings, flags, found = find_runs(columns, options, own=own is not None, cuts=cuts)
    part = raw_table(lengths, endings, columns, findings + found, repeated=True, flags=flags)
    remedies = {}
    if not options.ends and (endings == Ending.TERMINATED).any():
        text = "If the time-outs are wrong, read the file with {}."
        remedies["timeout-carries-on"] = Remedy(text, "ends", "terminals")
    source = RawData.of(part, env_spec)._replace(remedies=remedies, metadata=metadata)
    return source.less_spaces(options.columns)


def _add_other_marks(
    columns: dict[str, Nest], infos: Mapping[str, Nest], has_timeouts: bool
) -> None:
    """Other columns may show episodes as they do in a table. Those with its rows stay infos too."""
    rows = count_rows(columns)
    usable = {key: x for key, x in infos.items() if is_numbers(x) and x.shape[0] == rows}
    spelled = {field: spelled_like(field, usable) for field in BOUNDARIES if field != "terminals"}
    marks = {field: usable[names[0]] for field, names in spelled.items() if len(names) == 1}
    if "step" in marks:
        # Without ids, such a name may as well be that of a duration, or of another counter.
        strides = np.diff(take(marks["step"], slice(0, rows)).reshape(-1))
        if "episode" not in marks and (has_timeouts or 2 * (strides == 1).sum() < len(strides)):
            del marks["step"]
    columns |= {f: x for f, x in marks.items() if not has_timeouts or f in ("episode", "step")}
    if "episode" not in marks and (found := row_numbers(infos, rows)):
        columns |= {kind: infos[name] for kind, name in found.items()}
        number_episodes(columns)
        short = {name for name in found.values() if infos[name].shape[0] != rows}
        columns["env_infos"] = {
            k: x for k, x in columns.get("env_infos", {}).items() if k not in short
        }
    if not (has_timeouts or "timeouts" in marks):
        add_time_limits(columns, infos)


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


def _write(export: Export) -> None:
    """Every run ends at exactly one flag, since other readers know no other way to end one."""
    for space in (export.env_spec.observation_space, export.env_spec.action_space):
        if (kind := space_kind(space)) in ("Dict", "Tuple", "Text"):
            raise StorageError(
                f"D4RL's layout holds one array of numbers for each space, not a {kind}. "
                "Write 'minari' or 'parquet' instead."
            )
    count, lacks_finals = 0, False
    with hdf5.create(export.path) as file:
        # Text of a fixed length, since damage to that of a variable one can make HDF5 hang.
        file[f"{OWN}/env_spec"] = np.bytes_(json.dumps(spec_to_json(export.env_spec)))
        if export.metadata:
            file[f"{OWN}/metadata"] = np.bytes_(json.dumps(export.metadata))
        for batch in export.batches():
            index = batch._table.index
            lacks_finals |= bool(index.missing_finals.any())
            for flat in flat_rows(batch):
                runs = flat.pop("episode")
                is_last = flat["step"] == index.lengths[runs] - 1
                flat["cuts"] = is_last & (index.endings[runs] == Ending.CUT)
                flat["timeouts"] |= flat["cuts"]
                count += int(flat["cuts"].sum())
                columns = {name: flat.pop(name) for name in _KEYS}
                columns |= {"infos": flat.pop("env_infos"), OWN: flat}
                hdf5.append(file, escaped(columns), chunk_rows=max(batch.num_steps, 256))
        if lacks_finals:  # other readers would take the placeholders for real
            file.move("next_observations", f"{OWN}/next_observations")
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
    holds_unknown=(FINALS,),
    suffixes=(".hdf5", ".h5"),
    compares_images=True,
)
