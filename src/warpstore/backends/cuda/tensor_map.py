"""Encodes tensor maps with the driver."""

import ctypes

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import failure
from warpstore.backends.tensor_map import TENSOR_MAP_BYTES, Im2col, TensorMap


def encode(tensor: TensorMap) -> bytes:
    """Return the map's bytes. A context must be current."""
    try:
        head = cu.CUtensorMapDataType(tensor.data_type), len(tensor.sizes), tensor.address
        sizes = [cu.cuuint64_t(each) for each in tensor.sizes]
        # The driver refuses a null array, even where it reads no element.
        strides = [cu.cuuint64_t(each) for each in tensor.strides or [0]]
        tail = (
            [cu.cuuint32_t(each) for each in tensor.element_strides],
            cu.CUtensorMapInterleave(tensor.interleave),
            cu.CUtensorMapSwizzle(tensor.swizzle),
            cu.CUtensorMapL2promotion(tensor.l2_promotion),
            cu.CUtensorMapFloatOOBfill(tensor.fill),
        )
        if isinstance(tensor.box, Im2col):
            lower, upper, *counts = tensor.box
            function, box = cu.cuTensorMapEncodeIm2col, [list(lower), list(upper), *counts]
        else:
            function, box = cu.cuTensorMapEncodeTiled, [list(map(cu.cuuint32_t, tensor.box))]
        status, encoded = function(*head, sizes, strides, *box, *tail)
    except OverflowError:
        status = cu.CUresult.CUDA_ERROR_INVALID_VALUE
    if status == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise ValueError(f"the driver refuses {tensor}")
    if status:
        raise failure(status, function.__name__)
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
