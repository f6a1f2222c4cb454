"""PyTorch's tensors on a GPU, read directly, since DLPack takes longer than a launch.

This never imports PyTorch.
"""

import sys
from typing import Any

import numpy as np

from warpstore.backends.protocol import Stream
from warpstore.runtime.shapes import parse_dtype

_tensor: type | None = None
_current_stream: Any = None
# NumPy's dtype for each of PyTorch's, and whether its tensors can have gradients or be negated.
_dtypes: dict[object, tuple[np.dtype[Any] | None, bool]] = {}


def plain_dtype(value: Any, ordinal: int, stream: Stream) -> np.dtype[Any] | None:
    """Return the dtype of a dense tensor on this GPU that is ready for work on `stream`.

    Return None for anything else, which DLPack then shares or refuses.
    """
    if type(value) is not _tensor and (_tensor or not _find_torch(value)):
        return None
    try:
        if not (value.is_cuda and value.get_device() == ordinal and value.is_contiguous()):
            return None
    except RuntimeError:  # some sparse layouts have no strides
        return None
    dtype, is_float = _dtypes.get(value.dtype) or _learn(value.dtype)
    if is_float and (value.requires_grad or value.is_neg()):
        return None
    return dtype if _current_stream(ordinal) == stream else None


def _find_torch(value: object) -> bool:
    global _tensor, _current_stream
    torch: Any = sys.modules.get("torch")
    if type(value) is not getattr(torch, "Tensor", None):
        return False
    _current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # if built for CUDA
    _tensor = torch.Tensor
    return True


def _learn(given: Any) -> tuple[np.dtype[Any] | None, bool]:
    try:
        dtype = None if given.is_complex else parse_dtype(given)  # which may be conjugated
    except TypeError:
        dtype = None
    _dtypes[given] = known = dtype, given.is_floating_point
    return known
