"""The format of a new array's file, which its suffix decides."""

import re
from pathlib import PurePath
from typing import Any

import numpy as np

from warpstore.arrays.formats import npy, safetensors

_RAW = re.compile(r"bin|binary|raw|dat|data|mmap|memmap|(b?f|fp|[ui]|u?int|b?float)(8|16|32|64)")
_NOT_WRITTEN = re.compile(
    r"npz|pt|pth|ckpt|pkl|pickle|joblib|gguf|ggml|onnx|keras|pb|tfrecords?|idx|[bfi]vecs|[fi]bin"
    r"|h5|hdf5?|he5|nc|mat|mtx|fits|zarr|parquet|pq|arrow|feather|ipc|orc|avro|db|sqlite3?|l?mdb"
    r"|csv|tsv|txt|jsonl?|xml|ya?ml|xlsx?|png|jpe?g|tiff?|wav"
    r"|zip|tar|tgz|gz|bz2|xz|lzma|zstd?|lz4|7z|rar"
)
# As in train.bin.tmp, which is to be renamed, and train.bin.003.
_PASSING = re.compile(r"(\.(tmp|temp|part|partial|new|\d+))+\Z")


def header_for(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return what comes before the data in a new file of this name."""
    suffix = _suffix(path)
    if _RAW.fullmatch(suffix):
        return b""
    if suffix == "safetensors":
        return safetensors.new_header(shape, dtype)
    if _NOT_WRITTEN.fullmatch(suffix):
        raise ValueError(
            f"cannot create {path!r}: warpstore does not write .{suffix} files; "
            "name it .npy, .safetensors, or .bin for raw data"
        )
    return npy.header(shape, dtype)


def require_member_name(path: str) -> None:
    """Refuse a name that would make other programs take a set's member for something else."""
    suffix = _suffix(path)
    if suffix == "safetensors" or _RAW.fullmatch(suffix) or _NOT_WRITTEN.fullmatch(suffix):
        raise ValueError(
            f"cannot create {path!r}: a stripe or replica has a header and a label, "
            f"so it is no .{suffix} file; name it .npy, or give it no suffix"
        )


def _suffix(path: str) -> str:
    return PurePath(_PASSING.sub("", PurePath(path).name.lower())).suffix[1:]
