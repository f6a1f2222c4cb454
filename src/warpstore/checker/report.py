"""A check's results, accumulated over all its launches."""

import dataclasses

from warpstore.checker import text
from warpstore.checker.findings import Finding, Lines, lines_of


class Report:
    """The results of a race check. `str(report)` formats them for a terminal."""

    def __init__(self) -> None:
        self._findings: dict[Lines, Finding] = {}
        self._suppressed: set[Lines] = set()
        self._gaps: dict[str, None] = {}
        self._launches = 0

    @property
    def findings(self) -> list[Finding]:
        """One finding for each pair of lines: errors and then warnings, each in the order found."""
        return sorted(self._findings.values(), key=lambda each: each.severity != "error")

    @property
    def gaps(self) -> list[str]:
        """The reasons why a race may have been missed."""
        return list(self._gaps)

    @property
    def complete(self) -> bool:
        """Whether the report has no gaps."""
        return not self._gaps

    @property
    def launches(self) -> int:
        """The number of launches that were checked, in all processes."""
        return self._launches

    def __str__(self) -> str:
        return text.render(self.findings, self.gaps, self.launches, len(self._suppressed))

    def __repr__(self) -> str:
        summary = text.summary(self.findings, self.gaps, self.launches, len(self._suppressed))
        return f"<Report: {summary}>"

    def _add(self, finding: Finding) -> bool:
        """Merge a finding, and return whether its lines are new or it upgrades a warning."""
        lines = lines_of(finding)
        known = self._findings.get(lines)
        if known is None:
            self._findings[lines] = finding
            return True
        worse = (known.severity, finding.severity) == ("warning", "error")
        kept = finding if worse else known
        self._findings[lines] = dataclasses.replace(kept, count=known.count + finding.count)
        return worse

    def _add_suppressed(self, finding: Finding) -> None:
        self._suppressed.add(lines_of(finding))

    def _add_gap(self, gap: str) -> None:
        self._gaps[gap] = None


def count_suppressed(report: Report) -> int:
    """Return how many pairs of lines were suppressed."""
    return len(report._suppressed)  # noqa: SLF001
