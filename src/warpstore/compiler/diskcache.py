"""The on-disk cache of compiled code, keyed by a digest of all its inputs.

It is only an optimisation: an entry that is damaged or cannot be written is rebuilt.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("WARPSTORE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warpstore"


def cached(kind: str, inputs: Iterable[str | bytes], build: Callable[[], bytes]) -> bytes:
    """Return the cached result for these inputs, or call `build` and cache its result."""
    path = directory() / kind / _digest(inputs)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        payload = stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() == stored[:_CHECKSUM_BYTES]:
            return payload
    payload = build()
    with contextlib.suppress(OSError):
        _replace(path, hashlib.sha256(payload).digest() + payload)
    return payload


def _digest(inputs: Iterable[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in inputs:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
