"""Dispatches the CUDA calls of one process to their handlers."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Sequence

from warpstore.backends.protocol import DEFAULT_STREAM
from warpstore.checker.programs.allocations import Allocations
from warpstore.checker.programs.calls import Handler, Int32, RefusedError, Status, handles
from warpstore.checker.programs.channel import Channel
from warpstore.checker.programs.copies import Copies
from warpstore.checker.programs.functions import Functions
from warpstore.checker.programs.launches import Launches
from warpstore.checker.programs.limits import Limits
from warpstore.checker.programs.modules import Modules
from warpstore.checker.programs.properties import Properties
from warpstore.checker.programs.streams import Streams
from warpstore.checker.programs.tensor_maps import TensorMaps
from warpstore.errors import DeviceError
from warpstore.ptx.targets import Target
from warpstore.runtime.device import Device
from warpstore.runtime.queue import queue_for, runtime_of

_DRIVER_CALL = re.compile(r"(cu[A-Z]\w*?)(?:_v\d+)?")


class Process(Handler):
    def __init__(self, channel: Channel, device: Device) -> None:
        super().__init__(channel)
        backend, queue = runtime_of(device).backend, queue_for(device, DEFAULT_STREAM)
        allocations = self._allocations = Allocations(channel, queue)
        modules = self._modules = Modules(channel, device, allocations)
        streams, properties = Streams(channel), Properties(channel, backend, allocations)
        functions = Functions(channel, modules, properties)
        self._launches = Launches(channel, queue, modules, allocations, streams, functions)
        copies = Copies(channel, queue, allocations, modules)
        self._limits, tensor_maps = Limits(channel, backend), TensorMaps(channel, backend)
        handlers = allocations, modules, streams, properties, copies, functions
        self._methods = {
            name: getattr(handler, attribute)
            for handler in (self, *handlers, self._launches, self._limits, tensor_maps)
            for attribute, method in vars(type(handler)).items()
            for name in getattr(method, "calls", ())
        }

    @property
    def failed(self) -> bool:
        return bool(self._launches.failure)

    @property
    def foreign_target(self) -> Target | None:
        return self._modules.foreign_target

    def serve_call(self) -> None:
        name, words = self._channel.next_call()
        library = "runtime"
        if of_driver := _DRIVER_CALL.fullmatch(name):
            name, library = of_driver[1], "driver"
        if name not in self._methods:
            raise DeviceError(
                f"the program calls {name}, which warpstore's stand-in for the CUDA {library} lacks"
            )
        method = self._methods[name]
        status = Status.SUCCESS if method.after_failure else self._launches.failure
        if not status:
            try:
                method(*_decode(method.__func__, words))
            except RefusedError as refusal:
                status = refusal.status
        self._channel.finish(status)

    def close(self) -> None:
        """Free the program's memory now, since a traceback may keep this object alive."""
        self._allocations.clear()
        self._limits.reset()
        self._methods.clear()

    @handles("cudaDeviceReset")
    def reset(self) -> None:
        self._allocations.clear()
        self._limits.reset()
        self._modules.reset()

    @handles(
        "cudaDeviceSynchronize",
        "cudaDeviceSetCacheConfig",
        "cudaDeviceSetSharedMemConfig",
        "cudaFuncSetCacheConfig",
        "cudaFuncSetSharedMemConfig",
        "cudaCtxResetPersistingL2Cache",
        "cudaMemAdvise",
        "cudaMemPrefetchAsync",
        "cudaMemPoolSetAttribute",
        "cudaMemPoolTrimTo",
        "cudaStreamAttachMemAsync",
        "cudaProfilerStart",
        "cudaProfilerStop",
        "cuInit",
        "cuCtxSynchronize",
    )
    def accept(self) -> None:
        """Do nothing: earlier work has finished, and hints change no result."""


def _decode(function: Callable[..., None], words: Sequence[int]) -> Sequence[int]:
    narrow = _narrow_parameters(function)
    if narrow is None:
        return words
    pairs = zip(words, narrow, strict=False)
    return [(word + 2**31) % 2**32 - 2**31 if is_int32 else word for word, is_int32 in pairs]


@functools.cache
def _narrow_parameters(function: Callable[..., None]) -> list[bool] | None:
    """Return whether each parameter is an Int32, or None if the function takes all the words."""
    declared = inspect.getfullargspec(function)
    types = typing.get_type_hints(function)
    return None if declared.varargs else [types[name] is Int32 for name in declared.args[1:]]
