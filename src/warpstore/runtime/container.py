"""What kernels take as a small view: arrays, logs, skip lists and stores."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from warpstore.compiler.parameters import Parameter
    from warpstore.runtime.arguments import Arguments
    from warpstore.runtime.caller import Caller
    from warpstore.runtime.error_record import ErrorRecord
    from warpstore.runtime.queue import Queue
    from warpstore.runtime.resource import Resource

STARTED, VERIFIED = 0, 1  # in Verifiable.launch_counts


class Verifiable(Protocol):
    """A container on which a read can fail unknown to the kernel. See verification.py."""

    record: ErrorRecord
    launch_counts: memoryview

    @property
    def replays_need_verifying(self) -> bool:
        """False from `repair_for_replays` until the container's next launch."""

    def verify_reads(self) -> Exception | None:
        """Return an error if a read may have failed, in a launch or replay not yet verified."""

    def repair_for_replays(self) -> None:
        """After a failed read has been reported, make later replays notice their own."""

    def verify_freshness(self) -> Exception | None:
        """Return an error if launches that have just ended may have read outdated data."""


class Lease(NamedTuple):
    """A container's view, and what a launch that takes it holds until it has ended."""

    view: bytes
    resources: Sequence[Resource]
    records: Sequence[ErrorRecord]
    writes: bool
    holding: object = None  # the owners of any other memory that the view points to
    verifiable: Verifiable | None = None
    # Whether the view may change while a graph has it. See Resource.update_graphs.
    may_change: bool = False
    # Keeps the container from being saved as whole, if its launch may have stored a failed read.
    note_lost_writes: Callable[[], None] | None = None


def count_launch(leases: Sequence[Lease]) -> None:
    """Count a launch, view or graph that is about to use these leases. Their locks are held."""
    for each in leases:
        if verifiable := each.verifiable:
            verifiable.launch_counts[STARTED] += 1


class Container:
    """The base of a launch argument that gives a Lease. Only the runtime calls these methods."""

    # That of its resources, which a launch holds from taking the view until it is tracked.
    _lock: threading.RLock | None = None
    _has_prepare = _has_renew = False

    def __init_subclass__(cls) -> None:
        cls._has_prepare = cls._prepare is not Container._prepare
        cls._has_renew = cls._renew is not Container._renew

    def _prepare(self, queue: Queue) -> None:
        """Do any waiting. It is called before a launch takes the lock, and again after."""

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        """Return its view, or None if the parameter is no such view."""
        raise NotImplementedError

    def _renew(self, parameter: Parameter, caller: Caller) -> Lease | None:
        """Return the lease of an earlier launch, if it can be used again with nothing else to do.

        This stands for `_prepare`, `_lease` and `Resource.begin_launch`. The lock is held. The
        launch checks only the first record and resource of the lease, so check any others here.
        """
        return None


def prepare(container: Container, queue: Queue) -> None:
    """Prepare a container that is part of another."""
    container._prepare(queue)


def lease(container: Container, parameter: Parameter, arguments: Arguments) -> Lease:
    """Lease a container that is part of another, and is known to suit the parameter."""
    leased = container._lease(parameter, arguments)
    assert leased is not None
    return leased
