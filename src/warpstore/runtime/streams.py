"""Streams as other libraries spell them."""

from typing import Any

from warpstore.backends.protocol import Stream


def stream_handle(stream: Any) -> Stream:
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise TypeError(f"stream is a PyTorch, CuPy or cuda.core stream or its handle, not {stream!r}")
