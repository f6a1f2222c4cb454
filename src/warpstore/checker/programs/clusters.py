"""CUDA's rules for the size of a kernel's thread block clusters."""

import math
from dataclasses import dataclass

from warpstore.backends.protocol import Dim3
from warpstore.errors import DeviceError
from warpstore.ptx import names, tree

_PORTABLE_BLOCKS, _MOST_BLOCKS = 8, 16
UNSET: Dim3 = (0, 0, 0)


@dataclass
class ClusterRules:
    """What a kernel declares about its clusters, and what the program has set since."""

    required: Dim3 = UNSET
    is_declared: bool = False  # `required` is from the source, and cannot be changed
    must_be_set: bool = False
    declared_limit: int = _MOST_BLOCKS
    allows_non_portable: bool = False

    @classmethod
    def of(cls, entry: tree.Function) -> "ClusterRules":
        rules = cls()
        for each in entry.directives:
            if each.name == "reqnctapercluster":
                x, y, z = (*map(int, each.arguments), 1, 1)[:3]
                rules.required, rules.is_declared = (x, y, z), True
            elif each.name == "maxclusterrank":
                rules.declared_limit = int(each.arguments[0])
            elif each.name == "blocksareclusters":
                raise DeviceError(
                    f"the kernel {names.readable(entry.name)} is declared with __block_size__, "
                    "which warpstore's stand-in for the CUDA runtime lacks"
                )
            rules.must_be_set |= each.name == "explicitcluster"
        return rules

    @property
    def most_blocks(self) -> int:
        device_limit = _MOST_BLOCKS if self.allows_non_portable else _PORTABLE_BLOCKS
        return min(self.declared_limit, device_limit)

    def resolve(self, asked: Dim3, grid: Dim3) -> Dim3 | None:
        """Return a launch's cluster, or None if it has none. ValueError if CUDA would refuse it."""
        cluster = self.required if asked == UNSET else asked
        if cluster == UNSET:
            if self.must_be_set:
                raise ValueError("this kernel needs cluster dimensions, and the launch has none")
            return None
        if self.required not in (UNSET, cluster):
            raise ValueError(f"this kernel needs clusters of {self.required}, not {cluster}")
        if not 0 < (blocks := math.prod(cluster)) <= self.most_blocks:
            hint = "; set cudaFuncAttributeNonPortableClusterSizeAllowed"
            hint *= self.most_blocks < blocks <= min(self.declared_limit, _MOST_BLOCKS)
            raise ValueError(
                f"its clusters have 1 to {self.most_blocks} blocks, not {blocks}{hint}"
            )
        if any(size % step for size, step in zip(grid, cluster, strict=True)):
            raise ValueError(f"the grid {grid} is not a multiple of the cluster {cluster}")
        return cluster
