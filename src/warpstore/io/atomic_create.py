"""Making files that appear whole, durably, or not at all."""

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

_DRAFT_PREFIX = ".warpstore-"
_NO_LINKS = errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS


class Blueprint(NamedTuple):
    path: str
    size: int
    contents: Mapping[int, bytes]  # by position. The rest is a hole, and reads as zeros


@contextlib.contextmanager
def created(blueprints: Sequence[Blueprint], *, overwrite: bool) -> Iterator[list[DataFile]]:
    """Gives the files, locked, which take their names once the block has succeeded.

    The block takes over the job of closing them.
    """
    drafts = [_Draft(each) for each in blueprints]
    if len({each.target for each in drafts}) < len(drafts):
        raise ValueError("the paths must name different files")
    with contextlib.ExitStack() as always:
        for draft in drafts:
            draft.reserve(overwrite, always)
        with contextlib.ExitStack() as on_failure:
            files = [draft.fill(on_failure) for draft in drafts]
            datafile.sync(files)
            on_failure.pop_all()
        yield files
        with contextlib.ExitStack() as on_failure:
            for draft, file in zip(drafts, files, strict=True):
                on_failure.callback(draft.withdraw, file.identity)
                draft.publish()
            for folder in {each.target.parent for each in drafts}:
                sync_folder(folder)
            on_failure.pop_all()
        for draft in drafts:
            _remove(draft.backup)


class _Draft:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self.target = Path(os.path.realpath(blueprint.path))  # through any link, as open() goes
        self._name = self.target.parent / f"{_DRAFT_PREFIX}{secrets.token_hex(8)}.new"
        self.backup = self._name.with_suffix(".old")  # the old file, until all are in place
        self._old: os.stat_result | None = None  # of the file that it replaces

    def reserve(self, overwrite: bool, always: contextlib.ExitStack) -> None:
        """A writer of the old file would go on writing to one with no name, so its lock is held."""
        path = self._blueprint.path
        always.callback(_remove, self._name)
        if not os.path.lexists(self.target):
            return
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "the file exists; overwrite=True replaces it", path)
        with naming(path):
            old = open_regular(path, os.O_RDWR)
            always.callback(os.close, old)
            always.callback(FileLock(old, path).release)
            self._old = os.fstat(old)

    def fill(self, on_failure: contextlib.ExitStack) -> DataFile:
        path, size, contents = self._blueprint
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
        """Unlike a rename, a link fails if the name has been taken meanwhile."""
        with naming(self._blueprint.path):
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

    def withdraw(self, identity: datafile.Identity) -> None:
        """Undo as much of publish() as was done."""
        if os.path.lexists(self.backup):
            with contextlib.suppress(OSError):
                self.backup.replace(self.target)
                _remove(self.backup)  # a rename leaves both names if they are of one file
        elif datafile.is_named(identity, self.target):
            _remove(self.target)


def is_draft(name: str) -> bool:
    """Whether it is a temporary name, which only a crash leaves behind."""
    return name.startswith(_DRAFT_PREFIX)


def _link(source: Path, name: Path) -> bool:
    """False if the file system has no links."""
    try:
        os.link(source, name)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return False
    return True


def sync_folder(folder: Path) -> None:
    with naming(str(folder)):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which means that this file system has no such sync
                raise
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
