"""What the servers of a program's calls have in common."""

import enum
import struct
from collections.abc import Callable
from typing import NewType, TypeVar

from warpstore.checker.programs.channel import Channel

# Of a word that holds a C `int`, only the low half means anything. A parameter of this type gets
# that half, with its sign.
Int32 = NewType("Int32", int)

Method = TypeVar("Method", bound=Callable[..., None])


class Status(enum.IntEnum):
    """Values of cudaError_t."""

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


class RefusedError(Exception):
    """The call gives the program this status, as CUDA would."""

    def __init__(self, status: Status) -> None:
        self.status = status


def require(condition: object, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise RefusedError(status)


def serves(*names: str, after_failure: bool = False) -> Callable[[Method], Method]:
    """Marks a method as the server of these calls. It gets as many words as it has parameters.

    Once a kernel has failed, calls give its error and are not served, unless `after_failure`.
    """

    def mark(method: Method) -> Method:
        method.__dict__.update(calls=names, after_failure=after_failure)
        return method

    return mark


class Server:
    """The base of a class with such methods."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _give(self, pointer: int, layout: str, *values: float | bytes) -> None:
        """Store a call's result, in a layout of `struct`."""
        require(pointer)
        self._channel.write(pointer, struct.pack(f"<{layout}", *values))
