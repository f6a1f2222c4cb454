"""Patches libraries when the first check opens, and restores them when the last one closes."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from warpstore.checker.plugins import AddGap
from warpstore.import_hook import ImportWatcher
from warpstore.monkeypatch import swapped


class Patch(NamedTuple):
    owner: object  # a class or a module
    name: str
    wrap: Callable[[Any], object]  # takes the original, and returns its replacement


class Patcher:
    def __init__(self, adapters: Mapping[str, str]) -> None:
        """`adapters` maps a library's name to the module whose `patches()` apply to it."""
        self._adapters = adapters
        self._watcher = ImportWatcher(adapters, self._patch)
        self._lock = threading.Lock()
        self._checks: list[AddGap] = []
        self._undo = contextlib.ExitStack()
        self._patched: set[str] = set()
        os.register_at_fork(after_in_child=self._after_fork)

    @contextlib.contextmanager
    def during(self, add_gap: AddGap) -> Iterator[None]:
        with self._lock:
            self._checks.append(add_gap)
            if len(self._checks) == 1:
                self._undo.enter_context(self._watcher.installed())
        try:
            for library in self._adapters:
                if sys.modules.get(library) and library not in self._patched:
                    self._patch(library)
            yield
        finally:
            with self._lock:
                self._checks.remove(add_gap)
                if not self._checks:
                    self._undo.close()
                    self._patched = set()

    def _after_fork(self) -> None:
        """Replace the lock, which another thread may have held. A child joins checks at once."""
        self._lock = threading.Lock()

    def _patch(self, library: str) -> None:
        try:
            # Without the lock, since this waits for a thread that is importing the library.
            importlib.import_module(library)
            patches = importlib.import_module(self._adapters[library]).patches()
            with self._lock, contextlib.ExitStack() as made:
                if self._checks and library not in self._patched:
                    for owner, name, wrap in patches:
                        made.enter_context(swapped(owner, name, wrap(vars(owner)[name])))
                    self._undo.push(made.pop_all())
                    self._patched.add(library)
        except Exception as error:
            for add_gap in self._checks.copy():
                add_gap(f"launches by this {library} cannot be seen: {error!r}")
