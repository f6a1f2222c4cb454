"""A report as JSON. Keys may be added within a version, and never changed or removed."""

import dataclasses
import json

from warpstore.checker.report import Report, count_suppressed


def render(report: Report) -> str:
    document = {
        "version": 1,
        "complete": report.complete,
        "launches": report.launches,
        "suppressed": count_suppressed(report),
        "gaps": report.gaps,
        "findings": [dataclasses.asdict(each) | {"fix": each.fix} for each in report.findings],
    }
    return json.dumps(document, indent=2) + "\n"
