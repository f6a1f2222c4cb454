"""Code that is loaded on a GPU. Unloading it may wait for every kernel, so that is put off."""

import contextlib
import weakref
from collections import deque
from typing import Any

from cuda.bindings import driver as cu

from warpstore.backends.cuda.capture import is_capture_under_way
from warpstore.backends.cuda.driver import Context, call

MOST_UNUSED = 256


class Library:
    """A module, which stays loaded for as long as this object lives."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Libraries:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._unused = deque[Any]()

    def load(self, code: bytes) -> Library:
        if len(self._unused) >= MOST_UNUSED and not is_capture_under_way(self._context):
            self.synchronize_and_unload()
        with self._context:
            library = Library(call(cu.cuLibraryLoadData, code, [], [], 0, [], [], 0))
        weakref.finalize(library, self._unused.append, library.handle).atexit = False
        return library

    def synchronize_and_unload(self) -> None:
        """Wait for the GPU, and unload the libraries that were unused before the wait."""
        handles = []
        with contextlib.suppress(IndexError):
            while True:
                handles.append(self._unused.popleft())
        with self._context:
            call(cu.cuCtxSynchronize)
            for handle in handles:
                call(cu.cuLibraryUnload, handle)
