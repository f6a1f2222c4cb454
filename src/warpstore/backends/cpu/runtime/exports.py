"""The functions that the host and kernels call, by the part of the runtime that has them.

A part is compiled only once a kernel needs it. A kernel that needs any but the core also gets the
memory for asynchronous operations and matrices.
"""

from collections.abc import Callable
from typing import Any

from warpstore.backends.cpu.runtime import (
    addressing,
    async_queue,
    copies,
    fibers,
    matrices,
    mbarriers,
    run_queue,
    scheduler,
    services,
    tensor_copies,
    wgmma,
)

CORE = "core"
_Functions = list[Callable[..., Any]]
PARTS: dict[str, _Functions] = {
    CORE: [
        scheduler.run,
        run_queue.stop,
        fibers.exit_thread,
        addressing.resolve,
        async_queue.complete_all,
        mbarriers.update_mbarrier,
        services.preemption_point,
        services.sleep,
        services.refuel,
        services.join_collective,
        services.barrier,
        services.active_mask,
        services.call_host,
        services.read_clock,
        services.read_timer,
    ],
    "copies": [
        async_queue.commit_group,
        async_queue.wait_group,
        async_queue.wait_for_reads,
        copies.copy_async,
        copies.arrive_after_copies,
        copies.store_bulk,
        copies.load_bulk,
        copies.store_async,
    ],
    "tensor copies": [
        services.gather_warp,
        tensor_copies.load_tensor,
        tensor_copies.store_tensor,
        tensor_copies.replace_field,
    ],
    "matrices": [
        matrices.multiply_fragments,
        matrices.multiply_by_element,
        matrices.transfer_fragment,
        matrices.transfer_rows,
        matrices.rearrange,
        wgmma.multiply_async,
        wgmma.commit_products,
        wgmma.wait_for_products,
    ],
    "clusters": _Functions([services.arrive_at_cluster, services.wait_for_cluster]),
}


def extensions_with(function: Callable[..., Any]) -> list[str]:
    """Return the part that has a function, or none if that is the core."""
    return [name for name, functions in PARTS.items() if function in functions and name != CORE]
