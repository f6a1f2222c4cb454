"""The exception classes. Bad arguments raise ValueError, TypeError or IndexError instead."""


class Error(Exception):
    """The base class of every warpstore exception."""


class DeviceError(Error):
    """A device is unavailable, or a call to its driver failed."""


class CompileError(Error):
    """CUDA C++ or PTX did not compile. The message holds the compiler's log."""


class KernelError(Error):
    """A kernel failed while it ran.

    Launches are asynchronous, so it may be raised by a later call that waits for the kernel.
    """


class CapacityError(Error):
    """A resource is exhausted, such as device memory or a cache whose pages are all pinned."""


class FormatError(Error):
    """A file is malformed, ambiguous, or in a format that warpstore does not read."""


class CorruptionError(Error):
    """A file's contents are damaged.

    Attributes:
        offset: The byte offset at which the damaged part starts.
    """

    offset = 0


class StorageError(Error, OSError):
    """A file could not be read, written or synced, or another writer has it locked.

    It is also an OSError, with `errno` and `filename` set where they are known.
    """


class RaceError(Error):
    """The race checker found a race. The message is its report."""


class KernelInterruptedError(KernelError):
    """Ctrl-C aborted a kernel's waits."""


class UnsupportedInstructionError(KernelError):
    """A kernel reached an instruction that the cpu device lacks. The kernel may be correct."""


class UnsupportedError(FormatError):
    """A file may be intact, but has a format or version that warpstore does not read."""


class PendingWritesError(Error, ValueError):
    """A store has writes from kernels that were never committed. It is also a ValueError."""


class LostWritesError(StorageError):
    """An error dropped writes whose calls had already returned, so no flush can save them."""


class KernelIndexError(KernelError, IndexError):
    """An index that only the device could check was out of range. It is also an IndexError."""
