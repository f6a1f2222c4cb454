"""Generates and verifies keys on the device, with kernels.cu."""

from pathlib import Path

import numpy as np

import warpstore as ws
from stress.assertions import require
from warpstore.bench.rows import BLOCK_THREADS, blocks_for
from warpstore.runtime.kernel import own_kernel

SHUFFLING_STRIDE = 1_000_003  # a prime, so that it visits every number

_SOURCE = Path(__file__).with_name("kernels.cu")


def launch(device: ws.Device, name: str, count: int, *arguments: object) -> None:
    own_kernel(device, _SOURCE, name).launch(blocks_for(count), BLOCK_THREADS, count, *arguments)


def make(device: ws.Device, places: range, total: int, stride: int = 1) -> list[ws.Buffer]:
    """Return the numbers at `places` in a permutation of range(total), and their keys."""
    made = [device.empty(len(places), np.uint64) for _ in range(2)]
    launch(device, "make_keys", len(places), places.start, stride, total, *made)
    return made


def verify(numbers: ws.Buffer | None, keys: ws.Buffer, what: str, *, rising: bool = False) -> None:
    """Verify that each key belongs to its number, and if `rising` that the keys ascend.

    `keys` must be the complete set, since every number must be less than its length.
    """
    wrong = keys.device.zeros(1, np.uint64)
    launch(keys.device, "count_wrong_pairs", len(keys), numbers, keys, rising, wrong)
    require(not wrong.numpy()[0], f"{what}: {wrong.numpy()[0]:,} of {len(keys):,} are wrong")
