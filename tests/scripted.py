"""Launches with made-up results, for a program under a check. They need no device or compiler."""

import contextlib
import sys
import types

from warpstore import checker
from warpstore.backends.protocol import Launch
from warpstore.checker.findings import Access, Finding
from warpstore.runtime import observer
from warpstore.runtime.caller import Caller

seen = []
_results = []
_RUNTIME = types.SimpleNamespace(
    backend=types.SimpleNamespace(name="cpu"),
    errors=types.SimpleNamespace(local=types.SimpleNamespace(caller=Caller(0)), unseen=[]),
    has_raised_fatal_error=False,
    reap=lambda: None,
)


def launch(*severities, name="k", line=1, gaps=(), error=None, seed=0, during=lambda: None):
    """Make a launch that has a finding of each severity, or gaps, or fails."""
    access = Access("/project/a.cu", line, "x = 1;", "write", (1, 0, 0), (2, 3, 0), ())
    findings = [
        Finding("unsynchronized", each, "global", 1, (access, access), name, "out", 8, 0)
        for each in severities
    ]
    kernel = type("Kernel", (), {"name": name, "runtime": _RUNTIME})()
    request = observer.Request(
        kernel, Launch((1, 1, 1), (1, 1, 1), [], seed=seed), [], lambda: None
    )
    _results[:] = findings, gaps, error
    with observer.intercept(request) or contextlib.nullcontext():
        during()


def race():
    launch("error")


@contextlib.contextmanager
def _checked_launch(request, settings, on_result, repeats, suppress):
    seen.append((request.launch.seed, settings))
    findings, gaps, error = _results
    yield lambda: None
    on_result(findings, gaps)
    if error:
        raise error


checker.engine = types.SimpleNamespace(checked_launch=_checked_launch)
assert "warpstore.checker.engine" not in sys.modules, "import this only in a process of its own"
