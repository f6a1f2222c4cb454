"""The converted graph folder, as in docs/reference/graph-format.md. Needs no device."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from warpstore.arrays.formats import npy
from warpstore.errors import FormatError
from warpstore.graph import stored
from warpstore.graph.csr import Csr, Remarks
from warpstore.graph.flatfile import FlatFile
from warpstore.graph.progress import Progress
from warpstore.io.atomic_create import sync_folder

VERSION = 1
_FORMAT = "warpstore-csr"
FILES = "graph.json", "offsets.npy", "neighbours.npy", "ids.npy", "weights.npy"
_MANIFEST, _OFFSETS, _NEIGHBOURS, _IDS, _WEIGHTS = FILES
_LONGEST_MANIFEST = 1 << 20
_FIELDS = {
    "vertices": int,
    "edges": int,
    "undirected": bool,
    "has_ids": bool,
    "has_weights": bool,
    "note": str,
    "weights_problem": str,
}


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yield a hidden staging folder, which is renamed to `path` if the block succeeds."""
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "it exists already, and is left as it is", str(path))
    staging = path.with_name(f".warpstore-{secrets.token_hex(8)}")
    try:
        try:
            staging.mkdir()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path.parent)) from error
        yield staging
        sync_folder(staging)
        staging.rename(path)
        sync_folder(path.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write(graph: Csr, staging: Path) -> None:
    """Write the remaining files and the manifest into `staging`, where `graph` was built."""
    graph.neighbours.path.rename(staging / _NEIGHBOURS)
    if graph.weights:
        graph.weights.path.rename(staging / _WEIGHTS)
    np.save(staging / _OFFSETS, graph.offsets)
    if graph.ids is not None:
        np.save(staging / _IDS, graph.ids)
    for file in staging.iterdir():
        _sync(file)
    # The manifest goes last, so that a folder left by a crash is a graph only if it is complete.
    manifest = {
        "format": _FORMAT,
        "version": VERSION,
        "vertices": graph.vertices,
        "edges": graph.edges,
        "undirected": graph.undirected,
        "has_ids": graph.ids is not None,
        "has_weights": graph.weights is not None,
        "note": graph.remarks.note,
        "weights_problem": graph.remarks.weights_problem,
    }
    (staging / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    _sync(staging / _MANIFEST)


def read(folder: Path, weighted: bool, progress: Progress) -> Csr:
    manifest = _read_manifest(folder)
    vertices, edges = manifest["vertices"], manifest["edges"]
    offsets = stored.read_offsets(_array(folder / _OFFSETS, vertices + 1, "int64"))
    if offsets[-1] != edges:
        problem = f"its offsets end at {offsets[-1]:,}, and the graph has {edges:,} edges"
        raise FormatError(f"{folder / _OFFSETS} is damaged: {problem}")
    ids = _array(folder / _IDS, vertices, "uint64").read() if manifest["has_ids"] else None
    if ids is not None and (ids[1:] <= ids[:-1]).any():
        raise FormatError(f"{folder / _IDS} is damaged: its ids do not rise")
    neighbours = _array(folder / _NEIGHBOURS, edges, "uint32")
    weights = None
    if manifest["has_weights"]:
        weights = _array(folder / _WEIGHTS, edges, "float64", "float32", "uint32")
    stored.check_neighbours(neighbours, vertices, progress)

    graph = Csr(offsets, neighbours, ids, manifest["undirected"], None, Remarks(manifest["note"]))
    if weighted and weights:
        return stored.attach_weights(graph, weights, _WEIGHTS, progress)
    return graph.without_weights(manifest["weights_problem"] if weighted else "")


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / _MANIFEST
    if not path.is_file():
        raise FormatError(f"{folder} is a folder with no {_MANIFEST}, so not a converted graph")
    try:
        with path.open("rb") as file:
            manifest = json.loads(file.read(_LONGEST_MANIFEST))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise FormatError(f"{path} does not have the format {_FORMAT!r} of a converted graph")
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise FormatError(f"{path} is damaged: it has no version")
    if version > VERSION:
        raise FormatError(
            f"{folder} is a graph folder of version {version}, and this warpstore reads up to "
            f"version {VERSION}; upgrade warpstore, or convert the graph again"
        )
    for name, kind in _FIELDS.items():
        if type(manifest.get(name)) is not kind:
            raise FormatError(
                f"{path} is damaged: {name!r} is missing or not of type {kind.__name__}"
            )
    return manifest


def _array(path: Path, count: int, *dtypes: str) -> FlatFile:
    if not path.is_file():
        raise FormatError(f"{path} is missing from the graph's folder")
    try:
        with path.open("rb") as file:
            if file.read(len(npy.MAGIC)) != npy.MAGIC:
                raise FormatError("it is not a .npy file")
            layout = npy.read_header(lambda at, nbytes: os.pread(file.fileno(), nbytes, at))
        if layout.dtype.name not in dtypes:
            raise FormatError(f"it holds {layout.dtype}, not {' or '.join(dtypes)}")
        if layout.shape != (count,):
            raise FormatError(f"its shape is {layout.shape}, and {_MANIFEST} calls for ({count},)")
        if layout.offset + layout.nbytes > path.stat().st_size:
            raise FormatError("it is cut short")
    except FormatError as error:
        raise FormatError(f"cannot read {path}: {error}") from None
    return FlatFile(path, layout.dtype, layout.offset, count)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
