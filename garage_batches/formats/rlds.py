"""RLDS data sets, such as those of Open X-Embodiment: a TFDS folder with a record per episode."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import take
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.run_index import Ending
from garage_batches.formats import tfds, tfrecord
from garage_batches.formats.columns import is_numbers, nested
from garage_batches.formats.episodes import (
    as_metadata,
    ending_of,
    episode,
    flag_rows,
    in_order,
    one_row,
    read_json,
    rows_of,
    usual_names,
)
from garage_batches.formats.mapping import map_columns
from garage_batches.formats.parts import Part, make_part, warning_at
from garage_batches.formats.source import Format, Location, Options, Source
from garage_batches.store import system

_INFO, _FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_INSTRUCTIONS = [
    f"steps/{group}{name}"
    for name in ("language_instruction", "natural_language_instruction", "instruction")
    for group in ("", "observation/")
]
_FLAGS = ("is_first", "is_last", "is_terminal")


def _folder(location: Location) -> Path | None:
    """The folder with the files, which is given, or is the only version in the one given."""
    path = location.path.absolute()
    names = system.names_in(path) if path.is_dir() else []
    versions = [path / name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    for folder in (path, *versions[: len(versions) == 1]):
        if (folder / _FEATURES).is_file():
            return folder
    return None


def _detect(location: Location) -> bool:
    """One of the files is detected only to be refused with the reason."""
    is_shard = ".tfrecord" in location.path.name and location.path.is_file()
    return is_shard or _folder(location) is not None


def _open(location: Location, options: Options) -> Source:
    if (folder := _folder(location)) is None:
        raise StorageError(f"RLDS is read from the folder that has {_FEATURES} and {_INFO}.")
    info = read_json(folder / _INFO)
    features, findings = _features(read_json(folder / _FEATURES))
    splits = {split["name"]: split for split in info.pop("splits", ())}
    name = options.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if name not in splits:
        raise StorageError(f"It has no split {name!r:.60}. Pass one of {list(splits)} as split.")
    if options.split is None and len(splits) > 1:
        others = [other for other in splits if other != name]
        message = f"The split {name!r} is read. split also takes {others!s:.200}."
        findings.append(Finding("note", "splits", message))
    records = _records(folder, info, splits[name], findings)
    texts = [feature.key for feature in features if feature.encoding == "text"]
    task = next((key for key in _INSTRUCTIONS if key in texts), "")
    varies = bool(task) and any(len(set(record.peek(task))) > 1 for record in records)
    return Source(
        lambda: (_episode(record, features, task, varies, options) for record in records),
        len(records),
        findings=findings,
        metadata=as_metadata(info) | {"split": name},
    )


def _features(tree: dict[str, Any]) -> tuple[list[tfds.Feature], list[Finding]]:
    found = list(tfds.features(tree))
    if not any(feature.key.startswith("steps/") for feature in found):
        raise StorageError(
            f"{_FEATURES} describes no sequence of steps, so this is not an RLDS data set, or is "
            "one that a version of TensorFlow Datasets before 4.5 wrote."
        )
    message = "{} has no fixed shape, or is of a kind that is not read. It is left out."
    return [feature for feature in found if feature.encoding], [
        Finding("warning", "skipped", message.format(feature.key), field=feature.key)
        for feature in found
        if not feature.encoding
    ]


def _records(
    folder: Path, info: dict[str, Any], split: dict[str, Any], findings: list[Finding]
) -> list[tfrecord.Record]:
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
    names = in_order(name for name in system.names_in(folder) if re.fullmatch(pattern, name))
    if not names:
        raise StorageError(f"The folder has no file of {split['name']!r} like {template!r:.200}.")
    records = [record for name in names for record in tfrecord.records(folder / name)]
    stated = [int(count) for count in split.get("shardLengths", ())]
    if stated and (len(stated), sum(stated)) != (len(names), len(records)):
        message = (
            f"{_INFO} lists {sum(stated):,} episodes in {len(stated):,} files, but there are "
            f"{len(records):,} in {len(names):,}. Those are read."
        )
        findings.append(Finding("warning", "conflict", message, field="shardLengths"))
    return records


def _episode(
    record: tfrecord.Record, features: list[tfds.Feature], task: str, varies: bool, options: Options
) -> Part:
    example = record.read()
    columns = {feature.key: feature.column(example) for feature in features}
    instructions = columns.pop(task, None)
    infos = nested(columns)
    named = infos.pop("steps", {})
    if isinstance(infos.get("episode_metadata"), dict):
        infos = infos.pop("episode_metadata") | infos
    flags = {key: named.pop(key) for key in _FLAGS if key in named}
    defaults = usual_names(
        named, options.columns, observations=["observation"], actions=["action"], rewards=["reward"]
    )
    # Text is no part of a space, unless it is asked for.
    if isinstance(seen := named.get("observation"), dict):
        keys = ("/".join(map(str, path)) for path, x in leaves(seen) if x.dtype.kind not in "UO")
        defaults["observations"] = nested({key: f"observation/{key}" for key in keys})
    fields = map_columns(named, defaults, options.columns)
    if instructions is not None and varies:
        fields["env_infos"] = fields.get("env_infos", {}) | {"task": instructions}
    elif instructions is not None and len(instructions):
        infos["task"] = instructions[:1]
    return _steps(fields, infos, flags)


def _steps(fields: dict[str, Nest], infos: dict[str, Nest], flags: dict[str, Nest]) -> Part:
    """The row with `is_last` is not a step. Where no row has it, all are."""
    rows, has_starts = rows_of(fields["actions"]), "is_first" in flags
    firsts, lasts, terminals = (flag_rows(flags, key, rows) for key in _FLAGS)
    ending, findings = ending_of(rows, terminals, lasts, Ending.UNKNOWN)
    runs = {"episode_infos": infos, "from_reset": one_row(0 in firsts or not has_starts)}
    if rows - 1 not in lasts:
        return episode(fields | runs, ending, findings)
    rewards: Any = fields.get("rewards")
    if is_numbers(rewards) and (last := take(rewards, slice(rows - 1, rows)).reshape(-1)).any():
        infos["last_row_reward"] = last
        message = (
            "The row with is_last holds only the final observation, but has a reward. That is in "
            "episode_infos['last_row_reward'], and not among the rewards."
        )
        findings += warning_at("last-row-reward", message, one_row(rows), one_row(rows - 1))
    extra_rows: Any = dict.fromkeys([*fields, "rewards"], "last")
    steps = np.array([rows - 1])
    return make_part(steps, np.array([ending]), fields | runs, findings, extra_rows=extra_rows)


FORMAT = Format("rlds", _detect, _open, options=("columns", "split"))
