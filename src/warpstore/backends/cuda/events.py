"""Points in CUDA streams."""

from typing import Any

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import Context, call, failure
from warpstore.backends.protocol import Stream


class CudaEvent:
    """Borrows a driver event from `spare`, and puts it back when it is collected."""

    def __init__(self, context: Context, spare: list[Any], stream: Stream) -> None:
        self._context = context
        self._spare = spare
        self._done = False
        self._handle = None
        with context:
            try:
                self._handle = spare.pop()
            except IndexError:
                self._handle = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            call(cu.cuEventRecord, self._handle, stream)

    def done(self) -> bool:
        if not self._done:
            with self._context:
                (status,) = cu.cuEventQuery(self._handle)
            if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
                raise failure(status, "cuEventQuery")
            self._done = not status
        return self._done

    def hold(self, stream: Stream) -> None:
        if not self._done:
            with self._context:
                call(cu.cuStreamWaitEvent, stream, self._handle, 0)

    def __del__(self) -> None:
        if self._handle is not None:
            self._spare.append(self._handle)
