"""How packages above the checker bring it more launches, without importing the rest of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warpstore.checker.session import Check

# Each is entered for as long as a check is open.
companions: list[Callable[["Check"], AbstractContextManager[None]]] = []
