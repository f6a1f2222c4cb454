"""The driver calls on the path of every launch, bound with ctypes.

cuda-bindings makes Python objects for each handle and status, which doubles the cost of a launch.
"""

import ctypes
import functools


class RawDriver:
    """Each call takes handles as c_void_p, and returns a CUresult as an int."""

    def __init__(self) -> None:
        # What never waits for the GPU keeps the GIL.
        local, shared = ctypes.PyDLL("libcuda.so.1"), ctypes.CDLL("libcuda.so.1")
        self.push_context, self.pop_context = local.cuCtxPushCurrent_v2, local.cuCtxPopCurrent_v2
        self.exchange_capture_mode = local.cuThreadExchangeStreamCaptureMode
        self.is_capturing, self.launch = local.cuStreamIsCapturing, shared.cuLaunchKernelEx
        self.record_event, self.query_event = shared.cuEventRecord, shared.cuEventQuery
        self.count_clusters = shared.cuOccupancyMaxActiveClusters


@functools.cache
def raw_driver() -> RawDriver:
    return RawDriver()
