"""The pytest plugin's options.

pytest imports this in every run, so it is outside `warpstore`, whose import would load NumPy.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("warpstore")
    group.addoption(
        "--warpstore-check",
        action="store_true",
        help="Check every kernel launch for races, and fail the tests that have one.",
    )
    group.addoption(
        "--warpstore-check-strict",
        action="store_true",
        help="As --warpstore-check, and fail on the checker's warnings too.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_warpstore_check: leave this test's launches unchecked")
    strict = config.getoption("--warpstore-check-strict")
    if strict or config.getoption("--warpstore-check"):
        from pytest_warpstore._checking import CheckPlugin

        config.pluginmanager.register(CheckPlugin(strict=strict))
