"""The driver calls on the path of every launch, bound with ctypes.

cuda-bindings makes Python objects for each handle and status, which doubles the cost of a launch.
"""

import ctypes
import functools
from typing import Any

_POINTER = ctypes.c_void_p


class RawDriver:
    """Each call returns a CUresult as an int."""

    def __init__(self) -> None:
        # What touches only the thread's own state cannot block, so it keeps the GIL.
        local, shared = ctypes.PyDLL("libcuda.so.1"), ctypes.CDLL("libcuda.so.1")
        self.push_context = _bind(local.cuCtxPushCurrent_v2, 1)
        self.pop_context = _bind(local.cuCtxPopCurrent_v2, 1)
        self.exchange_capture_mode = _bind(local.cuThreadExchangeStreamCaptureMode, 1)
        self.launch = _bind(shared.cuLaunchKernelEx, 4)
        self.record_event = _bind(shared.cuEventRecord, 2)
        self.query_event = _bind(shared.cuEventQuery, 1)
        self.is_capturing = _bind(shared.cuStreamIsCapturing, 2)


@functools.cache
def raw_driver() -> RawDriver:
    return RawDriver()


def _bind(function: Any, pointers: int) -> Any:
    function.argtypes = [_POINTER] * pointers
    return function
