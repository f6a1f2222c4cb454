"""Atomic, durable file creation: write under a temporary name, sync, then link or rename."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from warpstore.io import datafile
from warpstore.io.datafile import DataFile
from warpstore.io.descriptors import naming, open_regular
from warpstore.io.locks import FileLock

_TEMPORARY_PREFIX = ".warpstore-"
_NO_LINKS = errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS


class FileSpec(NamedTuple):
    """The path, size and initial contents of a file to create."""

    path: str
    size: int
    contents: Mapping[int, bytes]  # by file offset; the rest is a hole, and reads as zeros


@contextlib.contextmanager
def created(file_specs: Sequence[FileSpec], *, overwrite: bool) -> Iterator[list[DataFile]]:
    """Create the files under temporary names, and yield them locked and synced.

    They get their final names when the block succeeds. The block owns them, and must close them.
    """
    new_files = [_NewFile(each) for each in file_specs]
    if len({each.target for each in new_files}) < len(new_files):
        raise ValueError("the paths must name different files")
    with contextlib.ExitStack() as cleanup:
        for new_file in new_files:
            new_file.reserve(overwrite, cleanup)
        with contextlib.ExitStack() as on_failure:
            files = [new_file.fill(on_failure) for new_file in new_files]
            datafile.sync(files)
            on_failure.pop_all()
        yield files
        with contextlib.ExitStack() as on_failure:
            for new_file, file in zip(new_files, files, strict=True):
                on_failure.callback(new_file.roll_back, file.identity)
                new_file.publish()
            for folder in {each.target.parent for each in new_files}:
                sync_folder(folder)
            on_failure.pop_all()
        for new_file in new_files:
            _remove(new_file.backup)


class _NewFile:
    """One new file, from its temporary name to its final name."""

    def __init__(self, file_spec: FileSpec) -> None:
        self._file_spec = file_spec
        self.target = Path(os.path.realpath(file_spec.path))  # follows symlinks, as open() does
        self._name = self.target.parent / f"{_TEMPORARY_PREFIX}{secrets.token_hex(8)}.new"
        self.backup = self._name.with_suffix(".old")  # the old file, until all are published
        self._old: os.stat_result | None = None  # the status of the file being replaced

    def reserve(self, overwrite: bool, cleanup: contextlib.ExitStack) -> None:
        """Check that the target may be created, and lock any file that it will replace.

        Without the lock, a writer of the old file would go on writing to an unlinked file.
        """
        path = self._file_spec.path
        cleanup.callback(_remove, self._name)
        if not os.path.lexists(self.target):
            return
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "the file exists; overwrite=True replaces it", path)
        with naming(path):
            old = open_regular(path, os.O_RDWR)
            cleanup.callback(os.close, old)
            cleanup.callback(FileLock(old, path).release)
            self._old = os.fstat(old)

    def fill(self, on_failure: contextlib.ExitStack) -> DataFile:
        """Create the temporary file with its contents, and return it open for writing."""
        path, size, contents = self._file_spec
        with naming(path):
            descriptor = open_regular(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            try:
                os.ftruncate(descriptor, size)
                if self._old and (self._old.st_mode ^ os.fstat(descriptor).st_mode) & 0o777:
                    os.fchmod(descriptor, self._old.st_mode & 0o777)
            finally:
                os.close(descriptor)
            file = DataFile(self._name)
            on_failure.callback(file.close)
            file.path = path
            file.add_writer()
        for position, data in contents.items():
            file.write(position, data)
        return file

    def publish(self) -> None:
        """Give the file its final name. A new name is linked, which fails if it now exists."""
        with naming(self._file_spec.path):
            if self._old:
                if not _link(self.target, self.backup):
                    self.target.replace(self.backup)
                self._name.replace(self.target)
            elif _link(self._name, self.target):
                _remove(self._name)
            elif os.path.lexists(self.target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            else:
                self._name.replace(self.target)

    def roll_back(self, identity: datafile.Identity) -> None:
        """Undo as much of `publish` as was done."""
        if os.path.lexists(self.backup):
            with contextlib.suppress(OSError):
                self.backup.replace(self.target)
                _remove(self.backup)  # rename keeps both names if they link to one file
        elif datafile.is_named(identity, self.target):
            _remove(self.target)


def is_temporary(name: str) -> bool:
    """Return whether `name` is a temporary name, which only a crash leaves behind."""
    return name.startswith(_TEMPORARY_PREFIX)


def _link(source: Path, name: Path) -> bool:
    """Make a hard link. Return False if the file system does not support them."""
    try:
        os.link(source, name)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return False
    return True


def sync_folder(folder: Path) -> None:
    """Make a directory's entries durable."""
    with naming(str(folder)):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL: the file system cannot sync directories
                raise
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
