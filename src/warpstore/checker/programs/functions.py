"""Handles a program's calls about its kernels' attributes and occupancy."""

import math

from warpstore.backends.cuda.function import CudaFunction
from warpstore.backends.protocol import Dim3, Launch
from warpstore.checker.programs.calls import Handler, Int32, RefusedError, Status, handles, require
from warpstore.checker.programs.channel import Channel
from warpstore.checker.programs.clusters import UNSET, ClusterRules
from warpstore.checker.programs.launch_config import LaunchConfig
from warpstore.checker.programs.modules import Modules, ptx_architecture
from warpstore.checker.programs.properties import Properties

# Upper bounds for a checked kernel. Occupancy is always computed as if the kernel were checked.
_CHECKED_REGISTERS = 64
_CHECKED_THREAD_BYTES, _CHECKED_BLOCK_BYTES = 40, 1024
_WARP_SIZE = 32
# Values of cudaFuncAttribute.
_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTER = 8, 14
_REQUIRED_CLUSTER = 11, 12, 13


class Functions(Handler):
    def __init__(self, channel: Channel, modules: Modules, properties: Properties) -> None:
        super().__init__(channel)
        self._modules, self._attribute = modules, properties.attribute
        self._allowed_shared: dict[int, int] = {}

    def max_shared(self, stub: int) -> int:
        """Return the dynamic shared memory that a launch of the kernel may ask for."""
        static = self._modules.kernel(stub).function.static_shared
        default = self._attribute("MaxSharedMemoryPerBlock") - static
        return self._allowed_shared.get(stub, max(default, 0))

    def cluster(self, stub: int, config: LaunchConfig) -> Dim3 | None:
        """Return a launch's cluster, if it has one. ValueError if it cannot be launched."""
        cluster = self._modules.cluster_rules(stub).resolve(config.cluster, config.grid)
        if cluster is None or self._attribute("ClusterLaunch"):
            return cluster
        if math.prod(cluster) > 1:
            raise ValueError("this GPU has no clusters")
        return None

    @handles("cudaFuncSetAttribute")
    def set_attribute(self, stub: int, attribute: Int32, value: Int32) -> None:
        static = self._modules.kernel(stub).function.static_shared
        rules = self._modules.cluster_rules(stub)
        if attribute == _MAX_DYNAMIC_SHARED:
            require(0 <= value <= self._attribute("MaxSharedMemoryPerBlockOptin") - static)
            self._allowed_shared[stub] = value
        elif attribute == _NON_PORTABLE_CLUSTER:
            rules.allows_non_portable = bool(value)
        elif attribute in _REQUIRED_CLUSTER:
            require(not rules.is_declared, Status.NOT_PERMITTED)
            require(value >= 0)
            sizes = zip(_REQUIRED_CLUSTER, rules.required, strict=True)
            x, y, z = (value if each == attribute else size for each, size in sizes)
            rules.required = x, y, z

    @handles("describeKernel")
    def describe(self, result: int, stub: int) -> None:
        kernel, rules = self._modules.kernel(stub), self._modules.cluster_rules(stub)
        function, backend = kernel.function, kernel.runtime.backend
        sizes = function.most_threads, function.static_shared, self.max_shared(stub)
        versions = ptx_architecture(kernel), backend.architecture
        clusters = *rules.required, rules.must_be_set, rules.allows_non_portable
        self._write_result(result, "11Q", *sizes, _CHECKED_REGISTERS, *versions, *clusters)

    @handles(
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor",
        "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    )
    def occupancy(self, result: int, stub: int, threads: Int32, shared: int) -> None:
        self._write_result(result, "i", self._blocks_per_multiprocessor(stub, threads, shared))

    @handles("cudaOccupancyAvailableDynamicSMemPerBlock")
    def available_shared(self, result: int, stub: int, blocks: Int32, threads: Int32) -> None:
        require(blocks > 0 and threads > 0)
        share = self._attribute("MaxSharedMemoryPerMultiprocessor") // blocks
        available = min(share - self._overhead(stub, threads), self.max_shared(stub))
        self._write_result(result, "Q", max(available, 0))

    @handles("maxActiveClusters")
    def active_clusters(self, result: int, stub: int, flat_config: int) -> None:
        config = LaunchConfig.read(self._channel, flat_config)
        try:
            cluster = self.cluster(stub, config)
        except ValueError:
            raise RefusedError(Status.INVALID_CLUSTER_SIZE) from None
        if cluster is None:
            raise RefusedError(Status.INVALID_CLUSTER_SIZE)
        self._write_result(result, "i", self._resident_clusters(stub, config, cluster))

    @handles("maxPotentialClusterSize")
    def largest_cluster(self, result: int, stub: int, flat_config: int) -> None:
        config = LaunchConfig.read(self._channel, flat_config)
        fitting = (
            math.prod(each)
            for each in _candidates(self._modules.cluster_rules(stub))
            if self._attribute("ClusterLaunch") and self._resident_clusters(stub, config, each)
        )
        self._write_result(result, "i", next(fitting, 0))

    def _resident_clusters(self, stub: int, config: LaunchConfig, cluster: Dim3) -> int:
        function, threads = self._modules.kernel(stub).function, math.prod(config.block)
        if not (blocks := self._blocks_per_multiprocessor(stub, threads, config.shared)):
            return 0
        if isinstance(function, CudaFunction):
            one = Launch(cluster, config.block, (), config.shared, cluster=cluster)
            resident = function.resident_clusters(one)
        else:
            resident = function.resident_blocks(threads, config.shared) // math.prod(cluster)
        when_checked = blocks * self._attribute("MultiProcessorCount") // math.prod(cluster)
        return min(resident, max(when_checked, 1))

    def _blocks_per_multiprocessor(self, stub: int, threads: int, shared: int) -> int:
        require(threads > 0)
        function = self._modules.kernel(stub).function
        if threads > function.most_threads or shared > self.max_shared(stub):
            return 0
        resident = function.resident_blocks(threads, shared)
        room = self._attribute("MaxSharedMemoryPerMultiprocessor")
        whole_warps = threads + -threads % _WARP_SIZE
        when_checked = min(
            self._attribute("MaxThreadsPerMultiProcessor") // whole_warps,
            room // (shared + self._overhead(stub, whole_warps)),
        )
        return min(resident // self._attribute("MultiProcessorCount"), max(when_checked, 1))

    def _overhead(self, stub: int, threads: int) -> int:
        """Return the shared memory that a checked block needs beyond what its launch asks for."""
        static = self._modules.kernel(stub).function.static_shared
        reserved = self._attribute("ReservedSharedMemoryPerBlock")
        return static + reserved + _CHECKED_BLOCK_BYTES + threads * _CHECKED_THREAD_BYTES


def _candidates(rules: ClusterRules) -> list[Dim3]:
    """Return a cluster of each size that the kernel may have, from the largest."""
    if rules.required == UNSET:
        return [(blocks, 1, 1) for blocks in range(rules.most_blocks, 0, -1)]
    return [rules.required] * (0 < math.prod(rules.required) <= rules.most_blocks)
