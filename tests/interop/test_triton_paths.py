"""Triton's cache gives a copy of a project the PTX of the original. Reports name the copy."""

import importlib
import sys

import pytest
from foreign import assert_races_at, marked_in

import warpstore as ws

pytest.importorskip("triton")
import torch

IMPORTS = "import triton\nimport triton.language as tl\n"
HELPER = """
@triton.jit
def store(x):
    value = tl.load(x + 32 + tl.arange(0, 32))
    tl.device_assert(value != {bad}, "it is {bad}")
    tl.store(x + {slot}, tl.program_id(0))  # RACE
"""
KERNEL = """
import shipped.right.ops
from shipped.left.ops import store

@triton.jit(debug=True)
def kernel(x, epilogue: tl.constexpr):
    tl.store(x, tl.program_id(0))  # RACE
    store(x)
    shipped.right.ops.store(x)
    epilogue(x)
"""
FILES = {
    "main.py": KERNEL,
    "left/ops.py": HELPER.format(bad=1, slot=1),
    "right/ops.py": HELPER.format(bad=2, slot=2),
    "epilogue.py": HELPER.format(bad=3, slot=3),
}


@pytest.fixture
def copy(triton_device, tmp_path, monkeypatch):
    """The copy's folder, and a launch of its kernel, which the original has compiled already."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))

    def install(folder):
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(IMPORTS + text)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder.parent)
            main, epilogue = map(importlib.import_module, ["shipped.main", "shipped.epilogue"])
        for name in [each for each in sys.modules if each.startswith("shipped")]:
            del sys.modules[name]
        return lambda blocks, value=0: main.kernel[(blocks,)](
            torch.full([64], value, dtype=torch.int32), epilogue.store, num_warps=1
        )

    original, folder = tmp_path / "old" / "shipped", tmp_path / 'the "new" één' / "shipped"
    with ws.check():
        install(original)(1)
        launch = install(folder)
        assert str(original) in launch(1).asm["ptx"]
    return folder, launch


def test_races_are_in_the_copys_files(copy):
    folder, launch = copy
    with ws.check(raises=False) as report:
        launch(2)
    assert_races_at(report, set().union(*(marked_in(folder / name) for name in FILES)))


@pytest.mark.parametrize("dev", ["cpu"], indirect=True)  # a failed assertion ends a GPU's context
def test_failed_assertions_are_in_the_copys_files(cpu, copy):
    folder, launch = copy
    for value, name in enumerate(["left/ops.py", "right/ops.py", "epilogue.py"], 1):
        with pytest.raises(ws.KernelError) as raised, ws.check():
            launch(1, value)
        assert f"`it is {value}` failed at {folder / name}:7" in str(raised.value)
        assert "/old/" not in str(raised.value)
