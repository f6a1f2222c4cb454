"""Selection of a new array file's format from its suffix."""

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
# Suffixes to ignore, as in train.bin.tmp, which will be renamed, and train.bin.003.
_IGNORED_SUFFIXES = re.compile(r"(\.(tmp|temp|part|partial|new|\d+))+\Z")


def header_for(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return the header for a new file at `path`. It is empty for a raw file."""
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
    """Reject a stripe's or replica's name if its suffix would mislead other programs."""
    suffix = _suffix(path)
    if suffix == "safetensors" or _RAW.fullmatch(suffix) or _NOT_WRITTEN.fullmatch(suffix):
        raise ValueError(
            f"cannot create {path!r}: a stripe or replica has a header and a label, "
            f"so it is not a .{suffix} file; name it .npy, or give it no suffix"
        )


def _suffix(path: str) -> str:
    return PurePath(_IGNORED_SUFFIXES.sub("", PurePath(path).name.lower())).suffix[1:]
