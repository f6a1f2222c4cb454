"""warpstore's end of the socket to a program. The other end is standin/channel.cpp."""

import contextlib
import enum
import socket
import struct
import threading
from collections.abc import Iterator

_CALL = struct.Struct("<96s16Q")
_COMMAND = struct.Struct("<3Q")


class _Command(enum.IntEnum):
    RETURN = 0
    READ = 1
    WRITE = 2
    PROBE = 3
    MAP = 4


class ProgramGoneError(Exception):
    """The program ended, perhaps in the middle of a call."""


class Channel:
    """Between `next_call` and `finish`, the program is blocked and executes these commands."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._finished = False

    def next_call(self) -> tuple[str, list[int]]:
        name, *words = _CALL.unpack(self._receive(_CALL.size))
        self._finished = False
        return name.rstrip(b"\0").decode(), words

    def finish(self, status: int) -> None:
        if not self._finished:
            self._finished = True
            self._send(_COMMAND.pack(_Command.RETURN, status, 0))

    @contextlib.contextmanager
    def finishing_after(self, seconds: float) -> Iterator[None]:
        """Let the call succeed after `seconds`, so that the program runs during the block."""

        def succeed() -> None:
            with contextlib.suppress(ProgramGoneError):
                self.finish(0)

        timer = threading.Timer(seconds, succeed)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def read(self, address: int, nbytes: int) -> bytearray:
        self._send(_COMMAND.pack(_Command.READ, address, nbytes))
        return self._receive(nbytes)

    def write(self, address: int, data: bytes | bytearray) -> None:
        self._send(_COMMAND.pack(_Command.WRITE, address, len(data)))
        self._send(data)

    def is_mapped(self, address: int) -> bool:
        self._send(_COMMAND.pack(_Command.PROBE, address, 0))
        return any(self._receive(8))

    def map(self, address: int, nbytes: int, descriptor: int) -> bool:
        """Map a file in the program at exactly this address, and return whether that worked."""
        self._send(_COMMAND.pack(_Command.MAP, address, nbytes))
        try:
            socket.send_fds(self._connection, [b"\0"], [descriptor])
        except ConnectionError:
            raise ProgramGoneError from None
        return any(self._receive(8))

    def _send(self, data: bytes | bytearray) -> None:
        try:
            self._connection.sendall(data, socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise ProgramGoneError from None

    def _receive(self, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        rest = memoryview(data)
        while rest:
            try:
                received = self._connection.recv_into(rest)
            except ConnectionError:
                received = 0
            if not received:
                raise ProgramGoneError
            rest = rest[received:]
        return data
