"""Adapters that send the launches of Numba, CuPy and Triton to an open check."""

from warpstore.checker import plugins
from warpstore.checker.adapters.patcher import Patcher

# Each adapter is imported only once its library has been.
_ADAPTERS = {
    "numba.cuda": f"{__name__}.numba_launches",
    "cupy": f"{__name__}.cupy_launches",
    "cupyx.jit._interface": f"{__name__}.cupy_jit",
    "triton": f"{__name__}.triton_launches",
    "triton.runtime.interpreter": f"{__name__}.triton_interpreter",
}

plugins.registered.append(Patcher(_ADAPTERS).during)
