"""What an audit found, as data and as text."""

import dataclasses
import textwrap
from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.errors import printable

_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """One fault, with its evidence and its fix. docs/audit.md lists each `kind`."""

    kind: str
    loader: str
    path: str | None  # the path of the generator that is to blame, if there is one
    evidence: str
    fix: str
    across: tuple[str, ...] = ()  # any of "workers", "ranks", "epochs", "runs" and "stages"


@dataclass
class Report:
    """The result of an audit. Print it, or assert that it is `clean`."""

    settings: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # For each loader and generator, a list of [rank, worker, epoch, stream]. Entries with the same stream
    # number share their draws.
    streams: dict[str, dict[str, list[list[int]]]] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return "faulty" if self.findings else "incomplete" if self.unchecked else "clean"

    @property
    def clean(self) -> bool:
        """Whether every check ran and none found a fault."""
        return self.status == "clean"

    def to_dict(self) -> dict[str, Any]:
        return {"status": self.status, **dataclasses.asdict(self)}

    def _table(self) -> list[str]:
        rows = [("loader", "generator", "distinct streams", "repeats across")]
        for loader, generators in self.streams.items():
            for path, entries in generators.items():
                mine = (f for f in self.findings if (f.kind, f.loader, f.path) == ("repeated", loader, path))
                across = ", ".join(axis for finding in mine for axis in finding.across)
                rows.append(
                    (loader, path, f"{len({entry[3] for entry in entries})} of {len(entries)}", across or "-")
                )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        more = [f"and {len(lines) - 21} more, which --json lists"] if len(lines) > 21 else []
        return [*lines[:21], *more] if len(lines) > 1 else ["No draws were seen."]

    def __str__(self) -> str:
        def wrapped(text: str, first: str) -> list[str]:
            head, *rest = text.splitlines()
            lines = textwrap.wrap(
                head,
                _WIDTH,
                initial_indent=first,
                subsequent_indent=" " * len(first),
                break_long_words=False,
                break_on_hyphens=False,
            )
            return [*lines, *(" " * len(first) + line for line in rest)]

        lines = ["Audit: " + ", ".join(f"{name}={value}" for name, value in self.settings.items()), ""]
        lines += self._table()
        for number, finding in enumerate(self.findings[:20], 1):
            lines += [
                "",
                f"{number}. {finding.kind}: " + ", ".join(filter(None, (finding.loader, finding.path))),
            ]
            lines += [*wrapped(finding.evidence, "   "), *wrapped(finding.fix, "   Fix: ")]
        for title, entries in (("Not checked:", self.unchecked), ("Notes:", self.notes)):
            if entries:
                lines += ["", title, *(line for entry in entries for line in wrapped(entry, "  - "))]
        count = len(self.findings)
        verdicts = {
            "faulty": f"{count} finding{'s' * (count > 1)}.",
            "incomplete": "Incomplete: no fault in what could be checked.",
            "clean": "Clean.",
        }
        return printable("\n".join([*lines, "", verdicts[self.status]]))


@dataclass(frozen=True)
class Reporter:
    """Writes into `report` what the judges say of one loader, or of the model."""

    report: Report
    loader: str

    def fault(self, kind: str, evidence: str, fix: str, *across: str, path: str | None = None) -> None:
        self.report.findings.append(Finding(kind, self.loader, path, evidence, fix, across))

    def unchecked(self, what: str) -> None:
        self.report.unchecked.append(f"{self.loader}: {what}")
