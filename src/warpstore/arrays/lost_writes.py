"""Finding and reporting writes that an error stopped before they reached the cache.

Kernels set a volume's flag, in include/warpstore/pages.cuh. Callers hold the cache's I/O lock.
"""

from collections.abc import Collection, Iterable, Sequence

from warpstore.arrays.handle import Handle, volumes_under
from warpstore.arrays.paged_file import PagedFile, PageState
from warpstore.errors import LostWritesError


def find(handles: Iterable[Handle]) -> list[PagedFile]:
    """List the volumes over their bytes that have lost writes."""
    return [each for each in volumes_under(handles) if each.writers and each.has_lost_writes]


def add_note(error: Exception, lossy: Sequence[PagedFile]) -> None:
    """Note on an error that writes were lost too, if any were."""
    if lossy and not isinstance(error, LostWritesError):
        error.add_note(str(lossy[0].lost_writes_error()))


def pass_on(closing: Collection[Handle], staying: Iterable[Handle]) -> None:
    """Pass the losses of closing writers to the writers that stay open over the same bytes."""
    remaining = {each.paged for each in staying}
    for paged in {each.paged for each in closing} - remaining:
        others = paged.overlaps & remaining
        if others and (paged.page_state is PageState.DIRTY or paged.has_lost_writes):
            for other in others:
                other.has_lost_writes = True
