"""Runs a program, and serves its CUDA calls in this process."""

import contextlib
import mmap
import os
import secrets
import select
import signal
import socket
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from warpstore.checker.processes import job
from warpstore.checker.programs.build import driver_folder, library
from warpstore.checker.programs.channel import Channel, ProgramGoneError
from warpstore.checker.programs.modules import mismatch
from warpstore.checker.programs.process import Process
from warpstore.checker.session import Stopped
from warpstore.checker.supervision import Supervisor
from warpstore.errors import DeviceError
from warpstore.ptx.targets import Target
from warpstore.runtime.device import Device
from warpstore.runtime.queue import runtime_of

_POLL_MILLISECONDS = 10
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def run(
    binary: Path, arguments: Sequence[str], device: Device, supervisor: Supervisor | None = None
) -> int:
    """Run a program, and return its exit status, which is not 0 if one of its kernels failed."""
    _refuse_other_runtimes(binary)
    name = f"warpstore-{secrets.token_hex(16)}"
    environment = _environment(library(), name)
    if supervisor:  # for the Python programs that it starts
        environment["WARPSTORE_DEVICE"] = device.name

    def step() -> None:
        if supervisor and supervisor.stoppers:
            raise Stopped
        listener.serve()

    with contextlib.closing(_Listener(name, device)) as listener:
        sys.stdout.flush()
        sys.stderr.flush()
        with job.started([str(binary.absolute()), *arguments], environment) as started:
            status = supervisor.follow(started, step) if supervisor else started.wait(step)
    # Such a program often asks which device it has, and gives up.
    if supervisor and listener.foreign_target and (status or not supervisor.report.launches):
        why = mismatch(listener.foreign_target, runtime_of(device).backend.architecture)
        supervisor.send_event("cut", why)
    return status or int(listener.kernel_failed)


class _Listener:
    """Accepts every process that the program starts, so that can be a script or a test runner."""

    def __init__(self, name: str, device: Device) -> None:
        self.kernel_failed = False
        self.foreign_target: Target | None = None
        self._device = device
        self._processes: dict[socket.socket, tuple[int, Process]] = {}
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{name}")
        self._socket.listen()

    def serve(self) -> None:
        """Handle the connections and calls that arrive within one poll interval."""
        sockets = {each.fileno(): each for each in (self._socket, *self._processes)}
        waiting = select.poll()
        for descriptor in sockets:
            waiting.register(descriptor, select.POLLIN)
        for descriptor, _ in waiting.poll(_POLL_MILLISECONDS):
            if sockets[descriptor] is self._socket:
                self._accept()
            else:
                self._serve_call(sockets[descriptor])

    def close(self) -> None:
        self._socket.close()
        for connection, (pid, _) in list(self._processes.items()):
            if _is_open(connection):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._drop(connection)

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(peer)
        # A socket outside the file system has no permissions of its own.
        if user == os.geteuid():
            self._processes[connection] = pid, Process(Channel(connection), self._device)
        else:
            connection.close()

    def _serve_call(self, connection: socket.socket) -> None:
        try:
            self._processes[connection][1].serve_call()
        except ProgramGoneError:
            self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        _, process = self._processes.pop(connection)
        self.kernel_failed |= process.failed
        self.foreign_target = self.foreign_target or process.foreign_target
        process.close()
        connection.close()


def _is_open(connection: socket.socket) -> bool:
    """Return whether the peer is connected. If not, its pid may have been reused."""
    waiting = select.poll()
    waiting.register(connection, select.POLLHUP)
    return not waiting.poll(0)


def _environment(standin: Path, socket_name: str) -> dict[str, str]:
    """Preload the stand-in, so that it also takes the calls of a program linked to NVIDIA's."""
    environment = {**os.environ, "WARPSTORE_PROGRAM_SOCKET": socket_name}
    leading = {
        "LD_LIBRARY_PATH": ":".join(map(str, filter(None, [standin.parent, driver_folder()]))),
        # By its bare name, since a path with a space cannot be given here.
        "LD_PRELOAD": standin.name,
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    for variable, value in leading.items():
        environment[variable] = ":".join(filter(None, [value, environment.get(variable)]))
    return environment


def _refuse_other_runtimes(binary: Path) -> None:
    with binary.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data.find(b".nv_fatbin\0") >= 0 and data.find(b"libcudart.so") < 0:
                raise DeviceError(
                    f"{binary} has NVIDIA's CUDA runtime linked into it, so warpstore cannot see "
                    "its calls; link it with `-cudart shared`, or in CMake with "
                    "CMAKE_CUDA_RUNTIME_LIBRARY=Shared"
                )
            if any(data.find(b"\0libcudart.so.%d" % old) >= 0 for old in (10, 11, 12)):
                raise DeviceError(f"{binary} is built for an older CUDA; build it with CUDA 13")
