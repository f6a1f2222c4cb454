"""The check that the PyTorch adapters make on an Array."""

from warpstore.arrays.array import Array, handle_of
from warpstore.runtime import dlpack


def check_has_tensor_rows(array: Array) -> None:
    """Raise unless the array is open, has rows, and has a dtype that a tensor can hold."""
    handle_of(array)
    if not array.shape:
        raise ValueError(f"{array!r} has no axes, and so no rows")
    try:
        dlpack.type_code(array.dtype)
    except BufferError:
        raise TypeError(f"a tensor cannot hold the elements of {array!r}") from None
