"""The registry through which adapters add launches to a check, without importing the checker."""

from collections.abc import Callable
from contextlib import AbstractContextManager

AddGap = Callable[[str], None]

# Each plugin is called with a function that adds a gap to the report. The context manager that it
# returns stays entered while the check is open.
registered: list[Callable[[AddGap], AbstractContextManager[None]]] = []
