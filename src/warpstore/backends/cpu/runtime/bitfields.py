"""Loads and stores of a field at a bit position. It is whole bytes, or lies within 32 bits."""

from warpstore.backends.cpu.runtime.primitives import (
    load,
    load8,
    load16,
    load32,
    store,
    store8,
    store16,
    store32,
)


def load_bits(address: int, position: int, width: int) -> int:
    at = address + position // 8
    if width == 32:
        return load32(at)
    if width == 16:
        return load16(at)
    if width == 8:
        return load8(at)
    if width == 64:
        return load(at)
    return load32(address + position // 32 * 4) >> position % 32 & (1 << width) - 1


def store_bits(address: int, position: int, width: int, value: int) -> None:
    at = address + position // 8
    if width == 32:
        store32(at, value)
    elif width == 16:
        store16(at, value)
    elif width == 8:
        store8(at, value)
    elif width == 64:
        store(at, value)
    else:
        at = address + position // 32 * 4
        mask = (1 << width) - 1 << position % 32
        store32(at, load32(at) & ~mask | value << position % 32 & mask)


def sign_extend(value: int, width: int) -> int:
    sign = 1 << width - 1
    return (value ^ sign) - sign
