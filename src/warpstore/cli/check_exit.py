"""Prints and saves the results of `warpstore check`, and ends its process."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from warpstore.checker import report_json
from warpstore.checker.options import Options
from warpstore.checker.supervision import UNCHECKED, Supervisor
from warpstore.checker.text import printable
from warpstore.cli.check_arguments import SOURCE_SUFFIXES

_UNWINDING_SECONDS = 3.0


class Finalizer:
    """Ends a run. With a kernel stuck on a GPU, cleanup may block for ever, so a timer ends it."""

    def __init__(self, options: Options, json: Path | None, *, allow_incomplete: bool) -> None:
        self.supervisor = Supervisor(options, self.log, self._start_timer)
        self.temporaries = ExitStack()
        self._allow_incomplete = allow_incomplete
        # Opened before the run, so that a bad path fails early and a killed run leaves no stale
        # report.
        self._json = None if json is None else json.open("w", encoding="utf-8")
        self._stderr = sys.stderr
        self._stuck = False
        self._finishing = threading.Lock()

    def log(self, message: str) -> None:
        self._print(f"warpstore: {message}")

    def finish(self) -> NoReturn:
        with self._finishing, self.temporaries:
            status = self.supervisor.status(allow_incomplete=self._allow_incomplete)
            if not self._save():
                status = status or UNCHECKED
            self._print(str(self.supervisor.report))
            if self._stuck:
                self.temporaries.close()
                with suppress(OSError, ValueError):
                    sys.stdout.flush()
                os._exit(status)
        sys.exit(status)

    def _save(self) -> bool:
        if self._json is not None:
            try:
                with self._json:
                    self._json.write(report_json.render(self.supervisor.report))
            except OSError as error:
                self.log(f"cannot write {self._json.name}: {error.strerror}")
                return False
        return True

    def _print(self, text: str) -> None:
        # A closed pipe or terminal must not lose the JSON or the exit status.
        with suppress(OSError, ValueError):
            print(*map(printable, text.split("\n")), sep="\n", file=self._stderr, flush=True)

    def _start_timer(self) -> None:
        self._stuck = True
        timer = threading.Timer(_UNWINDING_SECONDS, self.finish)
        timer.daemon = True
        timer.start()


def refuse_to_overwrite(json: Path, inputs: Sequence[Path]) -> None:
    is_input = json.exists() and any(json.samefile(each) for each in inputs)
    if is_input or json.suffix in (*SOURCE_SUFFIXES, ".cuh", ".h", ".py"):
        raise ValueError(f"--json would overwrite {json}; name a file such as races.json")
