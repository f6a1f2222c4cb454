"""How packages above the checker bring it more launches, without importing the rest of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

AddGap = Callable[[str], None]

# Each is entered for as long as a check is open, with the call that adds a gap to its report.
companions: list[Callable[[AddGap], AbstractContextManager[None]]] = []
