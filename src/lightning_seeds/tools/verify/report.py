"""What `verify` found, as data and as text."""

import textwrap
from dataclasses import dataclass
from typing import Any, Literal

from lightning_seeds.errors import printable


@dataclass(frozen=True)
class Check:
    """One row of the report."""

    name: str
    result: Literal["equal", "differs", "skipped", "failed"]
    lines: list[str]  # The first says what was compared, or why nothing was.
    step: int | None = None
    cause: str | None = None  # That is `diff`'s word for a difference, or the reason for a skip or a failure.
    output: str = ""  # This is what a failed run has printed.


def _wrapped(text: str, lead: str) -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


@dataclass(frozen=True)
class Report:
    heading: str
    checks: list[Check]
    warnings: list[str]  # Several runs may have given the same.

    @property
    def exit_code(self) -> int:
        results = {check.result for check in self.checks}
        return 3 if "failed" in results else 1 if "differs" in results else 0

    def to_dict(self) -> dict[str, Any]:
        keys = ("name", "result", "step", "cause")
        return {"checks": [{key: getattr(check, key) for key in keys} for check in self.checks]}

    def __str__(self) -> str:
        lines = [self.heading, ""]
        for check in self.checks:
            lead = f"{check.name:<9}{check.result:<9}"
            lines += [_wrapped(text, " " * len(lead) if n else lead) for n, text in enumerate(check.lines)]
        if warnings := dict.fromkeys(self.warnings):
            lines += ["", "Warnings:", *(_wrapped(text, "  - ") for text in warnings)]
        for output in dict.fromkeys(check.output for check in self.checks):
            if last := [f"  {line}" for line in output.splitlines() if line.strip()][-30:]:
                lines += ["", "The end of a failed run's output:", *last]
        return printable("\n".join(lines))
