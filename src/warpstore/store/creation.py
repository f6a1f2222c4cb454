"""Creating a store's folder and files, or replacing an old store's. Needs no device."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from warpstore.errors import CorruptionError, FormatError
from warpstore.io.atomic_create import is_temporary
from warpstore.io.datafile import DataFile
from warpstore.io.descriptors import naming, open_regular
from warpstore.io.locks import FileLock
from warpstore.log.wal import WriteAheadLog
from warpstore.store import commit_counter
from warpstore.store.folder import locking, log_contents, sync_names
from warpstore.store.format import KEYS, LOG, MAGIC, PAGE, ROWS, Geometry
from warpstore.store.manifest import Manifest


@contextlib.contextmanager
def creating(path: str, geometry: Geometry, *, overwrite: bool) -> Iterator[None]:
    """Create the files, the log last. A new store is removed again if the block fails."""
    with contextlib.ExitStack() as on_failure:
        try:
            _lay_out(Path(path), geometry, overwrite, on_failure)
            yield
        except OSError as error:
            if error.errno in (errno.EBUSY, errno.EEXIST):  # another process has been quicker
                on_failure.pop_all()
            raise
        on_failure.pop_all()


def _lay_out(
    folder: Path, geometry: Geometry, overwrite: bool, on_failure: contextlib.ExitStack
) -> None:
    if not folder.is_dir():
        with naming(str(folder)):
            folder.mkdir()
        on_failure.callback(_remove, folder)
    _refuse_unless_free(folder, overwrite)
    if not any(os.path.lexists(folder / name) for name in (ROWS, KEYS, LOG)):
        for name in (ROWS, KEYS, LOG):
            on_failure.callback(_remove, folder / name)
    with contextlib.ExitStack() as locks:
        descriptors = []
        for name in (ROWS, KEYS):
            with naming(str(folder / name)):
                descriptors.append(
                    descriptor := open_regular(folder / name, os.O_RDWR | os.O_CREAT)
                )
            locks.callback(os.close, descriptor)
            with locking(str(folder)):
                locks.callback(FileLock(descriptor, str(folder)).release)
        sync_names(folder)
        # Count on from an old store's commit counter, which a crash may leave beside the new log.
        with contextlib.closing(DataFile(folder / KEYS)) as keys, naming(keys.path):
            os.fsync(keys.descriptor)  # or the disk may keep a counter that has been cut off
            contents = Manifest.first_contents(geometry, commit_counter.read(keys) or 0)
        WriteAheadLog.create(str(folder / LOG), contents, overwrite=overwrite)
        for descriptor in descriptors:
            with naming(str(folder)):
                os.ftruncate(descriptor, 0)


def _refuse_unless_free(folder: Path, overwrite: bool) -> None:
    """Raise unless the folder is empty, has an unfinished store, or may be overwritten."""
    names = {each.name for each in folder.iterdir() if not is_temporary(each.name)}
    names -= {name for name in names & {ROWS, KEYS} if not (folder / name).stat().st_size}
    if not names - {"lost+found"}:
        return
    if not overwrite:
        reason = "the folder is not empty; overwrite=True replaces a store"
    elif not _is_store(folder):
        reason = "the folder holds other things than a store, and only a store is overwritten"
    else:
        return
    raise FileExistsError(errno.EEXIST, reason, str(folder))


def _is_store(folder: Path) -> bool:
    """Return whether the folder has a store, of any version, even a damaged one."""
    if os.path.lexists(folder / LOG):
        try:
            with contextlib.closing(DataFile(folder / LOG)) as file:
                return (
                    log_contents(WriteAheadLog(file), str(folder))[0][: len(MAGIC)].tobytes()
                    == MAGIC
                )
        except CorruptionError:
            pass
        except FormatError:
            return False
    files = folder / ROWS, folder / KEYS
    return all(each.is_file() and not each.stat().st_size % PAGE for each in files)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()
