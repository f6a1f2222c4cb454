"""The lease of a view that another library's kernels use."""

import threading

from warpstore.devices.backend import Backend, Event, Stream

_PATIENCE_SECONDS = 10.0


class Loan:
    """An event that is done once its `with` block has ended, and then the work on its stream."""

    def __init__(self, backend: Backend, stream: Stream, name: str) -> None:
        self._backend, self._name = backend, name
        self.stream = stream
        self._thread = threading.current_thread()
        self._closed = threading.Event()
        self._end: Event | None = None

    def close(self) -> None:
        """It takes no lock, since whoever waits for it may hold the runtime's."""
        try:
            self._end = self.so_far()
        finally:
            self._closed.set()

    def so_far(self) -> Event:
        return self._end or self._backend.record(self.stream)

    def done(self) -> bool:
        if self._end is None and self._closed.is_set():
            self.close()  # Ctrl-C cut the first one short
        return self._end is not None and self._end.done()

    def hold(self, stream: Stream) -> None:
        self.so_far().hold(stream)

    def is_open_here(self) -> bool:
        return not self._closed.is_set() and self._thread is threading.current_thread()

    def wait_until_closed(self) -> None:
        """The block's own thread would wait for ever, and so might one that the block waits for."""
        if self.is_open_here() or not self._closed.wait(_PATIENCE_SECONDS):
            raise ValueError(
                f"this call must wait for the kernels that use {self._name}, "
                "and a view of that is open; end the view's `with` block first"
            )
