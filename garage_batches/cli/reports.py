"""The commands that report on a data set: `info` and `check`."""

import json
from argparse import Namespace
from typing import Any

from garage_batches.audit.checks import Audit
from garage_batches.audit.findings import Finding, Findings
from garage_batches.audit.statistics import Statistics
from garage_batches.audit.values import invalid_values
from garage_batches.cli.inputs import open_reader
from garage_batches.cli.plot import new_figure, plot
from garage_batches.cli.terminal import complain, describe, one_line
from garage_batches.core.errors import StorageError, place
from garage_batches.core.nest import leaves
from garage_batches.core.schema import schema
from garage_batches.formats.errors import InvalidData


def info(arguments: Namespace) -> int:
    """Show spaces, sizes, endings, returns and lengths."""
    figure = new_figure(arguments.plot) if arguments.plot else None
    parts, infos = [], {}
    with open_reader(arguments) as reader:
        for chunk in reader.chunks():
            parts.append(Statistics.of(chunk.batch))
            reader.findings.add(*invalid_values(chunk))
            for field in (field for field in schema(type(chunk.batch)) if field.holds == "infos"):
                for path, x in leaves(getattr(chunk.batch, field.name)):
                    infos[place(field.argument, path)] = f"{x.dtype.name}{list(x.shape[1:])}"
    for finding in reader.findings:
        if finding.severity != "note":
            complain("warning", describe(finding))
    statistics, spec = Statistics.merge(parts), reader.env_spec
    facts: dict[str, Any] = {
        "path": str(reader.path),
        "format": reader.format,
        "observation_space": one_line(spec.observation_space),
        "action_space": one_line(spec.action_space),
        "max_episode_length": spec.max_episode_length,
        **statistics.as_dict(),
        "infos": infos,
    }
    if figure:
        plot(figure, statistics, one_line(reader.path.name), arguments.plot)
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
    return "\n".join(f"{name.replace('_', ' '):<20}{show(value)}" for name, value in facts.items())


def check(arguments: Namespace) -> int:
    """Report everything that is wrong or suspicious. Exits with 1 if there is an error."""
    report: dict[str, Any] = {"path": arguments.path, "format": None, "episodes": 0, "steps": 0}
    try:
        with open_reader(arguments) as reader:
            audit = Audit.merge(Audit.of(*chunk) for chunk in reader.chunks())
        sizes = audit.statistics.as_dict()
        report |= {"format": reader.format, "episodes": sizes["episodes"], "steps": sizes["steps"]}
        found = reader.findings.by_key | {f.key: reader.with_remedy(f) for f in audit.findings()}
        findings = list(Findings(found.values()))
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
        print(f"{one_line(arguments.path)}: {', '.join(words)}")
    return int(counts["errors"] > 0)
