"""Streams as other libraries spell them."""

import sys
from typing import Any

from warpstore.backends.protocol import DEFAULT_STREAM, Backend, Stream
from warpstore.runtime.dlpack import CUDA


def resolve_stream(stream: Any, backend: Backend) -> Stream:
    """None means PyTorch's current stream if PyTorch is using the GPU, else the default one."""
    device_type, ordinal = backend.dlpack_device
    if stream is not None:
        handle = _handle(stream)
        return handle if device_type == CUDA else DEFAULT_STREAM
    torch_cuda = sys.modules.get("torch.cuda")
    if device_type == CUDA and torch_cuda is not None and torch_cuda.is_initialized():
        # As Triton asks for it. The public call builds a Stream object each time.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal))
    return DEFAULT_STREAM


def _handle(stream: Any) -> Stream:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    raise TypeError(f"stream is a PyTorch, CuPy or cuda.core stream or its handle, not {stream!r}")
