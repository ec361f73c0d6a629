"""RLDS data sets, such as those of Open X-Embodiment: a TFDS folder with a record per episode."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest, leaves, nested
from garage_batches.core.run_index import Ending
from garage_batches.files.containers import tfrecord
from garage_batches.files.file import File, read_json
from garage_batches.files.paths import in_order, is_file, names_in
from garage_batches.formats.rlds import features as tfds
from garage_batches.tables.episodes import (
    absent,
    are_zero,
    as_metadata,
    early_flags,
    ending_of,
    episode,
    flag_rows,
    one_row,
    rows_of,
    usual_names,
)
from garage_batches.tables.mapping import Columns, map_columns
from garage_batches.tables.raw import RawTable, raw_table
from garage_batches.tables.source import Format, Location, Options, RawData
from garage_batches.tables.undecoded import includes, undecoded, with_reasons

_INFO, _FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_INSTRUCTIONS = [
    f"steps/{group}{name}"
    for name in ("language_instruction", "natural_language_instruction", "instruction")
    for group in ("", "observation/")
]
_FLAGS = ("is_first", "is_last", "is_terminal")
_FIELDS = {"observation": "observations", "action": "actions", "reward": "rewards"}


class _Layout(NamedTuple):
    """What is decided once for all the records.

    Attributes:
        features: Those that can be decoded.
        skipped: A finding for each of the others.
        task: The key of the instruction, or empty.
        task_varies: Whether that changes within any episode.
        last_is_step: Whether the rows with `is_last` are steps.
    """

    features: list[tfds.Feature]
    skipped: list[Finding]
    task: str
    task_varies: bool
    last_is_step: bool


def _folder(location: Location) -> Path | None:
    """The folder with the files, which is given, or is the only version in the one given."""
    path = location.path.absolute()
    versions = [path / name for name in names_in(path) if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    for folder in (path, *versions[: len(versions) == 1]):
        if is_file(folder / _FEATURES):
            return folder
    return None


def _detect(location: Location) -> bool:
    return _folder(location) is not None


def _open(location: Location, options: Options) -> RawData:
    if (folder := _folder(location)) is None:
        raise StorageError(f"RLDS is read from the folder that has {_FEATURES} and {_INFO}.")
    info = read_json(folder / _INFO)
    features, skipped = _features(read_json(folder / _FEATURES), options.columns)
    findings = list(skipped)
    splits = {split["name"]: split for split in info.pop("splits", ())}
    name = options.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if name not in splits:
        raise StorageError(
            Message(
                f"It has no split {name!r:.60}. Pass one of {list(splits)} as $split.", split=None
            )
        )
    if options.split is None and len(splits) > 1:
        others = [other for other in splits if other != name]
        message = Message(
            f"The split {name!r} is read. $split also takes {others!s:.200}.", split=None
        )
        findings.append(Finding("note", "splits", message))
    by_id = _records(folder, info, splits[name], options, findings)
    records = list(by_id.values())
    texts = [feature.key for feature in features if feature.encoding == "text"]
    task = next((key for key in _INSTRUCTIONS if key in texts), "")
    varies = bool(task) and any(len(set(x.strings(task))) > 1 for x in tfrecord.peek(records))
    last_is_step = any(_acts_on_last_row(records, features, options.columns))
    layout = _Layout(features, skipped, task, varies, last_is_step)
    return RawData(
        lambda: (_episode(record, layout, options) for record in records),
        len(records),
        findings=findings,
        metadata=as_metadata(info) | {"split": name},
        ids=list(by_id),
    )


def _features(
    tree: dict[str, Any], columns: Columns | None
) -> tuple[list[tfds.Feature], list[Finding]]:
    found = list(tfds.features(tree))
    if not any(feature.key.startswith("steps/") for feature in found):
        raise StorageError(
            f"{_FEATURES} describes no sequence of steps, so this is not an RLDS data set, or is "
            "one that a version of TensorFlow Datasets before 4.5 wrote."
        )
    skipped = []
    for key in (feature.key for feature in found if not feature.encoding):
        name = key.removeprefix("steps/")
        field = _FIELDS.get(name.partition("/")[0]) if name != key else None
        reason = f"{key} has no fixed shape, or is of a kind that is not read."
        skipped.append(undecoded(reason, name, field, columns))
    return [feature for feature in found if feature.encoding], skipped


def _records(
    folder: Path,
    info: dict[str, Any],
    split: dict[str, Any],
    options: Options,
    findings: list[Finding],
) -> dict[int, tfrecord.Record]:
    """Those of the folder's own files that fit the split's template, so it leads nowhere else."""
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise StorageError(f"Its files are {kind!s:.60}, but only tfrecord files are read.")
    known = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": kind}
    pieces = re.split(r"\{(\w+)\}", template := split.get("filepathTemplate", _TEMPLATE))
    numbers = {"SHARD_X_OF_Y": r"\d+-of-\d+", "SHARD_INDEX": r"\d+", "NUM_SHARDS": r"\d+"}
    if sum(piece in numbers for piece in pieces) > len(numbers):
        raise StorageError(f"The template {template!r:.200} has too many numbers.")
    fields = numbers | {key: re.escape(value) for key, value in known.items()}
    pattern = "".join(fields.get(piece, re.escape(piece)) for piece in pieces)
    names = in_order(name for name in names_in(folder) if re.fullmatch(pattern, name))
    if not names:
        raise StorageError(f"The folder has no file of {split['name']!r} like {template!r:.200}.")
    # An id tells the file, and the record's number in it.
    count = len(names)
    records = {
        number * count + shard: record
        for shard in sorted({i % count for i in options.only or range(count)})
        for number, record in enumerate(tfrecord.records(File(folder / names[shard])))
        if options.wants(number * count + shard)
    }
    findings += _against_counts(split, names, len(records))
    return records


def _against_counts(split: dict[str, Any], names: list[str], episodes: int) -> list[Finding]:
    """Without `shardLengths`, the files' names may still say how many they are."""
    if not (stated := [int(count) for count in split.get("shardLengths", ())]):
        total = re.search(r"-of-(\d+)$", names[0])
        if not total or int(total[1]) <= len(names):
            return []
        message = f"{names[0]} is one of {int(total[1]):,} files, but there are {len(names):,}."
        return [absent(message, "shardLengths")]
    message = (
        f"{_INFO} lists {sum(stated):,} episodes in {len(stated):,} files, but there are "
        f"{episodes:,} in {len(names):,}."
    )
    if episodes < sum(stated) or len(names) < len(stated):
        return [absent(message, "shardLengths")]
    stale = Finding("warning", "conflict", f"{message} All are read.", field="shardLengths")
    return [stale] if (len(stated), sum(stated)) != (len(names), episodes) else []


