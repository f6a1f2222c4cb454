"""The driver calls on the path of every launch, bound with ctypes.

cuda-bindings makes Python objects for each handle and status, which doubles the cost of a launch.
"""

import ctypes
import functools
from typing import Any

_POINTER = ctypes.c_void_p


class RawDriver:
    """Each call returns a CUresult as an int. Handles are c_void_p, unless it takes integers."""

    def __init__(self) -> None:
        # What never waits for the GPU keeps the GIL.
        local, shared = ctypes.PyDLL("libcuda.so.1"), ctypes.CDLL("libcuda.so.1")
        self.push_context, self.pop_context = local.cuCtxPushCurrent_v2, local.cuCtxPopCurrent_v2
        self.exchange_capture_mode = local.cuThreadExchangeStreamCaptureMode
        self.launch = shared.cuLaunchKernelEx
        self.record_event = _taking_integers(shared.cuEventRecord, 2)
        self.query_event = _taking_integers(shared.cuEventQuery, 1)
        self.is_capturing = _taking_integers(local.cuStreamIsCapturing, 2)


@functools.cache
def raw_driver() -> RawDriver:
    return RawDriver()


def _taking_integers(function: Any, pointers: int) -> Any:
    function.argtypes = [_POINTER] * pointers
    return function
