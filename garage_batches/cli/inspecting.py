"""`info` and `check`."""

import json
from argparse import Namespace
from typing import Any

from garage_batches.audit.checks import Audit
from garage_batches.audit.findings import Finding, Findings, misfits
from garage_batches.audit.statistics import Statistics
from garage_batches.cli.opening import open_reader
from garage_batches.cli.plotting import new_figure, plot
from garage_batches.cli.terminal import complain, one_line
from garage_batches.core.errors import StorageError, place
from garage_batches.core.nest import leaves
from garage_batches.formats.faults import InvalidData


def info(arguments: Namespace) -> int:
    """Show spaces, sizes, endings, returns and lengths."""
    figure = new_figure(arguments.plot) if arguments.plot else None
    parts, infos = [], {}
    with open_reader(arguments) as reader:
        for chunk in reader.chunks():
            parts.append(Statistics.of(chunk.batch))
            reader.findings.add(*misfits(chunk))
            for (name, *path), x in leaves(chunk.batch._arguments()):
                if str(name).endswith("infos"):
                    infos[place(str(name), tuple(path))] = f"{x.dtype.name}{list(x.shape[1:])}"
    for finding in reader.findings:
        if finding.severity != "note":
            complain("warning", finding)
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
        found = reader.findings.by_message | {f.message: f for f in audit.findings()}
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
            text = finding.describe(100 if finding.severity == "error" else 5)
            print(f"{finding.severity} [{finding.kind}] {one_line(text)}")
        tally = {name: report[name] for name in ("episodes", "steps")} | counts
        words = (f"{n:,} {name if n != 1 else name[:-1]}" for name, n in tally.items())
        print(f"{one_line(arguments.path)}: {', '.join(words)}")
    return int(counts["errors"] > 0)
