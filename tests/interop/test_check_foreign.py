"""What the adapters of Numba, CuPy and Triton share, with stand-ins for the libraries."""

import datetime
import functools
import importlib
import sys
import threading
from pathlib import Path

import pytest
from checking import assert_clean
from foreign import assert_races_at, assert_unchecked

import warpstore as ws
from warpstore.checker import engine, plugins, variants
from warpstore.checker.adapters import patcher
from warpstore.checker.adapters.cupy_ptx import find_literal
from warpstore.checker.adapters.kernels import ForeignKernel, cached_kernel, escape_path, pack_word
from warpstore.checker.adapters.launches import divert
from warpstore.checker.analysis.origins import is_user_file
from warpstore.checker.options import Options
from warpstore.checker.supervision import Supervisor
from warpstore.monkeypatch import swapped
from warpstore.ptx.paths import unescape
from warpstore.runtime.kernel import loaded
from warpstore.runtime.observer import Request, Span

ADAPTER = """
from warpstore.checker.adapters.patcher import Patch

def patches():
    import some_library
    doubled = lambda launch: lambda: 2 * launch()
    return [Patch(some_library, "launch", doubled), Patch(some_library, "other", doubled)]
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Imports a module whose `launch()` gives 1, and twice that for each time it is patched."""
    (tmp_path / "some_library.py").write_text("launch = other = lambda: 1")
    (tmp_path / "some_adapter.py").write_text(ADAPTER)
    monkeypatch.syspath_prepend(tmp_path)
    patches = patcher.Patcher({"some_library": "some_adapter"})
    monkeypatch.setattr(plugins, "registered", [*plugins.registered, patches.during])
    yield functools.partial(importlib.import_module, "some_library")
    for name in ("some_library", "some_adapter"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("imported_before", [False, True])
def test_a_library_is_patched_once_and_only_while_a_check_is_open(library, imported_before):
    finders = list(sys.meta_path)
    if imported_before:
        library()
    with ws.check(raises=False):
        assert ("some_library" in sys.modules) == imported_before
        with ws.check(raises=False):
            assert library().launch() == 2
        assert library().launch() == 2
    assert (library().launch(), sys.meta_path) == (1, finders)
    assert type(library().__spec__.loader).__name__ == "SourceFileLoader"


def test_it_stays_patched_for_a_check_that_outlives_the_first(library):
    opened, may_close = threading.Event(), threading.Event()

    def hold_a_check():
        with ws.check(raises=False):
            opened.set()
            may_close.wait(60)

    with ws.check(raises=False):
        (thread := threading.Thread(target=hold_a_check)).start()
        opened.wait(60)
    during = library().launch()
    may_close.set()
    thread.join()
    assert (during, library().launch()) == (2, 1)


def test_a_library_that_cannot_be_patched_is_a_gap(library):
    del library().other
    with ws.check(raises=False) as report:
        assert library().launch() == 1
    assert_unchecked(report, "launches by this some_library cannot be seen")


def test_a_compiled_class_is_patched_and_restored():
    with swapped(datetime.timezone, "__repr__", lambda _: "?"):
        assert repr(datetime.UTC) == "?"
    assert repr(datetime.UTC) == "datetime.timezone.utc"
    with pytest.raises(TypeError, match="immutable"):
        datetime.timezone.__repr__ = None


SOURCE = """
__device__ int launches;
__constant__ int step = 1;
extern "C" __global__ void k(int* x, int racy) {
  __shared__ int last;
  last = threadIdx.x;
  x[threadIdx.x] += step;
  if (!racy) __syncthreads();
  x[64 + threadIdx.x] = x[63 - threadIdx.x];
  x[130 + threadIdx.x] = *(volatile int*)&last;
  if (threadIdx.x == 0) x[129] = ++launches;
}"""


@functools.cache
def kernels_on(dev):
    """A kernel that stands for a library's, the checker's view of it, and its variables."""
    native = dev.compile(SOURCE, "k")
    memories = {name: loaded(native).function.variable(name) for name in ("launches", "step")}
    find = {name: range(m.address, m.address + m.nbytes) for name, m in memories.items()}.get
    return native, ForeignKernel(dev, "k", loaded(native).compiled.ptx, "k", find=find), memories


class Launcher:
    def __init__(self, dev):
        self.native, self.kernel, _ = kernels_on(dev)
        self.x, self.native_launches = dev.zeros(194, "int32"), 0

    def __call__(self, racy=0, describe=None):
        address = self.x._memory.address
        launch = self.kernel.configure(
            [1], [64], [pack_word(address), pack_word(racy)], 0, 0, False
        )
        spans = [Span(address, self.x.nbytes, "x")]
        request = Request(self.kernel, launch, spans, private_shared=True)

        def natively():
            self.native_launches += 1
            loaded(self.native).function.launch(launch)

        divert("k", describe or (lambda: request), natively)

    @property
    def launches(self):
        return self.x.numpy()[0]


def test_barriers_order_global_memory_though_shared_memory_is_private(dev):
    launch = Launcher(dev)
    with ws.check() as report:
        launch()
    assert_clean(report)
    with pytest.raises(ws.RaceError), ws.check(stop_at_first=True) as report:
        launch(racy=1)
    assert_races_at(report, {("k.cu", 7), ("k.cu", 9)})
    assert (launch.launches, launch.native_launches) == (2, 0)


def test_a_checked_launch_uses_the_librarys_variables(dev):
    launch = Launcher(dev)
    launch()
    before = launch.x.numpy()[129]
    with ws.check():
        launch()
    launch()
    assert launch.x.numpy()[129] == before + 2


def test_a_launch_that_is_not_selected_runs_natively(dev):
    launch = Launcher(dev)
    with ws.check(kernels="other", raises=False) as report:
        launch(describe=lambda: 1 / 0)
    assert (report.launches, launch.native_launches) == (0, 1)
    assert report.gaps == ["no kernel that matches was launched (other)"]


@pytest.mark.parametrize("error", [ws.CompileError("no luck"), KeyError("no luck")])
def test_a_launch_that_the_checker_fails_on_runs_once(dev, error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(engine, "variant_for", fail)
    launch = Launcher(dev)
    with ws.check(raises=False) as report:
        launch()
    assert_unchecked(report, "no luck")
    assert (launch.launches, launch.native_launches) == (1, 1)


def test_a_launch_that_cannot_be_described_is_a_gap_for_the_command_too(dev):
    launch, reports = Launcher(dev), []

    def program():
        with ws.check(raises=False) as report:
            launch(describe=lambda: launch.kernel.configure([1], [1], [b"1", b""], 0, 0, False))
        reports.append(report)
        return 0

    (supervisor := Supervisor(Options(), print, print)).run(lambda: program)
    assert_unchecked(reports[0], "parameter 1 has 8 bytes, and was given 1")
    assert list(supervisor.report.gaps) == [*reports[0].gaps, "no launch was checked"]
    assert (launch.launches, launch.native_launches) == (1, 1)


def test_a_kernel_whose_state_or_callees_are_out_of_reach_is_refused_once(dev):
    attempts, owner = [], Launcher(dev)

    def build():
        attempts.append(1)
        return ForeignKernel(dev, "k", loaded(owner.native).compiled.ptx, "k")

    for _ in range(2):
        with pytest.raises(ValueError, match="its variable launches is not in the module"):
            cached_kernel(owner, "k", build)
    assert len(attempts) == 1
    ptx = """.version 8.0\n.target sm_75\n.entry k() {
        .reg .b64 %f; any: .callprototype _ (); call %f, (), any; }"""
    with pytest.raises(ValueError, match="calls through a pointer"):
        ForeignKernel(dev, "k", ptx, "k")
    with pytest.raises(ValueError, match="launches other kernels"):
        ForeignKernel(dev, "k", ".version 8.0\n.entry k() { call __cudaCDP2LaunchDeviceV2; }", "k")


def test_a_string_is_found_in_its_file():
    path, line = find_literal(SOURCE, None)
    assert Path(path).read_text().split("\n")[line - 1] == 'SOURCE = """'
    assert find_literal(SOURCE.upper(), None) is None


def test_any_path_survives_in_ptx():
    path = '/a "b"\\1\n/é.py'
    assert (unescape(escape_path(path)), '"' in escape_path(path)) == (path, False)


def test_a_librarys_files_are_told_by_more_than_a_folders_name(tmp_path):
    for name in ("site/triton/language/semantic.py", "ours/triton/language/kernels.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert not is_user_file(str(tmp_path / "site/triton/language/standard.py"))
    assert not is_user_file(importlib.util.find_spec("numba").origin)
    assert is_user_file(str(tmp_path / "ours/triton/language/kernels.py"))


def test_instrumenting_one_kernel_delays_no_launch_of_another(dev, monkeypatch):
    instrument, reached, resume = variants.instrument, threading.Event(), threading.Event()
    timed_out = []

    def slow(*arguments, **options):
        if threading.current_thread() is thread:
            reached.set()
            timed_out.append(not resume.wait(60))
        return instrument(*arguments, **options)

    monkeypatch.setattr(variants, "instrument", slow)
    first, second = Launcher(dev), Launcher(dev)
    first.native, first.kernel, _ = kernels_on.__wrapped__(dev)  # it has no variant yet
    with ws.check() as report:
        (thread := threading.Thread(target=first)).start()
        assert reached.wait(60)
        second()
        resume.set()
        thread.join()
    assert (timed_out, report.launches) == ([False], 2)