def _acts_on_last_row(
    records: list[tfrecord.Record], features: list[tfds.Feature], columns: Columns | None
) -> Iterator[bool]:
    """For each record that ends in `is_last`, whether that row has an action or a reward.

    The specification makes them padding. The builders of Open X put a real step there.
    """
    of_steps = {f.key.removeprefix("steps/"): f for f in features if f.key.startswith("steps/")}
    # Where the usual name is absent, the caller has said which columns stand for it.
    names = [
        usual if any(includes(usual, x) for x in of_steps) else (columns or {}).get(_FIELDS[usual])
        for usual in ("action", "reward")
    ]
    numbers = [f for name, f in of_steps.items() if includes(names, name) and f.encoding != "text"]
    for example in tfrecord.peek(records if "is_last" in of_steps else []):
        if _last_row_is_set(of_steps["is_last"].column(example)):
            yield any(_last_row_is_set(feature.column(example)) for feature in numbers)


def _last_row_is_set(column: Nest) -> bool:
    return not are_zero(column, np.arange(column.shape[0])[-1:])


def _episode(record: tfrecord.Record, layout: _Layout, options: Options) -> RawTable:
    example = record.read()
    columns = {feature.key: feature.column(example) for feature in layout.features}
    instructions = columns.pop(layout.task, None)
    infos = nested(columns)
    named = infos.pop("steps", {})
    if isinstance(infos.get("episode_metadata"), dict):
        infos = infos.pop("episode_metadata") | infos
    flags = {key: named.pop(key) for key in _FLAGS if key in named}
    with with_reasons(layout.skipped):
        fields = map_columns(named, _defaults(named, options.columns), options.columns)
    if instructions is not None and layout.task_varies:
        fields["env_infos"] = fields.get("env_infos", {}) | {"task": instructions}
    elif instructions is not None and len(instructions):
        infos["task"] = instructions[:1]
    return _steps(fields, infos, flags, layout.last_is_step)


def _defaults(named: dict[str, Nest], columns: Columns | None) -> dict[str, Any]:
    """Text is no part of a space, unless it is asked for."""
    defaults = usual_names(named, columns, **{field: [name] for name, field in _FIELDS.items()})
    if isinstance(seen := named.get("observation"), dict):
        keys = ("/".join(map(str, path)) for path, x in leaves(seen) if x.dtype.kind not in "UO")
        defaults["observations"] = nested({key: f"observation/{key}" for key in keys})
    return defaults


def _steps(
    fields: dict[str, Nest], infos: dict[str, Nest], flags: dict[str, Nest], last_is_step: bool
) -> RawTable:
    """`is_last` without `is_terminal` is a time-out, if the set has that flag at all."""
    rows, has_starts = rows_of(fields["actions"]), "is_first" in flags
    has_reasons = "is_terminal" in flags
    firsts, lasts, terminals = (flag_rows(flags, key, rows) for key in _FLAGS)
    ending = ending_of(rows, terminals, lasts, Ending.UNKNOWN)
    if ending == Ending.TIMED_OUT and not has_reasons:
        ending = Ending.COMPLETE
    early, findings = early_flags(rows, is_last=lasts, is_terminal=terminals)
    fields["env_infos"] = fields.get("env_infos", {}) | early
    runs = {"episode_infos": infos, "from_reset": one_row(0 in firsts or not has_starts)}
    if last_is_step or rows - 1 not in lasts:
        return episode(fields | runs, ending, findings)
    extra_rows: Any = dict.fromkeys([*fields, "rewards"], "last")
    steps = np.array([rows - 1])
    return raw_table(steps, np.array([ending]), fields | runs, findings, extra_rows=extra_rows)


FORMAT = Format("rlds", _detect, _open, options=("columns", "split"))
