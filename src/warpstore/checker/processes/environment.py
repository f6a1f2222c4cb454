"""The environment variables that make a new Python process join a check at startup."""

import contextlib
import os
from pathlib import Path

from warpstore.checker.processes.journal import Address

# startup/sitecustomize.py and warpstore/__init__.py read it too.
_OWNERS = "WARPSTORE_CHECK"
_STARTUP = str(Path(__file__).with_name("startup"))

Change = tuple[str, str, bool]  # a variable, our entry in it, and whether it was unset


def owners() -> set[Address]:
    """Return the processes that had checks open when this one was started."""
    found = set()
    for each in os.environ.get(_OWNERS, "").split(os.pathsep):
        with contextlib.suppress(ValueError, TypeError):
            found.add(Address.parse(each))
    return found


def export(owner: Address) -> list[Change]:
    """Set the variables, and return what `undo` needs."""
    changes = []
    for variable, entry in ((_OWNERS, str(owner)), ("PYTHONPATH", _STARTUP)):
        before = os.environ.get(variable)
        os.environ[variable] = f"{entry}{os.pathsep}{before}" if before else entry
        changes.append((variable, entry, before is None))
    return changes


def undo(changes: list[Change]) -> None:
    """Remove only the exported entries, since the program may have changed the rest."""
    for variable, entry, was_unset in changes:
        entries = os.environ.get(variable, "").split(os.pathsep)
        if entry in entries:
            entries.remove(entry)
            if entries or not was_unset:
                os.environ[variable] = os.pathsep.join(entries)
            else:
                del os.environ[variable]
