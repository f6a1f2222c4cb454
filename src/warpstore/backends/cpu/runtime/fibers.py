"""Each thread runs on a fiber: a stack that it acquires when it starts and releases on exit.

A thread that exits passes its fiber to the next thread if that has not started, so a kernel that
never blocks runs a whole warp with no context switch.
"""

from warpstore.backends.cpu.runtime.async_queue import PRODUCTS, wait_group
from warpstore.backends.cpu.runtime.collectives import remove_exited
from warpstore.backends.cpu.runtime.primitives import call, resume_fiber, start_fiber
from warpstore.backends.cpu.runtime.run_queue import next_scheduled, put, take_last
from warpstore.backends.cpu.runtime.state import Thread

# How many backward branches and calls a thread makes before it must yield.
FUEL = 256


def switch(old: Thread, new: Thread) -> None:
    """Switch to the thread `new`, starting it on a free stack if it has not run yet."""
    machine = old.machine
    if new.stack:
        resume_fiber(old, new)
        return
    if machine.free_stacks.count:
        new.stack = take_last(machine.free_stacks)
    else:
        new.stack = machine.next_stack
        machine.next_stack += machine.stack_stride
    new.stack_pointer = new.stack
    start_fiber(old, new, _run_threads)


def suspend(thread: Thread) -> None:
    """Yield to other threads. The caller must have put the thread in a set that gets woken."""
    machine = thread.machine
    machine.epoch += thread.progressed
    thread.progressed = 0
    switch(thread, next_scheduled(machine, thread.warp))


def exit_thread(thread: Thread) -> None:
    """End a thread from inside a call. Its frames are abandoned along with its fiber."""
    machine = thread.machine
    if machine.is_extended:
        wait_group(thread, PRODUCTS, -1)
    _retire(thread)
    put(machine.free_stacks, thread.stack)
    thread.stack = thread.call_site = 0
    resume_fiber(thread, machine.host)


def _retire(thread: Thread) -> None:
    thread.machine.epoch += 1
    remove_exited(thread)


def _run_threads(thread: Thread) -> None:
    machine = thread.machine
    while True:
        thread.fuel = FUEL
        thread.site = thread.last_address = 0
        call(machine.entry, thread)
        _retire(thread)
        stack = thread.stack
        thread.stack = 0
        next_thread = next_scheduled(machine, thread.warp)
        if next_thread.stack:
            put(machine.free_stacks, stack)
            resume_fiber(thread, next_thread)
        next_thread.stack = stack
        thread = next_thread
