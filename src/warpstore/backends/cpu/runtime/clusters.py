"""A cluster's barrier and its lifetime. A thread that has exited counts as having arrived."""

from warpstore.backends.cpu.runtime.primitives import outlined
from warpstore.backends.cpu.runtime.run_queue import put, wake
from warpstore.backends.cpu.runtime.state import Cluster, Machine, Thread


def release_if_complete(machine: Machine, cluster: Cluster) -> None:
    if cluster.arrivals and cluster.arrivals == cluster.live_threads:
        _end_phase(machine, cluster)


@outlined
def _end_phase(machine: Machine, cluster: Cluster) -> None:
    cluster.arrivals = 0
    cluster.phase += 1
    warps = cluster.blocks[0].warps
    for index in range(machine.cluster_blocks * machine.block_warps):
        warp = warps[index]
        if warp.at_cluster_barrier:
            wake(machine, warp, warp.at_cluster_barrier)
            warp.at_cluster_barrier = 0


def leave_barrier(thread: Thread) -> None:
    """Stop counting a thread that has exited."""
    cluster = thread.block.cluster
    cluster.live_threads -= 1
    cluster.arrivals -= thread.cluster_phase > cluster.phase
    thread.cluster_phase = 0
    release_if_complete(thread.machine, cluster)


def release(machine: Machine, cluster: Cluster) -> None:
    """Drop one user of the cluster. After the last, another cluster can take its place."""
    cluster.users -= 1
    if not cluster.users:
        machine.resident -= machine.cluster_blocks
        put(machine.free_clusters, cluster.index)
