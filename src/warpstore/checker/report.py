"""A check's results, accumulated over all its launches."""

import dataclasses

from warpstore.checker import text
from warpstore.checker.findings import SINGLE_ACCESS_KINDS, Finding, Lines, lines_of

# A finding's lines, and its kind unless it is a race: one fix covers all races between two lines.
_Key = tuple[Lines, str]


class Results:
    """What a Report shows, in the form in which a check adds to it."""

    def __init__(self) -> None:
        self.findings: dict[_Key, Finding] = {}
        self.suppressed: set[_Key] = set()
        self.gaps: dict[str, None] = {}
        self.launches = 0

    def add(self, finding: Finding) -> bool:
        """Merge a finding, and return whether its lines are new or it upgrades a warning."""
        key = _key(finding)
        known = self.findings.get(key)
        if known is None:
            self.findings[key] = finding
            return True
        worse = (known.severity, finding.severity) == ("warning", "error")
        kept = finding if worse else known
        self.findings[key] = dataclasses.replace(kept, count=known.count + finding.count)
        return worse

    def add_suppressed(self, finding: Finding) -> None:
        self.suppressed.add(_key(finding))

    def add_gap(self, gap: str) -> None:
        self.gaps[gap] = None


class Report:
    """The results of a race check. `str(report)` formats them for a terminal."""

    def __init__(self) -> None:
        self._results = Results()

    @property
    def findings(self) -> list[Finding]:
        """One finding for each pair of lines: errors and then warnings, each in the order found."""
        return sorted(self._results.findings.values(), key=lambda each: each.severity != "error")

    @property
    def gaps(self) -> list[str]:
        """The reasons why a race may have been missed."""
        return list(self._results.gaps)

    @property
    def complete(self) -> bool:
        """Whether the report has no gaps."""
        return not self._results.gaps

    @property
    def launches(self) -> int:
        """The number of launches that were checked, in all processes."""
        return self._results.launches

    def __str__(self) -> str:
        return text.render(self.findings, self.gaps, self.launches, len(self._results.suppressed))

    def __repr__(self) -> str:
        summary = text.summary(
            self.findings, self.gaps, self.launches, len(self._results.suppressed)
        )
        return f"<Report: {summary}>"


def _key(finding: Finding) -> _Key:
    return lines_of(finding), finding.kind if finding.kind in SINGLE_ACCESS_KINDS else ""


def results_of(report: Report) -> Results:
    return report._results  # noqa: SLF001


def count_suppressed(report: Report) -> int:
    """Return how many pairs of lines were suppressed."""
    return len(results_of(report).suppressed)
