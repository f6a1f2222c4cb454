"""Finds the open checks of this process's ancestors."""

import os

from warpstore.checker.processes import environment, procfs
from warpstore.checker.processes.journal import Address, Link


def join_ancestors() -> None:
    """Check this process's launches on behalf of any ancestors that have a check open.

    The environment names those ancestors, even in an orphan. Searching /proc also covers a process
    that is older than the check, or that was given its own environment.
    """
    ancestors = {Address(status.start_ticks, pid) for pid, status in procfs.ancestors()}
    named = {each for each in environment.owners() if each.pid != os.getpid()}
    links = [Link(each) for each in named]
    found = (Link(each) for each in ancestors - named if each.send())
    links += (each for each in found if each.read_checks() != b"[]")
    if links:
        # Most processes never get here, and need not import the checker.
        from warpstore.checker.processes import worker

        worker.join(links)
