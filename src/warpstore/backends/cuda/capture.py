"""Stream capture: whether a CUDA graph is being recorded, and how long that graph lives."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import Context, OneInt, call, failure
from warpstore.backends.protocol import DEFAULT_STREAM, Stream
from warpstore.errors import DeviceError

_IMPLICIT = int(cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
_SEMAPHORE_BYTES = 32
_NO_DESTRUCTOR_SYNC = 1
_MOST_POOLED_STREAMS = 256


def is_capturing(context: Context, stream: Stream) -> bool:
    query, handle, state = context.raw.is_capturing, ctypes.c_void_p(stream), OneInt()
    if query(handle, state):  # the default stream needs a current context
        with context:
            status = query(handle, state)
        if status == _IMPLICIT:
            raise DeviceError(
                "a CUDA graph is being captured, and work on the default stream would invalidate "
                "it; pass the capturing stream as stream="
            )
        if status:
            raise failure(status, "cuStreamIsCapturing")
    return bool(state[0])


def capture_query(context: Context, stream: Stream) -> Callable[[], bool]:
    query, handle, state = context.raw.is_capturing, ctypes.c_void_p(stream), OneInt()

    def ask() -> bool:
        return is_capturing(context, stream) if query(handle, state) else state[0] != 0

    return ask


def is_capture_under_way(context: Context) -> bool:
    """Say whether any stream that can be found is capturing. The driver has no such query.

    Found are all blocking streams, all of PyTorch's, and this thread's current CuPy stream.
    """
    state = OneInt()
    with context:
        query = context.raw.is_capturing
        for stream in _streams(context):
            if query(stream, state) or state[0]:
                return True
    return False


def capture_id(context: Context, stream: Stream) -> int:
    return int(_capture_info(context, stream)[0])


def watch_graph(context: Context, stream: Stream) -> Callable[[], bool]:
    """Attach a user object to the graph, which the driver destroys with the graph's last copy.

    The destructor runs on a thread of the driver's, where Python must not, so it is sem_post.
    """
    libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    libc.calloc.restype = ctypes.c_void_p
    semaphore = ctypes.c_void_p(libc.calloc(1, _SEMAPHORE_BYTES))
    libc.sem_init(semaphore, 0, 0)
    graph, owner = _capture_info(context, stream)[1], ctypes.c_void_p()
    with context:
        made = ctypes.byref(owner), semaphore, libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
        if status := driver.cuUserObjectCreate(*made):
            raise failure(status, "cuUserObjectCreate")
        move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        call(cu.cuGraphRetainUserObject, graph, cu.CUuserObject(owner.value), 1, move)

    def is_alive() -> bool:
        # The semaphore is never freed, since sem_post may still be using it.
        libc.sem_getvalue(semaphore, posts := OneInt())
        return not posts[0]

    return is_alive


def _capture_info(context: Context, stream: Stream) -> tuple[Any, Any]:
    with context:
        status, state, number, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    if status:
        raise failure(status, "cuStreamGetCaptureInfo")
    if state != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise DeviceError("an earlier call has invalidated the capture of this CUDA graph")
    return number, graph


def _streams(context: Context) -> list[ctypes.c_void_p]:
    streams = [DEFAULT_STREAM]  # which the driver refuses while a blocking stream captures
    if get_stream := getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None):
        streams.append(get_stream(context.ordinal).ptr)
    torch_cuda = sys.modules.get("torch.cuda")
    if not (torch_cuda and getattr(torch_cuda, "_initialized", False)):
        return list(map(ctypes.c_void_p, streams))
    streams.append(torch_cuda.current_stream(context.ordinal).cuda_stream)
    return [*map(ctypes.c_void_p, streams), *_pytorch_pool(context.ordinal)]


@functools.cache
def _pytorch_pool(ordinal: int) -> list[ctypes.c_void_p]:
    """List PyTorch's streams. It deals them from a fixed pool, in turn, and never destroys one."""
    kind, found = sys.modules["torch.cuda"].Stream, list[Stream]()
    least, greatest = kind.priority_range()
    for priority in range(greatest, least + 1):
        for _ in range(_MOST_POOLED_STREAMS):
            if (stream := kind(ordinal, priority).cuda_stream) in found:
                break
            found.append(stream)
    return list(map(ctypes.c_void_p, found))
