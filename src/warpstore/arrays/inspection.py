"""Describing an array file from its header, with no device."""

from warpstore.arrays import multifile
from warpstore.arrays.formats import npy, safetensors
from warpstore.arrays.formats.detection import find_layout, is_safetensors
from warpstore.io.datafile import DataFile
from warpstore.sizes import format_size

_STATE = "state", "its header and length are right; the data has no checksums"


def describe(file: DataFile) -> list[tuple[str, str]] | None:
    """Return labels and values, or None for another kind of file. Raise if it is damaged."""
    start = file.read(0, 64)
    if member := multifile.read_member(file):
        label, layout = member.label, member.layout
        part = "stripe" if label.stripe_bytes else "replica"
        kind = f"{part} {label.position + 1} of {label.members}"
        kind += "; its writer has not closed it" * label.unfinished
    elif start.startswith(npy.MAGIC):
        kind, layout = ".npy", find_layout(file, None, 0, None)
    elif is_safetensors(file, start, None):
        header = safetensors.read_header(file.read, file.size)
        return [
            ("format", "safetensors"),
            ("tensors", f"{len(header.tensors):,}: {header.list_names()}"),
            ("data", format_size(header.data_bytes)),
            _STATE,
        ]
    else:
        return None
    return [
        ("format", kind),
        ("shape", str(layout.shape)),
        ("dtype", str(layout.dtype)),
        ("data", f"{format_size(layout.nbytes)}, from byte {layout.offset}"),
        _STATE,
    ]
