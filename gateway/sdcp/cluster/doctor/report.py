"""The doctor's findings, gathered so that one fault does not hide the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from sdcp.errors import UserError

Level = Literal["ok", "skipped", "warning", "FAULT"]


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    subject: str
    text: str


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)

    def add(self, level: Level, subject: str, text: str) -> None:
        self.findings.append(Finding(level, subject, text))

    @contextmanager
    def checking(self, subject: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.add("FAULT", subject, str(error))

    def agree(self, subject: str, values: dict[str, str], fix: str, level: Level = "FAULT") -> None:
        """Report whether the gateways in `values` all have the same digest or version."""
        holders: dict[str, list[str]] = {}
        for holder, value in values.items():
            holders.setdefault(value[:12], []).append(holder)
        spelled = "; ".join(f"{value} at {', '.join(names)}" for value, names in holders.items())
        if len(set(values.values())) > 1:
            self.add(level, subject, f"They differ: {spelled}. {fix}")
        elif values:
            self.add("ok", subject, spelled)
