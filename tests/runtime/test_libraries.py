"""When a GPU's code is unloaded, against a driver that only keeps a record."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest

from warpstore.backends.cuda import libraries


@pytest.fixture
def driver(monkeypatch):
    handles, calls = itertools.count(), []
    fake = SimpleNamespace(
        calls=calls,
        cuLibraryLoadData=lambda *_: (0, next(handles)),
        cuCtxSynchronize=lambda: calls.append("wait") or (0,),
        cuLibraryUnload=lambda handle: calls.append(handle) or (0,),
    )
    monkeypatch.setattr(libraries, "cu", fake)
    monkeypatch.setattr(libraries, "is_capture_under_way", lambda context: False)
    return fake


@pytest.fixture
def loaded(driver):
    return libraries.Libraries(contextlib.nullcontext())


def test_unused_code_goes_once_after_a_wait(driver, loaded):
    kept = [loaded.load(b"") for _ in range(3)]
    del kept[1]
    assert driver.calls == []
    loaded.synchronize_and_unload()
    loaded.synchronize_and_unload()
    assert driver.calls == ["wait", 1, "wait"]


def test_code_that_is_dropped_during_the_wait_stays_until_the_next(driver, loaded):
    kept = [loaded.load(b"")]
    driver.cuCtxSynchronize = lambda: kept.clear() or (0,)
    loaded.synchronize_and_unload()
    assert driver.calls == []
    loaded.synchronize_and_unload()
    assert driver.calls == [0]


def test_a_program_that_never_waits_keeps_only_so_much(driver, loaded):
    for _ in range(libraries.MOST_UNUSED + 10):
        loaded.load(b"")
    assert driver.calls == ["wait", *range(libraries.MOST_UNUSED)]
