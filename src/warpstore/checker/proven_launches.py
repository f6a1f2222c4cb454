"""Remembers the launches that were proven clean, wherever their arrays lay.

Such a launch stays inside its arrays. So its proof holds for any others of the same sizes, as long
as they do not overlap.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from warpstore.checker.memory import shadows
from warpstore.checker.settings import Settings
from warpstore.runtime.observer import Request

if TYPE_CHECKING:
    from warpstore.checker.analysis.program import Program
    from warpstore.checker.analysis.provenance import Root
    from warpstore.runtime.loaded_kernel import LoadedKernel

MAX_PER_KERNEL = 256

_proven: weakref.WeakKeyDictionary[LoadedKernel, set[Hashable]] = weakref.WeakKeyDictionary()


def add(request: Request, settings: Settings, program: Program, pointers: Iterable[Root]) -> None:
    """Remember a launch, unless its proof may rest on an address.

    It may if one of its `pointers` is no variable or array, or if the kernel loads a part of one.
    """
    views = request.reach.views
    arrays = {(position, 0) for position in views}
    if (
        all(isinstance(each, str) or each in arrays for each in pointers)
        and all(each.nbytes for each in views.values())
        and program.narrow_parameters.isdisjoint(views)
        and (key := _without_addresses(request, settings))
    ):
        known = _proven.setdefault(request.kernel, set())
        if len(known) >= MAX_PER_KERNEL:
            known.clear()
        known.add(key)


def includes(request: Request, settings: Settings) -> bool:
    """Return whether a launch can run unchanged, with no wait.

    None can under a timeout, or while fresh memory is being watched.
    """
    if (known := _proven.get(request.kernel)) and not (settings.timeout or shadows.is_watching()):
        return _without_addresses(request, settings) in known
    return False


def _without_addresses(request: Request, settings: Settings) -> Hashable:
    """Return all of a launch but where its arrays lie, or None if some overlap."""
    launch, views = request.launch, request.reach.views
    end = 0
    for address, nbytes, _ in sorted([*views.values(), *request.kernel.variables.spans.values()]):
        if address < end:
            return None
        end = address + nbytes
    parameters: list[Hashable] = [*launch.parameters]
    for position, (address, nbytes, _) in views.items():
        packed = launch.parameters[position]
        parameters[position] = int.from_bytes(packed[:8], "little") - address, nbytes, packed[8:]
    shape = launch.grid, launch.block, launch.cluster, launch.shared
    return *shape, request.private_shared, settings, *parameters
