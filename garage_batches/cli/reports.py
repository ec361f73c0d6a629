"""The commands that report on a data set: `info` and `check`."""

import itertools
import json
import re
from argparse import Namespace
from typing import Any

import numpy as np

from garage_batches.audit.checks import Audit
from garage_batches.audit.findings import Finding, Findings
from garage_batches.audit.statistics import Statistics
from garage_batches.audit.values import invalid_values
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.cli.destination import destination_of
from garage_batches.cli.inputs import open_reader, size_on_disk
from garage_batches.cli.plot import new_figure, plot
from garage_batches.cli.terminal import (
    complain,
    describe,
    in_bytes,
    one_line,
    shortened,
    with_flags,
)
from garage_batches.core.errors import StorageError, place
from garage_batches.core.images import is_image
from garage_batches.core.messages import Message
from garage_batches.core.nest import leaves
from garage_batches.core.schema import schema, trusted
from garage_batches.core.unknown import ADVICE, FAULTS
from garage_batches.datasets.loading import Piece, never
from garage_batches.files.paths import is_url
from garage_batches.files.remote.requests import without_secrets
from garage_batches.formats import dataset
from garage_batches.store.manifest import read_manifest
from garage_batches.tables.errors import InvalidData

_MOST_ENTRIES = 20


def info(arguments: Namespace) -> int:
    """Show spaces, sizes, endings, returns, lengths and metadata."""
    picture = destination_of(arguments.plot, arguments) if arguments.plot else None
    figure = new_figure(picture) if picture else None
    parts, infos = [], {}
    with open_reader(arguments) as reader:
        for piece in reader.pieces(is_image, mapped=True):
            parts.append(Statistics.of_table(piece.table))
            reader.findings.add(*invalid_values(piece.table, piece.origins))
            for field in (field for field in schema(TrajectoryBatch) if field.holds == "infos"):
                for path, x in leaves(piece.columns[field.name]):
                    infos[place(field.argument, path)] = f"{x.dtype.name}{list(x.shape[1:])}"
    for finding in reader.findings:
        if finding.severity != "note":
            complain("warning", describe(finding))
    statistics, spec = Statistics.merge(parts), reader.env_spec
    is_faulty = any(finding.severity != "note" for finding in reader.findings)
    if is_faulty and not statistics.as_dict()["episodes"]:
        raise StorageError(f"{reader.path}: none of its episodes can be read.")
    is_ours = reader.format == dataset.FORMAT.name
    facts: dict[str, Any] = {
        "path": str(reader.path),
        "format": reader.format,
        "observation_space": one_line(spec.observation_space),
        "action_space": one_line(spec.action_space),
        "max_episode_length": spec.max_episode_length,
        **({"reward_shape": list(spec.reward_shape)} if spec.reward_shape else {}),
        **statistics.as_dict(),
        "infos": infos,
        "metadata": reader.metadata,
        "bytes_on_disk": size_on_disk(reader.path),
        "bytes_by_field": read_manifest(reader.path).sizes_on_disk() if is_ours else None,
    }
    if picture:
        plot(figure, statistics, one_line(reader.path.name), picture)
    print(json.dumps(facts, indent=2) if arguments.json else _table(facts))
    return 0


def _table(facts: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} {show(sub)}" for key, sub in value.items()) or "none"
        if isinstance(value, (int, float)):
            return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"
        return "none" if value is None else one_line(value)

    facts = facts | {"endings": show(facts["endings"]).replace("_", " ")}
    # numpy names a text dtype by its bits.
    facts["infos"] = {at: re.sub(r"^str\d+", "text", x) for at, x in facts["infos"].items()}
    metadata, total = facts.pop("metadata"), facts.pop("bytes_on_disk")
    sizes = sorted((facts.pop("bytes_by_field") or {}).items(), key=lambda pair: -pair[1])
    entries = itertools.islice(metadata.items(), _MOST_ENTRIES)
    lines = {name.replace("_", " "): [show(value)] for name, value in facts.items()}
    if isinstance(returns := facts["return"], list):
        named = zip(np.ndindex(*facts["reward_shape"]), returns[:_MOST_ENTRIES], strict=False)
        lines["return"] = [f"{list(entry)} {show(spread)}" for entry, spread in named]
        lines["return"] += _others(len(returns))
    lines["unknown"] = [
        with_flags(Message(f"{name}: {FAULTS[name]}. ", ADVICE[name])) for name in facts["unknown"]
    ] or ["nothing"]
    lines["size on disk"] = [
        in_bytes(total),
        *(f"{in_bytes(n):>7}  {one_line(at)}" for at, n in sizes),
    ]
    lines["metadata"] = [
        shortened(f"{key:.40}: {json.dumps(x, ensure_ascii=False)}", 100) for key, x in entries
    ] or ["none"]
    lines["metadata"] += _others(len(metadata))
    return "\n".join(f"{name:<20}" + f"\n{'':20}".join(texts) for name, texts in lines.items())


def _others(count: int) -> list[str]:
    return [f"and {count - _MOST_ENTRIES:,} more; --json has them all"] * (count > _MOST_ENTRIES)


def _audit(piece: Piece) -> Audit:
    return Audit.of(
        trusted(TrajectoryBatch, piece.table.env_spec, piece.table.read()), piece.origins
    )


def check(arguments: Namespace) -> int:
    """Report everything that is wrong or suspicious. Exits with 1 if there is an error."""
    name = without_secrets(arguments.path) if is_url(arguments.path) else arguments.path
    report: dict[str, Any] = {"path": name, "format": None, "episodes": 0, "steps": 0}
    arguments.cache = arguments.cache or False  # it is the stored bytes that are in question
    try:
        with open_reader(arguments) as reader:
            audit = Audit.merge(map(_audit, reader.pieces(never)))
        sizes = audit.statistics.as_dict()
        report |= {"format": reader.format, "episodes": sizes["episodes"], "steps": sizes["steps"]}
        # What the reader has reported, the audit may see again, but without knowing the cause.
        known = {(f.kind, f.field, f.path, f.case) for f in reader.findings}
        new = (f for f in audit.findings() if (f.kind, f.field, f.path, f.case) not in known)
        findings = list(Findings([*reader.findings, *map(reader.with_remedy, new)]))
    except InvalidData as error:
        findings = [error.finding]
    except StorageError as error:
        if not arguments.json:
            raise
        findings = [Finding("error", "unreadable", str(error))]
    counts = {
        f"{rank}s": sum(f.severity == rank for f in findings) for rank in ("error", "warning")
    }
    if arguments.json:
        print(json.dumps(report | counts | {"findings": [f.as_dict() for f in findings]}))
    else:
        for finding in findings:
            text = describe(finding, 100 if finding.severity == "error" else 5)
            print(f"{finding.severity} [{finding.kind}] {one_line(text)}")
        tally = {name: report[name] for name in ("episodes", "steps")} | counts
        words = (f"{n:,} {name if n != 1 else name[:-1]}" for name, n in tally.items())
        print(f"{one_line(name)}: {', '.join(words)}")
    return int(counts["errors"] > 0)
