"""Points in CUDA streams."""

from ctypes import c_void_p

from cuda.bindings import driver as cu

from warpstore.backends.cuda.capture import is_capture_under_way
from warpstore.backends.cuda.driver import RELAXED_CAPTURE, Context, OneInt, call, failure
from warpstore.backends.protocol import Stream

_NOT_READY = int(cu.CUresult.CUDA_ERROR_NOT_READY)


class CudaEvent:
    """Its driver event goes back to the free list `spare` when it is collected."""

    __slots__ = ("_context", "_handle", "_is_done", "_spare")

    def __init__(self, context: Context, handle: c_void_p, spare: list[c_void_p]) -> None:
        self._context, self._handle, self._spare, self._is_done = context, handle, spare, False

    def done(self) -> bool:
        if not self._is_done:
            raw = self._context.raw
            raw.exchange_capture_mode(mode := OneInt(RELAXED_CAPTURE))
            try:
                status = raw.query_event(self._handle)
            finally:
                raw.exchange_capture_mode(mode)
            if status and status != _NOT_READY:
                raise failure(status, "cuEventQuery")
            self._is_done = not status
        return self._is_done

    def hold(self, stream: Stream) -> None:
        if not self._is_done:
            with self._context:
                call(cu.cuStreamWaitEvent, stream, self._handle.value, 0)

    def __del__(self) -> None:
        self._spare.append(self._handle)


class EventPool:
    """Records events, and reuses those that nobody holds any more."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.spare: list[c_void_p] = []

    def record(self, stream: Stream) -> CudaEvent:
        context, raw, handle = self.context, self.context.raw, self._take()
        raw.push_context(context.pointer)
        try:
            status = raw.record_event(handle, c_void_p(stream))
        finally:
            raw.pop_context(None)
        if status:
            raise failure(status, "cuEventRecord")
        return CudaEvent(context, handle, self.spare)

    def record_all_streams(self) -> CudaEvent | None:
        context = self.context
        if is_capture_under_way(context):
            return None
        event = CudaEvent(context, handle := self._take(), self.spare)
        with context:
            (status,) = cu.cuCtxRecordEvent(cu.CUcontext(context.handle), cu.CUevent(handle.value))
        if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:  # its owner is told
            return None
        if status:
            raise failure(status, "cuCtxRecordEvent")
        return event

    def create(self) -> c_void_p:
        with self.context:
            return c_void_p(int(call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def _take(self) -> c_void_p:
        try:
            return self.spare.pop()
        except IndexError:
            return self.create()
