"""Runs at Python's startup under a race check, which puts this folder on PYTHONPATH.

A process that launches another library's kernels may never import warpstore, so this imports it
just before that library. Other processes pay nothing, and the user's own sitecustomize still runs.
"""

# pathlib is slow to import.
# ruff: noqa: PTH100, PTH118, PTH120
import os
import sys

_LIBRARIES = ("numba", "cupy", "triton")
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OWNERS = os.environ.get("WARPSTORE_CHECK", "")


class _JoinOnImport:
    def find_spec(self, name: str, path: object, target: object = None) -> object:
        if name not in _LIBRARIES:
            return None
        import importlib.util

        sys.meta_path = [each for each in sys.meta_path if not isinstance(each, _JoinOnImport)]
        try:
            _join()
        except Exception as error:
            print(f"warpstore: this process cannot be checked: {error!r}", file=sys.stderr)
            _report_failure()
        return importlib.util.find_spec(name)  # with the finders that are installed now


def _join() -> None:
    import importlib.machinery
    import importlib.util

    if not importlib.util.find_spec("warpstore"):  # it may be on only the parent's sys.path
        root = os.path.normpath(os.path.join(_FOLDER, *[os.pardir] * 4))
        spec = importlib.machinery.PathFinder.find_spec("warpstore", [root])
        if spec and spec.loader:
            sys.modules["warpstore"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["warpstore"])
    importlib.import_module("warpstore.checker.processes.discovery").join_ancestors()


def _report_failure() -> None:
    """Add a gap to the report, as journal.Link does, without importing warpstore."""
    import contextlib
    import socket

    for owner in _OWNERS.split(os.pathsep):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(b"%d" % os.getpid(), socket.MSG_DONTWAIT, f"\0{owner}")


def _run_user_sitecustomize() -> None:
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _FOLDER]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if _OWNERS:
        sys.meta_path.insert(0, _JoinOnImport())  # type: ignore[arg-type]
    _run_user_sitecustomize()
