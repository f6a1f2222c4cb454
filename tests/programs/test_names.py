"""The names of kernels with as many template arguments as CUTLASS gives them."""

import shutil

import pytest

from warpstore.checker import text as report_text
from warpstore.ptx import names

TYPES = [f"Argument{number:03}" for number in range(100)]
LONG_SYMBOL = f"_Z1kI{''.join(f'{len(each)}{each}' for each in TYPES)}EvPi"
MANY = ", ".join(TYPES)


@pytest.mark.skipif(not shutil.which("c++filt"), reason="needs binutils")
def test_a_long_symbol_is_demangled():
    assert names.readable(LONG_SYMBOL) == f"k<{MANY}>"


def test_a_long_symbol_is_kept_without_binutils(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert names.readable(f"{LONG_SYMBOL}f") == f"{LONG_SYMBOL}f"


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("k<Tile<64, 8>, float>", "k<Tile<64, 8>, float>"),
        (f"k<{MANY}>", "k<...>"),
        (f"k<Gemm<Tile<{MANY}>, int>, 2>: a -> b", "k<Gemm<Tile<...>, int>, 2>: a -> b"),
        (f"a<{MANY}>::b<{MANY}>", "a<...>::b<...>"),
        (f"operator< {MANY}", f"operator< {MANY}"),
    ],
)
def test_long_template_arguments_are_abbreviated(text, short):
    assert names.abbreviate(text) == short


def test_a_report_abbreviates_the_names_in_its_gaps():
    gaps = [f"k<{MANY}, {stages}>: it did not run to its end" for stages in (4, 5)]
    lines = report_text.render([], gaps, 2, 0).splitlines()
    assert lines[:-1] == ["incomplete: k<...>: it did not run to its end"]
