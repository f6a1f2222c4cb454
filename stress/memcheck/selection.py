"""A pytest plugin that selects the tests which can run under the sanitizer and launch on a GPU."""

import pytest

# The sanitizer is not told to follow children, which these tests kill, interrupt and make fault.
_STARTING_CHILDREN = {"run_script", "start_script", "subprocess"}


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[each for each in items if not _is_selected(each)])
    items[:] = filter(_is_selected, items)


def _is_selected(item: pytest.Item) -> bool:
    if not isinstance(item, pytest.Function) or item.get_closest_marker("no_memcheck"):
        return False
    uses_gpu = "dev" in item.fixturenames or hasattr(item.module, "needs_gpu_and")
    return uses_gpu and _STARTING_CHILDREN.isdisjoint(item.function.__code__.co_names)
