"""The protocol that the `cuda` and `cpu` backends implement.

A backend moves bytes and runs PTX. Shapes, dtypes, argument checks, leases and error records
live above it, once for both. The rest of the package reaches it through runtime/queue.py.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from warpstore.backends.tensor_map import TensorMap

Dim3 = tuple[int, int, int]

# A CUstream handle. The `cpu` backend finishes all work before it returns, and ignores streams.
Stream = int
DEFAULT_STREAM: Stream = 0
DLPACK_CUDA = 2


class Poller(NamedTuple):
    """A native `int64 step(void* context)` that never blocks and returns how much work it did."""

    step: int
    context: int


class Launch(NamedTuple):
    """One launch, already checked against the kernel's signature and the limits of a grid."""

    grid: Dim3
    block: Dim3
    parameters: Sequence[bytes]
    shared: int = 0
    stream: Stream = DEFAULT_STREAM
    cooperative: bool = False
    # For a backend that schedules threads itself: the seed, and the host services to step.
    seed: int = 0
    pollers: Sequence[Poller] = ()
    # By `time.monotonic`. Such a backend stops a kernel that runs past it; a GPU cannot.
    deadline: float | None = None
    # The blocks of a cluster. With None, they are as many as the kernel declares, or one.
    cluster: Dim3 | None = None


class Memory(Protocol):
    """Bytes that kernels may address for as long as this object lives."""

    address: int
    nbytes: int
    # Set once another library has the address, and so may have work queued on it.
    exported: bool


class Event(Protocol):
    """A point in a stream."""

    def done(self) -> bool: ...

    def hold(self, stream: Stream) -> None:
        """Make later work on `stream` wait for this point."""


# Queues a prepared launch with these parameters, and returns the event that follows it.
Start = Callable[[Sequence[bytes]], Event]


class Function(Protocol):
    """A loaded kernel."""

    most_threads: int  # of a block
    registers: int  # of a thread, or zero where they are not limited
    static_shared: int  # in bytes
    most_shared: int  # the dynamic bytes that a block can have besides

    def launch(self, launch: Launch) -> None:
        """Queue the launch. ValueError if it asks for more than the device has."""

    def prepare(self, launch: Launch) -> Start:
        """Check a launch once, and return a call that queues it with other parameters."""

    def resident_blocks(self, block_threads: int, shared: int) -> int:
        """Return how many blocks the whole device runs at once."""

    def variable(self, name: str) -> Memory | None:
        """Return a `.global` or `.const` variable, or None if the kernel was loaded without it."""


class Backend(Protocol):
    name: str  # "cpu" or "cuda:N"
    description: str
    architecture: int  # compute capability to compile for, such as 90
    block_shared: int  # the most shared memory that a block can have, in bytes
    total_memory: int  # in bytes, or zero if it has none of its own
    dlpack_device: tuple[int, int]
    is_emulated: bool  # launches run in the calling thread, and step their pollers themselves
    # An emulated launch holds it, so that whoever has it knows that no kernel is running.
    lock: threading.RLock

    def allocate(self, nbytes: int, stream: Stream, *, zeroed: bool) -> Memory:
        """Allocate device memory, 256-byte aligned. CapacityError if there is none left."""

    def allocate_host(self, nbytes: int) -> Memory:
        """Allocate zeroed, page-aligned memory that the host and kernels see at one address."""

    def pin(self, address: int, nbytes: int, owner: object, *, writable: bool) -> Memory:
        """Let kernels see host memory, which starts a page, at the address that it has.

        Dropping the result may hold up every thread's calls until the device is idle.
        """

    def adopt(self, address: int, nbytes: int, owner: object, *, writable: bool) -> Memory:
        """Wrap another library's memory on this device, which `owner` keeps alive."""

    def upload(self, target: int, host_source: int, nbytes: int, stream: Stream) -> None:
        """Copy to the device. The source may be reused on return."""

    def download(self, host_target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Copy from the device. The target is complete on return."""

    def clear(self, target: int, nbytes: int, stream: Stream) -> None: ...

    def load(self, ptx: str, entry: str) -> Function:
        """Load a kernel. CompileError if the PTX is malformed."""

    def encode_tensor_map(self, tensor: TensorMap) -> bytes:
        """Return the bytes of a CUtensorMap. ValueError if no map can describe the tensor."""

    def new_stream(self) -> Stream:
        """Create a stream that neither waits for the default stream nor holds it up."""

    def record(self, stream: Stream) -> Event: ...

    def record_all_streams(self) -> Event | None:
        """Return an event that follows all queued work, other libraries' too.

        Return None while a graph is being captured, since the event would invalidate the capture.
        """

    def is_capturing(self, stream: Stream) -> bool:
        """Say whether work on the stream goes into a CUDA graph.

        DeviceError if such work would invalidate the capture of another stream.
        """

    def capture_query(self, stream: Stream) -> Callable[[], bool]:
        """Return `is_capturing` for one stream, in its quickest form."""

    def capture_id(self, stream: Stream) -> int:
        """Return the number of the capture that a capturing stream is part of."""

    def watch_graph(self, stream: Stream) -> Callable[[], bool]:
        """Return a call that says whether the graph being captured can still run, or is running."""

    def synchronize(self) -> None: ...
