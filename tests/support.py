"""What the tests of arrays and of the service share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import warpstore as ws
from warpstore.runtime import observer
from warpstore.runtime.kernel import own_kernel

KERNELS = Path(__file__).with_name("kernels.cu")


def kernel(dev, name):
    return own_kernel(dev, KERNELS, name)


def slow_after(count, values):
    """Parameters, of which `make test` runs only the first few."""
    marks = [pytest.mark.slow]
    return [pytest.param(each, marks=marks * (at >= count)) for at, each in enumerate(values)]


def saved(path, shape, dtype="uint32", seed=0):
    """A .npy of random bytes, none of them zero, and its contents."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(seed).integers(1, 256, nbytes, dtype="uint8")
    data = raw.view(dtype).reshape(shape)
    np.save(path, data)
    return data


def same_bytes(buffer, expected):
    got = buffer.numpy()
    return (got.shape, got.dtype, got.tobytes()) == (
        expected.shape,
        expected.dtype,
        expected.tobytes(),
    )


def pick(x, indices, kind="unsigned", dtype="uint32"):
    """The Buffer that a kernel fills with x[i], a thread for each index."""
    dev = x._page_cache.device
    indices = dev.asarray(np.asarray(indices, "int64"))
    out = dev.asarray(np.ones(len(indices), dtype))
    kernel(dev, f"pick<{kind}>").launch(-(-len(indices) // 256), 256, x, indices, len(indices), out)
    return out


def copy_into(y, x, *, flush=False, forever=False):
    """y[:] = x[:len(y)], in a kernel of the user's."""
    writer = own_kernel(y._page_cache.device, KERNELS.with_name("writer.cu"), "copy_into")
    writer.launch(2, 64, y, x, int(flush), int(forever))


def pin_small_files(monkeypatch, *, in_background=False):
    from warpstore.arrays import gather_plan, pinning, zero_copy

    monkeypatch.setattr(zero_copy, "LEAST_BYTES", 1)
    monkeypatch.setattr(zero_copy, "_REGION_SHIFT", 12)
    monkeypatch.setattr(zero_copy, "_LEAST_REGION_SHIFT", 12)
    monkeypatch.setattr(pinning, "PIECE_BYTES", 64 << 10)
    monkeypatch.setattr(gather_plan, "LEAST_SORTED_ROWS", 16)
    monkeypatch.setattr(gather_plan, "LEAST_LISTED_ROWS", 100)
    monkeypatch.setattr(gather_plan, "TLB_BYTES", 0)
    extend, chosen = pinning.Pinning.extend, in_background
    monkeypatch.setattr(
        pinning.Pinning, "extend", lambda self, in_background: extend(self, in_background=chosen)
    )


def pin_again(x):
    """Launch until a pinning that has become unsafe has been replaced."""
    from warpstore.arrays import zero_copy
    from warpstore.arrays.array import handle_of

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zero_copy, "QUIET_SECONDS", 0)
        patch.setattr("warpstore.arrays.page_cache._ADMITTED_SECONDS", -1)
        handle = handle_of(x)
        handle.admitted_until = handle.quiet_until = handle.paged.zero_copy._next_try = 0
        handle.paged.zero_copy._retry_seconds = 0
        for _ in range(4):
            x[:1].numpy()
            x._page_cache.device.synchronize()
    assert x.stats().bytes_pinned == x.nbytes


def full_grid(dev):
    """More threads than the device keeps resident."""
    return 8192 if dev.name == "cpu" else 1 << 19


def interrupting(launch):
    """Lines of a script that press Ctrl-C during a launch that never ends, and print "stopped"."""
    return f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    {launch}
    dev.synchronize()
except KeyboardInterrupt:
    print("stopped")
try:
    dev.synchronize()
except ws.KernelError as error:
    assert "interrupted" in str(error)
"""


def run_script(text, dev, *arguments):
    options = _script(text, dev, arguments)
    return subprocess.run(**options, capture_output=True, timeout=120, check=False)


def start_script(text, dev, *arguments):
    return subprocess.Popen(**_script(text, dev, arguments), stdout=subprocess.PIPE)


def _script(text, dev, arguments):
    paths = [str(Path(ws.__file__).parents[1]), str(KERNELS.parent)]
    return {
        "args": [sys.executable, "-c", text, *map(str, arguments)],
        "env": os.environ | {"PYTHONPATH": os.pathsep.join(paths), "WARPSTORE_DEVICE": dev.name},
        "text": True,
    }


@contextlib.contextmanager
def observing(**methods):
    """Install an observer with these in place of `observe` or `intercept`."""
    observer.installed.append(own := observer.Observer())
    vars(own).update(methods)
    try:
        yield
    finally:
        observer.installed.remove(own)
