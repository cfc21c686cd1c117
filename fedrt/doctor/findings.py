"""What a check found, and how that gets from its process to the table."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

STYLES = {"passed": "green", "FAILED": "bold red", "skipped": "dim"}
LONGEST_DETAIL = 600


@dataclass
class Finding:
    check: str
    remedy: str
    result: Literal["passed", "FAILED", "skipped"] = "FAILED"
    detail: str = ""
    """Empty while the check is under way."""
    seconds: float | None = None
    data: dict[str, Any] = field(default_factory=dict)
    """For a bug report."""


class Journal:
    """A check is noted as failed when it starts, so that no crash or hang can hide it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def check(self, name: str, remedy: str) -> Iterator[Finding]:
        self._note(finding := Finding(name, remedy))
        started = time.monotonic()
        finding.result = "passed"
        try:
            yield finding
        except Exception as error:
            finding.result, finding.detail = "FAILED", str(error) or type(error).__name__
        finding.seconds = round(time.monotonic() - started, 2)
        self._note(finding)

    def read(self) -> list[Finding]:
        # A line counts once it has its end.
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return list({own["check"]: Finding(**own) for own in map(json.loads, lines)}.values())

    def _note(self, finding: Finding) -> None:
        with self.path.open("a") as file:
            print(json.dumps(dataclasses.asdict(finding)), file=file)


def show(findings: list[Finding]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Check", "Result", "Found"):
        table.add_column(title, overflow="fold")
    for own in findings:
        detail = " ".join(own.detail.split())
        text = Text(detail if len(detail) <= LONGEST_DETAIL else f"...{detail[-LONGEST_DETAIL:]}")
        if own.result == "FAILED":
            text.append(f"\nRemedy: {own.remedy}", "bold")
        table.add_row(Text(own.check), Text(own.result, STYLES[own.result]), text)
    console = Console()
    console.width = console.width if console.is_terminal else 120
    console.print(table)
