"""Brings the launches of Numba, CuPy and Triton to the race checker, while a check is open."""

from warpstore.checker.adapters.patcher import Patcher
from warpstore.checker.plugins import companions

# Each adapter is imported only once its library has been.
_ADAPTERS = {
    "numba.cuda": f"{__name__}.numba_launches",
    "cupy": f"{__name__}.cupy_launches",
    "cupyx.jit._interface": f"{__name__}.cupy_jit",
    "triton": f"{__name__}.triton_launches",
    "triton.runtime.interpreter": f"{__name__}.triton_interpreter",
}

companions.append(Patcher(_ADAPTERS).during)
