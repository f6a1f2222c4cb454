"""Finds whether a kernel uses thread block clusters, which the checker does not model."""

import math

from warpstore.backends.protocol import Launch
from warpstore.checker.analysis.flow import Flow


class ClusterUse:
    def __init__(self, flow: Flow) -> None:
        self._is_declared = any("cluster" in each.name for each in flow.functions[0].directives)
        # These order accesses, or hide their addresses, even in a cluster of one block.
        self._always_matters = any(
            each.opcode == "mapa" or (each.opcode == "barrier" and "cluster" in each.modifiers)
            for each in flow.code
        )
        self._names_clusters = any(
            modifier.endswith("cluster") for each in flow.code for modifier in each.modifiers
        )

    def has_peers(self, launch: Launch) -> bool:
        """Return whether a cluster of this launch may have more than one block."""
        return math.prod(launch.cluster) > 1 if launch.cluster else self._is_declared

    def can_synchronize(self, launch: Launch) -> bool:
        """Return whether accesses may be ordered in ways that the checker would take for races."""
        return self._always_matters or (self._names_clusters and self.has_peers(launch))
