"""The file of a real GPU's answers to the matrix and copy probes, as a checksum for each case.

It is one xz stream of JSON: the GPU's name, and the checksums by group and by probe.
"""

import functools
import json
import lzma
import zlib
from pathlib import Path

import numpy as np
from instructions import copy_probes, matrix_probes

PATH = Path(__file__).with_name("checksums.xz")
GROUPS = [*matrix_probes.KERNELS, *copy_probes.FAMILIES]


def compute(group, dev):
    return {
        name: [zlib.crc32(np.ascontiguousarray(each)) for each in cases]
        for name, cases in group.run(dev).items()
    }


def save(dev):
    groups = {group.name: compute(group, dev) for group in GROUPS}
    PATH.write_bytes(lzma.compress(json.dumps({"gpu": str(dev), "groups": groups}).encode()))


@functools.cache
def load():
    return json.loads(lzma.decompress(PATH.read_bytes()))["groups"]
