"""The packages of the `bench` extra that each benchmark needs."""

from collections.abc import Iterable

from warpstore.bench import peers
from warpstore.extras import require
from warpstore.runtime.device import Device

_ON_ANY_DEVICE = {
    "calls": ["torch", "numba_cuda"],
    "feed": ["torch"],
    "store": ["rocksdict", "lmdb"],
    "jit": ["numba_cuda"],
    "loader": ["torch"],
    "cpu": ["torch", "triton"],
}
_WITH_TORCH_ON_A_GPU = ("calls", "feed", "array", "skiplist", "loader")


def require_for(names: Iterable[str], device: Device) -> None:
    """Raise if a package is missing. Call it before the first benchmark, to fail early."""
    for name in names:
        for package in _ON_ANY_DEVICE.get(name, ()):
            require(package, "bench", f"the {name} benchmark")
        if device.name != "cpu" and name == "calls":
            require("cupy", "bench", "the calls benchmark")
        if device.name != "cpu" and name in _WITH_TORCH_ON_A_GPU:
            peers.import_torch()
