import functools
from pathlib import Path

import pytest

from warpstore.checker.programs import build
from warpstore.errors import CompileError

HERE = Path(__file__).parent


@pytest.fixture(autouse=True, scope="session")
def _needs_nvcc():
    try:
        build._find_nvcc()
    except CompileError:
        pytest.skip("whole programs need nvcc")


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Builds a program from this folder's files and any flags, once for each device."""

    @functools.cache
    def program(device, *words):
        sources = [HERE / word for word in words if not word.startswith("-")]
        flags = [word for word in words if word.startswith("-")]
        return build.build(sources, flags, tmp_path_factory.mktemp("a program"), device)

    return program
