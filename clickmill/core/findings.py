"""Findings: what a run's checks report, and the verdict that follows from them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from clickmill.core.errors import ClickmillError, GateError, UserError

#: A stop ends the run. A hold keeps its version from becoming the champion. A note changes nothing.
Effect = Literal["stop", "hold", "note"]
Verdict = Literal["stopped", "held", "passed"]
#: The checks of the files, their days and their rows.
DataSubject = Literal[
    "input",
    "undated files",
    "day order",
    "files",
    "bad rows",
    "missing day",
    "unfinished day",
    "repeated rows",
    "broken day",
    "uneven days",
    "columns",
    "matches",
    "other data",
    "unchecked data",
    "late labels",
    "leak",
    "lost signal",
    "repeated held-out rows",
    "older data",
]
#: The check that a finding comes from. The table in docs/findings.md describes each.
Subject = Literal[
    DataSubject,
    # The model
    "warm start",
    "metrics",
    "chance",
    "gate",
    "catch-up",
    # The model beside the champion
    "label",
    "inputs and outputs",
    "too few rows",
    "worse",
    "small losses",
    "champion",
    "rolled back",
    "degraded",
    # The machines
    "failure",
    "damage",
    "speed",
    "job",
    "services",
]


@dataclass(frozen=True)
class Finding:
    """One result of a check. ``evidence`` and ``remedy`` are whole sentences."""

    subject: Subject
    effect: Effect
    evidence: str
    remedy: str = ""

    @property
    def message(self) -> str:
        separator = "\n" if "\n" in self.evidence else " "
        return f"{self.evidence}{separator}{self.remedy}".strip()

    def to_json(self) -> dict[str, Any]:
        """The form that ``--json``, MLflow and the events show."""
        return {"subject": self.subject, "effect": self.effect, "message": self.message}


class Stopped(UserError):
    """A check has stopped the run."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(finding.message for finding in findings))
        self.findings = findings

    def __reduce__(self) -> tuple[Any, ...]:
        return Stopped, self.findings


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """Decide a run's verdict from its findings. Only a run that has passed is promoted."""
    effects = {finding.effect for finding in findings}
    return "stopped" if "stop" in effects else "held" if "hold" in effects else "passed"


def findings_of(error: Exception) -> tuple[Finding, ...]:
    """Convert an error into the findings that stop the run."""
    if isinstance(error, Stopped):
        return error.findings
    if isinstance(error, UserError):
        return (Finding("input", "stop", str(error)),)
    if isinstance(error, GateError):
        return (Finding("gate", "stop", str(error)),)
    kind = "" if isinstance(error, ClickmillError) else f"{type(error).__name__}: "
    return (Finding("failure", "stop", f"{kind}{error}"),)


def describe_finding(record: Mapping[str, Any]) -> str:
    """Format a finding, given in its JSON form, as a line of text."""
    return f"{record['effect'].capitalize()} ({record['subject']}): {record['message']}"


def brief_decision(decision: str) -> str:
    """Cut the reasons after "held back" from a decision, where findings are listed anyway."""
    return re.sub(r"held back: .*", "held back", decision, flags=re.DOTALL)
