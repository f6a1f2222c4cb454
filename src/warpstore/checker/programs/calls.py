"""The base class and helpers for the handlers of a program's CUDA calls."""

import enum
import struct
from collections.abc import Callable
from typing import NewType, TypeVar

from warpstore.checker.programs.channel import Channel

# A C `int` fills only the low half of its word. A parameter of this type gets that half, signed.
Int32 = NewType("Int32", int)

Method = TypeVar("Method", bound=Callable[..., None])


class Status(enum.IntEnum):
    """Values of cudaError_t. Those that driver calls return are the same in CUresult."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    INVALID_PITCH = 12
    INVALID_SYMBOL = 13
    INVALID_DIRECTION = 21
    INVALID_FUNCTION = 98
    INVALID_DEVICE = 101
    UNSUPPORTED_LIMIT = 215
    INVALID_HANDLE = 400
    ILLEGAL_ADDRESS = 700
    ALREADY_REGISTERED = 712
    NOT_REGISTERED = 713
    ASSERT = 710
    LAUNCH_FAILURE = 719
    COOPERATIVE_TOO_LARGE = 720
    NOT_PERMITTED = 800
    INVALID_CLUSTER_SIZE = 912


class RefusedError(Exception):
    """Makes the call return this status to the program, as CUDA would."""

    def __init__(self, status: Status) -> None:
        self.status = status


def require(condition: object, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise RefusedError(status)


def handles(*names: str, after_failure: bool = False) -> Callable[[Method], Method]:
    """Mark a method as the handler of these calls. It gets one word for each parameter.

    Once a kernel has failed, a call returns that error without being handled, unless
    `after_failure`.
    """

    def mark(method: Method) -> Method:
        method.__dict__.update(calls=names, after_failure=after_failure)
        return method

    return mark


class Handler:
    """The base of a class whose methods are marked with `handles`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _write_result(self, pointer: int, layout: str, *values: float | bytes) -> None:
        """Write a call's result to the program's memory, in a `struct` format."""
        require(pointer)
        self._channel.write(pointer, struct.pack(f"<{layout}", *values))
