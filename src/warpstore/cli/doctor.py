"""`warpstore doctor`."""

import typer

from warpstore.cli.options import DeviceName
from warpstore.cli.terminal import FAILURE, show


def doctor(device: DeviceName = None) -> None:
    """Check the GPU, driver, compiler and file system.

    Suggests a fix for each problem. The exit status is 1 if kernels cannot run.
    """
    from warpstore.runtime.diagnosis import diagnose

    findings = diagnose(device)
    rows = []
    for finding in findings:
        rows.append((finding.subject, finding.found))
        if finding.advice:
            rows.append(("", f"-> {finding.advice}"))
    show(rows)
    if any(finding.fatal for finding in findings):
        raise typer.Exit(FAILURE)
