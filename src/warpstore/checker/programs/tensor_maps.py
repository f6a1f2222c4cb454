"""Handles a program's driver calls that encode tensor maps."""

import struct
import sys
from collections.abc import Sequence

from warpstore.backends.protocol import Backend
from warpstore.backends.tensor_map import TENSOR_MAP_ALIGNMENT, Im2col, TensorMap
from warpstore.checker.programs.calls import Handler, RefusedError, Status, handles, require
from warpstore.checker.programs.channel import Channel

_MAX_RANK = 5
_ADDRESS_ALIGNMENT = 16


class TensorMaps(Handler):
    def __init__(self, channel: Channel, backend: Backend) -> None:
        super().__init__(channel)
        self._backend = backend

    @handles("cuTensorMapEncodeTiled")
    def encode_tiled(self, *words: int) -> None:
        rank = _rank(words[2], least=1)
        self._encode(words[:6], self._array(words[6], "I", rank), words[7:12])

    @handles("cuTensorMapEncodeIm2col")
    def encode_im2col(self, *words: int) -> None:
        rank = _rank(words[2], least=3)
        lower, upper = (self._array(each, "i", rank - 2) for each in words[6:8])
        self._encode(words[:6], Im2col(lower, upper, *map(_low_half, words[8:10])), words[10:15])

    @handles("cuTensorMapReplaceAddress")
    def replace_address(self, tensor_map: int, address: int) -> None:
        """Overwrite the map's first word, which is the address on either device."""
        _check_alignment("the map", tensor_map, TENSOR_MAP_ALIGNMENT)
        _check_alignment("the tensor", address, _ADDRESS_ALIGNMENT)
        require(address)
        self._write_result(tensor_map, "Q", address)

    def _encode(
        self, head: Sequence[int], box: Sequence[int] | Im2col, tail: Sequence[int]
    ) -> None:
        """`head` and `tail` are the arguments before and after those that describe the box."""
        result, data_type, rank, address, sizes, strides = head
        _check_alignment("the map", result, TENSOR_MAP_ALIGNMENT)
        rank = _low_half(rank)
        tensor = TensorMap(
            _low_half(data_type),
            address,
            self._array(sizes, "Q", rank),
            self._array(strides, "Q", rank - 1),
            box,
            self._array(tail[0], "I", rank),
            *map(_low_half, tail[1:]),
        )
        try:
            encoded = self._backend.encode_tensor_map(tensor)
        except ValueError as error:
            raise _refusal(str(error)) from None
        self._write_result(result, f"{len(encoded)}s", encoded)

    def _array(self, address: int, code: str, count: int) -> tuple[int, ...]:
        if not address:
            raise _refusal("one of its arrays is a null pointer")
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._channel.read(address, layout.size))


def _low_half(word: int) -> int:
    return word % 2**32


def _rank(word: int, least: int) -> int:
    if not least <= (rank := _low_half(word)) <= _MAX_RANK:
        raise _refusal(f"it has {least} to {_MAX_RANK} dimensions, not {rank}")
    return rank


def _check_alignment(what: str, address: int, alignment: int) -> None:
    if address % alignment:
        raise _refusal(f"{what} must be at a multiple of {alignment} bytes, not at {address:#x}")


def _refusal(why: str) -> RefusedError:
    """Print the reason, which the driver's status does not give, and return that status."""
    print(f"warpstore: a tensor map was refused: {why}", file=sys.stderr, flush=True)
    return RefusedError(Status.INVALID_VALUE)
