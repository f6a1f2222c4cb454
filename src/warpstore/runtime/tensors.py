"""PyTorch's tensors on a GPU, read directly, since DLPack takes longer than a launch.

This never imports PyTorch.
"""

import sys
from typing import Any

import numpy as np

from warpstore.backends.protocol import Stream
from warpstore.runtime.shapes import parse_dtype

_dtypes: dict[object, np.dtype[Any] | None] = {}


def plain_dtype(value: Any, ordinal: int, stream: Stream) -> np.dtype[Any] | None:
    """Return the dtype of a dense tensor on this GPU that is ready for work on `stream`.

    Return None for anything else, which DLPack then shares or refuses.
    """
    torch = sys.modules.get("torch")
    if torch is None or ordinal < 0 or type(value) is not getattr(torch, "Tensor", None):
        return None
    if (
        not value.is_cuda
        or value.get_device() != ordinal
        or value.layout is not torch.strided
        or not value.is_contiguous()
        or value.requires_grad
        or value.is_neg()
        or torch._C._cuda_getCurrentRawStream(ordinal) != stream
    ):
        return None
    if (dtype := value.dtype) not in _dtypes:
        try:
            _dtypes[dtype] = None if dtype.is_complex else parse_dtype(dtype)  # may be conjugated
        except TypeError:
            _dtypes[dtype] = None
    return _dtypes[dtype]
