"""Handles streams and events. Work runs in call order, which is valid for any streams."""

import itertools
import time

from warpstore.checker.programs.calls import Handler, Int32, Status, handles, require
from warpstore.checker.programs.channel import Channel

# The null stream, cudaStreamLegacy and cudaStreamPerThread.
_DEFAULT_STREAMS = (0, 1, 2)
_NO_TIMING = 2


class Streams(Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._handles = itertools.count(0x1000, 0x10)
        # The flags and the priority of each.
        self._streams = dict.fromkeys(_DEFAULT_STREAMS, (0, 0))
        self._event_flags: dict[int, int] = {}
        self._event_times: dict[int, float] = {}

    @handles("cudaStreamCreate")
    def create(self, result: int) -> None:
        self.create_with_flags(result, Int32(0))

    @handles("cudaStreamCreateWithFlags")
    def create_with_flags(self, result: int, flags: Int32) -> None:
        self.create_with_priority(result, flags, Int32(0))

    @handles("cudaStreamCreateWithPriority")
    def create_with_priority(self, result: int, flags: Int32, priority: Int32) -> None:
        self._write_result(result, "Q", stream := next(self._handles))
        self._streams[stream] = flags, priority

    @handles("cudaStreamDestroy")
    def destroy(self, stream: int) -> None:
        require(stream not in _DEFAULT_STREAMS and stream in self._streams, Status.INVALID_HANDLE)
        del self._streams[stream]

    @handles("cudaStreamSynchronize", "cudaStreamQuery", "cudaStreamSetAttribute")
    def check(self, stream: int) -> None:
        require(stream in self._streams, Status.INVALID_HANDLE)

    @handles("cudaStreamWaitEvent")
    def wait(self, stream: int, event: int) -> None:
        self.check(stream)
        self.check_event(event)

    @handles("cudaStreamGetFlags")
    def flags(self, stream: int, result: int) -> None:
        self.check(stream)
        self._write_result(result, "i", self._streams[stream][0])

    @handles("cudaStreamGetPriority")
    def priority(self, stream: int, result: int) -> None:
        self.check(stream)
        self._write_result(result, "i", self._streams[stream][1])

    @handles("cudaStreamGetId")
    def identity(self, stream: int, result: int) -> None:
        self.check(stream)
        self._write_result(result, "Q", stream)

    @handles("cudaStreamIsCapturing", "cudaStreamGetDevice")
    def return_zero(self, stream: int, result: int) -> None:
        self.check(stream)
        self._write_result(result, "i", 0)

    @handles("cudaDeviceGetStreamPriorityRange")
    def priority_range(self, least: int, greatest: int) -> None:
        for result, priority in ((least, 0), (greatest, -1)):
            if result:
                self._write_result(result, "i", priority)

    @handles("cudaEventCreate")
    def create_event(self, result: int) -> None:
        self.create_event_with_flags(result, Int32(0))

    @handles("cudaEventCreateWithFlags")
    def create_event_with_flags(self, result: int, flags: Int32) -> None:
        self._write_result(result, "Q", event := next(self._handles))
        self._event_flags[event] = flags

    @handles("cudaEventDestroy")
    def destroy_event(self, event: int) -> None:
        self.check_event(event)
        del self._event_flags[event]
        self._event_times.pop(event, None)

    @handles("cudaEventRecord", "cudaEventRecordWithFlags")
    def record(self, event: int, stream: int) -> None:
        self.wait(stream, event)
        if not self._event_flags[event] & _NO_TIMING:
            self._event_times[event] = time.monotonic()

    @handles("cudaEventSynchronize", "cudaEventQuery")
    def check_event(self, event: int) -> None:
        require(event in self._event_flags, Status.INVALID_HANDLE)

    @handles("cudaEventElapsedTime")
    def elapsed(self, result: int, start: int, end: int) -> None:
        times = self._event_times
        require(start in times and end in times, Status.INVALID_HANDLE)
        self._write_result(result, "f", (times[end] - times[start]) * 1000)
