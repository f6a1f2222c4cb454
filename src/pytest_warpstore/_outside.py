"""Checks the launches outside any test: in collection, in lingering children and in exit hooks."""

import atexit
import os
import sys
import threading

from warpstore.checker.options import Options
from warpstore.checker.session import Check
from warpstore.runtime import exit_status


class _WaitingCheck(Check):
    sleep_seconds = 5.0


class BackgroundCheck:
    def __init__(self, options: Options) -> None:
        self._options = options._replace(raises=False)
        self._pid = os.getpid()
        self.check: Check | None = None
        self._ended: list[Check] = []
        atexit.register(self._report_at_exit)  # so it runs after the hooks that tests register

    def open(self) -> None:
        if self.check is None:
            check = _WaitingCheck(self._options, expects_launches=False)
            check.__enter__()
            self.check = check

    def close(self) -> None:
        if check := self.check:
            self.check = None
            check.__exit__(None, None, None)
            self._ended.append(check)

    def close_until_exit(self) -> None:
        """Close the check until Python's exit begins, so a caller of `pytest.main` is unchecked."""
        self.close()
        threading._register_atexit(self.open)  # type: ignore[attr-defined]  # noqa: SLF001

    def take(self) -> list[Check]:
        """Close the check, and return the closed checks that have not been reported yet."""
        self.close()
        ended, self._ended = self._ended, []
        return ended

    def _report_at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        for check in self.take():
            if check.report.findings or check.failures:
                print(describe(check), file=sys.stderr, flush=True)
            if has_failed(check):
                exit_status.fail()


def has_failed(check: Check) -> bool:
    return check.failed or bool(check.failures)


def describe(check: Check) -> str:
    return f"outside any test:\n{check.report}"
