"""Capturing CUDA graphs: with PyTorch on a GPU, and with a stand-in on the CPU device.

The stand-in records the launches and clears that a driver would, and fails where a driver would
invalidate the capture.
"""

import contextlib
import ctypes
import functools
import gc
import itertools
import threading
import weakref

import numpy as np
import pytest

from warpstore.runtime.buffer import address
from warpstore.runtime.queue import Queue, queue_for

_STREAM = 77
_ids = itertools.count(1)


class _Graph:
    def __init__(self, backend):
        self._backend, self.steps = backend, []

    def replay(self):
        with self._backend.lock:
            for step in self.steps:
                step()


@contextlib.contextmanager
def capturing(dev):
    """Capture the calls on `dev` in a block. The result has `replay()`, and `del` destroys it."""
    if dev.name != "cpu":
        torch = pytest.importorskip("torch")
        gc.collect()  # an earlier test's graph would end this capture by being destroyed in it
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
        return
    from warpstore.backends.cpu.function import CpuFunction

    backend, number, thread = dev._runtime.backend, next(_ids), threading.current_thread()
    graph = _Graph(backend)
    steps, alive = graph.steps, weakref.ref(graph)

    def launch(function, launch, real=CpuFunction.launch):
        if launch.stream != _STREAM:
            return real(function, launch)
        frozen = launch._replace(parameters=list(launch.parameters))
        steps.append(functools.partial(real, function, frozen))

    def clear(target, nbytes, stream):
        step = functools.partial(ctypes.memset, target, 0, nbytes)
        steps.append(step) if stream == _STREAM else step()

    def outside_the_graph(real, position):
        def call(*arguments, **options):
            assert arguments[position] != _STREAM, f"{real.__name__} would invalidate the capture"
            return real(*arguments, **options)

        return call

    class Queues(dict):
        def get(self, handle):
            return queue if threading.current_thread() is thread else super().get(handle)

    queue = Queue(dev, _STREAM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dev, "_queues", Queues(dev._queues))
        patch.setattr(CpuFunction, "launch", launch)
        patch.setattr(backend, "clear", clear)
        patch.setattr(backend, "is_capturing", lambda stream: stream == _STREAM)
        patch.setattr(backend, "capture_id", lambda stream: number)
        patch.setattr(backend, "watch_graph", lambda stream: lambda: alive() is not None)
        patch.setattr(backend, "record_all_streams", lambda: None)
        for name, position in (("upload", 3), ("download", 3), ("allocate", 1)):
            patch.setattr(backend, name, outside_the_graph(getattr(backend, name), position))
        yield graph


def overwrite(buffer, values):
    """Give a graph's input new contents."""
    array = np.ascontiguousarray(np.broadcast_to(values, buffer.shape), buffer.dtype)
    queue_for(buffer.device).copy_in(address(buffer), array)
