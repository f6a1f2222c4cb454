"""Making files that appear whole, durably, or not at all."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from warpstore.errors import StorageError
from warpstore.files import datafile
from warpstore.files.datafile import DataFile


class Blueprint(NamedTuple):
    path: str
    size: int
    contents: Mapping[int, bytes]  # by position. The rest is a hole, and reads as zeros


@contextlib.contextmanager
def created(blueprints: Sequence[Blueprint], *, overwrite: bool) -> Iterator[list[DataFile]]:
    """Gives the files, locked, which take their names once the block has succeeded.

    The block takes over the job of closing them.
    """
    # Through any link, as open() would write.
    targets = [Path(os.path.realpath(each.path)) for each in blueprints]
    if len(set(targets)) < len(targets):
        raise ValueError("the paths must name different files")
    drafts = [each.with_name(f".warpstore-{secrets.token_hex(8)}") for each in targets]
    with contextlib.ExitStack() as always:
        for blueprint, target, draft in zip(blueprints, targets, drafts, strict=True):
            _clear_the_way(blueprint.path, target, overwrite, always)
            always.callback(_remove, draft)
        with contextlib.ExitStack() as on_failure:
            files = [_fill(*pair, on_failure) for pair in zip(blueprints, drafts, strict=True)]
            datafile.sync(files)
            on_failure.pop_all()
        yield files
        with contextlib.ExitStack() as on_failure:
            for blueprint, target, draft in zip(blueprints, targets, drafts, strict=True):
                with _naming(blueprint.path):
                    if not _publish(draft, target, overwrite):
                        on_failure.callback(_remove, target)
            for folder in {target.parent for target in targets}:
                with _naming(str(folder)):
                    _sync_folder(folder)
            on_failure.pop_all()


def _clear_the_way(path: str, target: Path, overwrite: bool, stack: contextlib.ExitStack) -> None:
    """A writer of the old file would go on writing to one with no name, so its lock is held."""
    if os.path.lexists(target):
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "the file exists, and overwrite is False", path)
        old = datafile.open_regular(path, os.O_RDWR)
        stack.callback(os.close, old)
        datafile.lock(old, path)


def _fill(blueprint: Blueprint, draft: Path, on_failure: contextlib.ExitStack) -> DataFile:
    with _naming(blueprint.path):
        descriptor = datafile.open_regular(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            os.ftruncate(descriptor, blueprint.size)
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(descriptor, Path(blueprint.path).stat().st_mode & 0o777)
        finally:
            os.close(descriptor)
        file = DataFile(draft)
        on_failure.callback(file.close)
        file.path = blueprint.path
        file.add_writer()
    for position, data in blueprint.contents.items():
        file.write(position, data)
    return file


def _publish(draft: Path, target: Path, overwrite: bool) -> bool:
    """Whether a file was replaced. Unlike a rename, a link fails if the name has been taken."""
    if not overwrite:
        try:
            os.link(draft, target)
        except OSError as error:
            no_links = error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
            if not no_links or os.path.lexists(target):
                raise
        else:
            _remove(draft)
            return False
    existed = os.path.lexists(target)
    draft.replace(target)
    return existed


def _sync_folder(folder: Path) -> None:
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


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """An error names the user's path and not the draft."""
    try:
        yield
    except OSError as error:
        kind = StorageError if type(error) is OSError else type(error)
        raise kind(error.errno, error.strerror, path) from None
