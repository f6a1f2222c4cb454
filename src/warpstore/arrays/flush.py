"""Flushing and closing arrays, and the errors that they raise. Callers hold the I/O lock."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from warpstore.arrays import lost_writes
from warpstore.arrays.handle import Handle
from warpstore.errors import KernelError
from warpstore.runtime.error_record import ErrorRecord

if TYPE_CHECKING:
    from warpstore.arrays.page_cache import PageCache

# A first failure may be an earlier kernel's error, and not the flush's own.
_FLUSHES_AT_CLOSE = 2
_LOSS = "The array is closed, and writes since its last flush may be lost."


def flush_arrays(cache: PageCache, handles: Iterable[Handle] | None = None) -> None:
    """Write back and sync these arrays, or all that are writable.

    It raises their launches' errors. It also raises if an earlier write is missing from a file.
    """
    cache.check_open()
    chosen = list(cache.writers if handles is None else handles)
    cache.wait_for_launches()
    try:
        cache.runtime.raise_errors(cache.records if handles is None else _records_of(chosen))
        cache.write_and_sync(chosen, admits_views=True)
    except Exception as error:
        with contextlib.suppress(KernelError):  # a GPU that has faulted answers nothing
            lost_writes.add_note(error, lost_writes.find(chosen))
        raise
    if lossy := lost_writes.find(chosen):
        raise lossy[0].lost_writes_error()
    for handle in chosen:
        handle.require_names()


def close_arrays(cache: PageCache, handles: Iterable[Handle]) -> None:
    """Flush and close arrays.

    They are closed even if it raises, unless the cause is Ctrl-C or an open view.
    """
    if not (closing := cache.handles.intersection(handles)):
        return
    try:
        with cache.exclusive_unless_faulted():
            for handle in closing:
                handle.begin_closing()
        flushed, failure = _flush_for_close(cache, closing)
        # raise_errors() may have finished a close of the whole cache that Ctrl-C cut short.
        cache.remove(closing & cache.handles, cache.exclusive_unless_faulted(), flushed=flushed)
    finally:
        for handle in closing:
            handle.is_closing = False
    if failure:
        try:
            raise failure
        finally:
            del failure  # or a cycle through its traceback would keep the callers' arrays open


def _flush_for_close(cache: PageCache, closing: set[Handle]) -> tuple[bool, Exception | None]:
    """Return whether the arrays were flushed, and the error that closing them must raise."""
    failure, flushed = None, False
    try:
        cache.runtime.raise_errors(_records_of(closing))
    except Exception as error:
        failure = error
    for tries_left in reversed(range(_FLUSHES_AT_CLOSE if cache.writes else 0)):
        try:
            cache.write_and_sync(closing & cache.writers)
        except Exception as error:
            if not tries_left:
                error.add_note(_LOSS)
            error.__cause__, failure = failure, error
        else:
            flushed = True
            break
    with contextlib.suppress(KernelError):  # as in flush_arrays
        writers = closing & cache.writers if cache.writes else set()
        lossy = lost_writes.find(writers)
        if failure:
            lost_writes.add_note(failure, lossy)
        elif lossy:
            failure = lossy[0].lost_writes_error()
        lost_writes.pass_on(writers, cache.writers - writers)
    try:
        return flushed, failure
    finally:
        del failure  # as in close_arrays


def _records_of(handles: Iterable[Handle]) -> list[ErrorRecord]:
    return [each.paged.record for each in handles]
