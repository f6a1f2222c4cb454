"""The file of a real GPU's answers.

It keeps every answer to an edge case, so that a failure can name its operands, and a checksum of
the answers to the far more numerous random cases. The file is one xz stream: a line of JSON that
lists the probes, then their edge answers in that order, each in as few bytes as its type needs.
"""

import functools
import json
import lzma
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from instructions.kernels import register_width

PATH = Path(__file__).with_name("h100.xz")


class Answer(NamedTuple):
    edges: np.ndarray  # [result, case]
    checksum: int  # of all cases


class Recording(NamedTuple):
    gpu: str
    operands: dict[str, int]  # a checksum for each list of source types
    answers: dict[str, Answer]


def checksum(array):
    return zlib.crc32(np.ascontiguousarray(array, "<u8"))


def save(gpu, results, path=PATH):
    """`results` holds each kernel together with what `Kernel.run` returned for it."""
    operands, index, chunks = {}, [], []
    for kernel, answers in results:
        operands[" ".join(kernel.probes[0].sources)] = checksum(kernel.cases.operands)
        for probe in kernel.probes:
            size = max(1, *(register_width(each) // 8 for each in probe.results))
            edges = answers[probe.name][:, : kernel.cases.edges].astype(f"<u{size}")
            index.append([probe.name, size, edges.shape, checksum(answers[probe.name])])
            chunks.append(edges.tobytes())
    header = json.dumps({"gpu": gpu, "operands": operands, "probes": index}).encode()
    path.write_bytes(
        lzma.compress(b"".join([header, b"\n", *chunks]), preset=9 | lzma.PRESET_EXTREME)
    )


@functools.cache
def load():
    line, _, body = lzma.decompress(PATH.read_bytes()).partition(b"\n")
    header, answers, offset = json.loads(line), {}, 0
    for name, size, shape, total in header["probes"]:
        edges = np.ndarray(shape, f"<u{size}", body, offset)
        answers[name] = Answer(edges, total)
        offset += edges.nbytes
    return Recording(header["gpu"], header["operands"], answers)
