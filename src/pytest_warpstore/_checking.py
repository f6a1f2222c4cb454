"""Runs each phase of a test under a check, so that the launches of its fixtures count too."""

import os
import sys
import unittest
from collections.abc import Generator
from typing import NoReturn

import pytest

from pytest_warpstore._outside import BackgroundCheck, describe, has_failed
from warpstore.checker.failures import first_line
from warpstore.checker.options import Options
from warpstore.checker.processes.coordinator import coordinator
from warpstore.checker.session import Check
from warpstore.errors import RaceError, UnsupportedInstructionError

_Phase = Generator[None, object, object]
_OPT_OUT = "no_warpstore_check"


class CheckPlugin:
    def __init__(self, *, strict: bool) -> None:
        self._options = Options(strict=strict)
        self._outside = BackgroundCheck(self._options)
        self._phase: Check | None = None
        self._has_launched = False

    def pytest_configure(self, config: pytest.Config) -> None:
        real_exit, pid = os._exit, os.getpid()

        def report_and_exit(status: int) -> NoReturn:
            try:
                if os.getpid() == pid:
                    status = status or self._report_before_exit(config)
            finally:
                real_exit(status)

        os._exit = report_and_exit

    def pytest_collectstart(self) -> None:
        """Start checking. Under xdist only workers collect, so the controller checks nothing."""
        self._outside.open()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> _Phase:
        if item.get_closest_marker(_OPT_OUT):  # here too, since a plugin may fork for the phases
            self._outside.close()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Phase:
        return (yield from self._checked(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Phase:
        return (yield from self._checked(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> _Phase:
        outcome = yield from self._checked(item)
        if nextitem is None:  # an xdist worker can report a failure only as a test's result
            self._report_outside(item)
        return outcome

    def pytest_unconfigure(self) -> None:
        self._outside.close_until_exit()

    def _report_outside(self, last: pytest.Item) -> None:
        __tracebackhide__ = True
        checks = self._outside.take()
        self._outside.open()
        if failed := [describe(each) for each in checks if has_failed(each)]:
            pytest.fail("\n".join(failed), pytrace=False)
        for check in checks:
            if self._has_launched or check.report.launches:
                for gap in check.tentative_gaps:
                    check.add_gap(gap)
                if check.report.findings or check.report.gaps:
                    last.warn(pytest.PytestWarning(describe(check)))

    def _report_before_exit(self, config: pytest.Config) -> bool:
        """Print the races that `os._exit` would hide, and return whether there are any."""
        coordinator.poll()
        failed = [each for each in (self._outside.check, self._phase) if each and has_failed(each)]
        if failed and (capture := config.pluginmanager.getplugin("capturemanager")):
            capture.suspend(in_=False)
        for check in failed:
            print(check.report, file=sys.stderr, flush=True)
        return bool(failed)

    def _checked(self, item: pytest.Item) -> _Phase:
        __tracebackhide__ = True
        if item.get_closest_marker(_OPT_OUT):
            self._outside.close()
            return (yield)
        self._outside.open()
        outcome = None
        skipped: BaseException | None = None
        check, has_run = Check(self._options, expects_launches=False), False
        self._phase = check
        try:
            with check as report:
                try:
                    outcome = yield
                except (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest) as skip:
                    skipped = skip  # deferred, or it would hide an earlier race
                except UnsupportedInstructionError as error:  # the kernel may be correct
                    reason = f"warpstore cannot run it: {first_line(error)}"
                    skipped = pytest.skip.Exception(reason, _use_item_location=True)
                    check.add_gap(str(skipped))
                has_run = True
        except Exception as error:
            is_verdict = check.failures or isinstance(error, RaceError)
            if not (has_run and is_verdict):
                raise
            raise pytest.fail.Exception(str(report), pytrace=False) from None
        finally:
            self._phase = None
            self._has_launched |= bool(check.report.launches)
        if report.findings:
            item.warn(pytest.PytestWarning(str(report)))
        if skipped is not None:
            raise skipped
        return outcome
