"""What this machine has of the things that warpstore uses, and what to do about each gap."""

import contextlib
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

from warpstore import scratch
from warpstore.backends.cuda.driver import (
    OLDEST_ARCHITECTURE,
    OLDEST_DRIVER,
    gpu_architecture,
    gpu_attribute,
    gpu_name,
)
from warpstore.compiler import diskcache
from warpstore.compiler.finding import Finding
from warpstore.compiler.installation import check_installation
from warpstore.errors import DeviceError, Error
from warpstore.limits import room_to_pin
from warpstore.runtime.device import device as open_device
from warpstore.runtime.queue import queue_for
from warpstore.sizes import format_size

_REMOTE = ("nfs", "cifs", "smb", "9p", "fuse", "lustre", "ceph", "gpfs", "virtiofs")
_WITHOUT_A_GPU = "Until then, kernels run on the cpu device, which is for development and tests."
_TRIAL = 'extern "C" __global__ void trial(int* out) { out[threadIdx.x] = 3 * threadIdx.x; }'


def diagnose(device_name: str | None) -> list[Finding]:
    """Check the machine. Raise ValueError if `device_name` is not the name of a device."""
    return [
        *_driver_and_gpus(),
        *check_installation(),
        _trial(device_name),
        _folder("file system", Path.cwd(), "keep data files on a local disk"),
        _zero_copy(device_name),
        _queues(),
        _scratch(),
        _code_cache(),
    ]


def _driver_and_gpus() -> list[Finding]:
    install = f"To use an NVIDIA GPU, install driver 580 or later. {_WITHOUT_A_GPU}"
    unreachable = Finding("GPU", "none that can be used")
    try:
        version = _call(driver.cuDriverGetVersion)
    except (RuntimeError, OSError, DeviceError):  # the bindings raise if there is no library
        advice = f"{install} A container also needs the GPU passed in, as by `docker --gpus all`."
        return [Finding("driver", "not found", advice), unreachable]
    found = f"supports CUDA {version // 1000}.{version % 1000 // 10}"
    if version < OLDEST_DRIVER:
        return [Finding("driver", f"{found}, which is too old", install), unreachable]
    try:
        _call(driver.cuInit, 0)
        gpus = [_gpu(ordinal) for ordinal in range(_call(driver.cuDeviceGetCount))]
    except DeviceError as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        check = (
            "that `nvidia-smi` lists one" if hidden is None else f"CUDA_VISIBLE_DEVICES={hidden}"
        )
        gpus = [Finding("GPU", f"none ({error})", f"Check {check}. {_WITHOUT_A_GPU}")]
    return [Finding("driver", found), *gpus]


def _gpu(ordinal: int) -> Finding:
    name, (major, minor) = gpu_name(ordinal), divmod(gpu_architecture(ordinal), 10)
    memory = format_size(_call(driver.cuDeviceTotalMem, _call(driver.cuDeviceGet, ordinal)))
    found = f"cuda:{ordinal}, {name}, {memory}, compute capability {major}.{minor}"
    if not gpu_attribute(ordinal, "MEMORY_POOLS_SUPPORTED"):
        found += ", no memory pools"
    if (major, minor) < divmod(OLDEST_ARCHITECTURE, 10):
        oldest = ".".join(map(str, divmod(OLDEST_ARCHITECTURE, 10)))
        return Finding("GPU", found, f"Use a GPU of capability {oldest} or later, or --device cpu.")
    return Finding("GPU", found)


def _call(function: Any, *arguments: object) -> Any:
    status, *values = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(status.name)
    return values[0] if values else None


def _trial(device_name: str | None) -> Finding:
    """Compile and run a kernel, which is the only proof that the parts work together."""
    advice = "Close the gaps above, or choose another device with --device or WARPSTORE_DEVICE."
    try:
        device = open_device(device_name)
        out = device.zeros(32, "int32")
        device.compile(_TRIAL, "trial").launch(1, 32, out)
        correct = out.numpy().tolist() == list(range(0, 96, 3))
    except (Error, RuntimeError, OSError) as error:
        return Finding("device", " ".join(str(error).split()), advice, fatal=True)
    if not correct:
        return Finding("device", f"{device} gave a wrong result", advice, fatal=True)
    return Finding("device", f"{device} compiled and ran a kernel")


def _folder(subject: str, path: Path, remedy: str) -> Finding:
    kind = scratch.file_system(path)
    found = f"{path} is on {kind}, with {format_size(shutil.disk_usage(path).free)} free"
    if kind in scratch.IN_MEMORY:
        return Finding(subject, found, f"Files here take up memory: {remedy}.")
    if kind.startswith(_REMOTE):
        return Finding(subject, found, f"Random reads may be slow here: {remedy}.")
    return Finding(subject, found)


def _zero_copy(device_name: str | None) -> Finding:
    """Pin a small file in this folder, or else in the scratch one, as an array's would be."""
    advice = "Service threads copy the pages instead, which takes host cores."
    with contextlib.ExitStack() as stack:
        try:
            queue = queue_for(open_device(device_name))
            folder = scratch.directory() if _why_unwritable(Path.cwd()) else Path.cwd()
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            os.write(file.fileno(), bytes(mmap.PAGESIZE))
            pages = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
            queue.pin(pages.ctypes.data, pages.nbytes, pages, writable=False)
        except (Error, RuntimeError, OSError) as error:
            return Finding("zero-copy", f"not available ({' '.join(str(error).split())})", advice)
    if (room := room_to_pin(0)) <= 0:
        return Finding("zero-copy", "no memory to spare for pinning files", advice)
    return Finding("zero-copy", f"kernels read up to {format_size(room)} of the OS cache directly")


def _queues() -> Finding:
    from warpstore.io.uring import Ring  # it loads Numba, which other commands need not wait for

    try:
        Ring(1).close()
    except OSError as error:
        advice = "Threads read cold files in its place. A container's seccomp profile may allow it."
        return Finding("io_uring", f"not available ({error})", advice)
    return Finding("io_uring", "available")


def _scratch() -> Finding:
    path = scratch.directory()
    remedy = "set TMPDIR to a folder on a local disk"
    if problem := _why_unwritable(path):
        return Finding("scratch", f"{path}: {problem}", f"To load graphs, {remedy}.")
    return _folder("scratch", path, remedy)


def _code_cache() -> Finding:
    path = diskcache.directory()
    nearest = next(place for place in (path, *path.parents) if os.access(place, os.F_OK))
    if problem := _why_unwritable(nearest):
        advice = "Set WARPSTORE_CACHE_DIR to a writable folder, or every run compiles anew."
        return Finding("code cache", f"{path}: {problem}", advice)
    return Finding("code cache", str(path))


def _why_unwritable(folder: Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder):
            return None
    except OSError as error:
        return error.strerror
