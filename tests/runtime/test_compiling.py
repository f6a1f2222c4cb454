import pytest

import warpstore as ws
from warpstore.compiler import cuda_cpp

SET = "__global__ void set(int* out) { *out = VALUE; }"
PTX = """
.version 8.0
.target sm_75
.address_size 64
// .entry decoy(.param .u8 x)
.visible .entry store(.param .u64 out, .param .f32 value) {
  .reg .b64 p; .reg .f32 v;
  ld.param.u64 p, [out]; ld.param.f32 v, [value];
  st.f32 [p], v;
  ret;
}
"""


def value_of(dev, source=SET, name="set", **options):
    out = dev.zeros(1, "int32")
    dev.compile(source, name, **options).launch(1, 1, out)
    return out.numpy()[0]


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The compiler's runs, with an empty disk cache."""
    monkeypatch.setenv("WARPSTORE_CACHE_DIR", str(tmp_path / "cache"))
    runs, build = [], cuda_cpp._build
    monkeypatch.setattr(cuda_cpp, "_build", lambda *given: runs.append(given) or build(*given))
    return runs


def test_templates_and_namespaces(dev):
    source = "namespace n { template <class T, int K> __global__ void f(T* out) { *out = K; } }"
    assert value_of(dev, source, "n::f<int, -3>") == -3


def test_a_source_saved_on_windows(dev):
    assert (
        value_of(dev, "\ufeff// caf\u00e9\r\n#define VALUE \\\r\n 4\r\n" + SET + " // end\\") == 4
    )


def test_short_macros_do_not_reach_into_our_headers(dev):
    defines = dict.fromkeys(["T", "N", "K", "V", "BLOCK", "TILE", "SIZE"], 1) | {"VALUE": True}
    assert value_of(dev, "#include <warpstore.cuh>\n" + SET, defines=defines) == 1


def test_macros_leave_line_numbers_alone_and_can_turn_asserts_off(dev):
    source = "__global__ void set(T* out) {\n assert(false); *out = __LINE__; }"
    assert value_of(dev, source, defines={"T": "int", "NDEBUG": None}) == 2


def test_the_same_inputs_compile_once(dev, builds):
    assert [value_of(dev, defines={"VALUE": n}) for n in (1, 2, 1)] == [1, 2, 1]
    assert value_of(dev, options=["-DVALUE=3"]) == 3
    assert len(builds) == 3


def test_a_change_to_any_header_compiles_again(dev, builds, tmp_path):
    first, second = tmp_path / "first dir", tmp_path / "second"
    (second / "deep").mkdir(parents=True)
    first.mkdir()
    (second / "outer.h").write_text('#include "deep/inner.h"')
    source, seen = "#include <outer.h>\n" + SET, []
    for header, value in [
        (second / "deep/inner.h", 1),
        (second / "deep/inner.h", 2),
        (first / "outer.h", 3),
    ]:
        header.write_text(f"#define VALUE {value}")
        seen += [value_of(dev, source, include_dirs=[first, second]) for _ in range(2)]
    assert seen == [1, 1, 2, 2, 3, 3]
    assert len(builds) == 3


@pytest.mark.parametrize("how", ["macro", "option"])
def test_headers_that_cannot_be_traced_are_never_stale(dev, builds, tmp_path, how):
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        if how == "macro":
            source = f'#define HEADER "{tmp_path}/value.h"\n#include HEADER\n{SET}'
            assert value_of(dev, source) == value
        else:
            assert value_of(dev, "#include <value.h>\n" + SET, options=[f"-I{tmp_path}"]) == value


def test_a_damaged_or_unwritable_cache_is_only_slower(dev, builds, tmp_path, monkeypatch):
    value_of(dev, defines={"VALUE": 1})
    for entry in (tmp_path / "cache").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert value_of(dev, defines={"VALUE": 1}) == 1
    monkeypatch.setenv("WARPSTORE_CACHE_DIR", "/dev/null/cache")
    assert value_of(dev, defines={"VALUE": 1}) == 1
    assert len(builds) == 3


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("\n__global__ void k() { oops; }", "k", r'k\.cu\(2\): error: identifier "oops"'),
        ("__global__ void k() {", "k", 'expected a "}"'),
        ("__global__ void k() {}", "other", "no __global__ function other"),
        ("template <class T> __global__ void k(T) {}", "k", "needs its arguments"),
    ],
)
def test_a_compile_error_is_about_the_users_code(dev, source, name, message):
    with pytest.raises(ws.CompileError, match=message) as caught:
        dev.compile(source, name)
    assert "__ws" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"name": "set); int x = (1"},
        {"name": "../set"},
        {"source": "\0" + SET},
        {"defines": {"A B": 1}},
        {"defines": {"VALUE": "1\n#error"}},
        {"defines": {"VALUE": "1 \\"}},
        {"defines": {"VALUE": "1 /*"}},
        {"defines": ["VALUE=1"]},
        {"options": "-G"},
        {"include_dirs": ["/no/such/folder"]},
    ],
)
def test_text_that_is_not_what_it_should_be(dev, options):
    with pytest.raises((TypeError, ValueError), match=r"name|NUL|one line|dict|list|exist"):
        value_of(dev, **options)


def test_ptx(dev):
    out = dev.zeros(1, "float32")
    dev.load_ptx(PTX, "store").launch(1, 1, out, 2.5)
    assert out.numpy()[0] == 2.5
    with pytest.raises(ws.CompileError, match="its kernels: store"):
        dev.load_ptx(PTX, "decoy")
    with pytest.raises(ws.CompileError):
        dev.load_ptx(PTX.replace("[p], v;", "[p v;"), "store")
