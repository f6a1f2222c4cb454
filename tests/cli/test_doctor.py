import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda.bindings.driver import CUdevice_attribute, CUresult

from warpstore import scratch
from warpstore.compiler import installation, linker, nvrtc, toolkit
from warpstore.errors import DeviceError
from warpstore.runtime import diagnosis

OK = CUresult.CUDA_SUCCESS


def driver(version=13000, start=OK, major=9, pools=1):
    attributes = {"MAJOR": major, "SUPPORTED": pools}

    def get_version():
        if version is None:
            raise RuntimeError("no libcuda")
        return OK, version

    return SimpleNamespace(
        CUresult=CUresult,
        CUdevice_attribute=CUdevice_attribute,
        cuDriverGetVersion=get_version,
        cuInit=lambda flags: (start,),
        cuDeviceGetCount=lambda: (OK, 1),
        cuDeviceGet=lambda ordinal: (OK, ordinal),
        cuDeviceGetName=lambda size, gpu: (OK, b"Model X\0   "),
        cuDeviceTotalMem=lambda gpu: (OK, 2**34),
        cuDeviceGetAttribute=lambda which, gpu: (OK, attributes.get(which.name.split("_")[-1], 0)),
    )


def test_a_working_device(run, dev):
    status, out, _ = run("doctor", "--device", dev.name)
    assert status == 0
    assert f"{dev} compiled and ran a kernel" in out
    for subject in (
        "driver",
        "GPU",
        "compiler",
        "file system",
        "zero-copy",
        "io_uring",
        "scratch",
        "code cache",
    ):
        assert re.search(f"^{subject}  ", out, re.MULTILINE)


def test_it_says_whether_files_can_be_pinned(run, dev, monkeypatch):
    def refuse(*arguments, writable):
        raise DeviceError("operation not supported")

    assert "of the OS cache directly" in run("doctor", "--device", dev.name).out
    monkeypatch.setattr(dev._runtime.backend, "pin", refuse)
    status, out, _ = run("doctor", "--device", dev.name)
    assert status == 0
    assert "not available (operation not supported)" in out


def test_a_missing_device_fails_and_a_bad_name_is_a_mistake(run):
    assert run("doctor", "--device", "cuda:99").status == 1
    assert run("doctor", "--device", "abacus").status == 2


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (driver(), r"cuda:0, Model X, 16 GiB, compute capability 9.0\ncompiler"),
        (driver(version=None), r"not found\n +-> .* install driver 580"),
        (driver(version=12040), r"CUDA 12.4, which is too old\n +-> .* install driver 580"),
        (driver(start=CUresult.CUDA_ERROR_NO_DEVICE), r"NO_DEVICE\)\n +-> Check "),
        (driver(major=7), r"capability 7.0\n +-> Use a GPU of capability 7.5"),
        (driver(pools=0), r"capability 9.0, no memory pools\ncompiler"),
    ],
    ids=["good", "no driver", "old driver", "no GPU", "old GPU", "no pools"],
)
def test_each_gap_has_advice(run, monkeypatch, machine, expected):
    monkeypatch.setattr(diagnosis, "driver", machine)
    monkeypatch.setattr("warpstore.backends.cuda.driver.cu", machine)
    assert re.search(expected, run("doctor", "--device", "cpu").out)


def test_each_compiler_library_is_named_with_its_path(run):
    out = run("doctor", "--device", "cpu").out
    for component in (toolkit.NVRTC, toolkit.NVJITLINK, toolkit.NVVM):
        path = re.escape(str(toolkit.path_of(component)))
        assert re.search(rf"{component.name} 13\.[\d.]+, {path}\n", out)
    assert re.search(r"^headers +CCCL.*cccl\nbindings +cuda-bindings 1", out, re.MULTILINE)


def test_a_compiler_newer_than_the_linker_is_a_mismatch(run, monkeypatch):
    assembler = "{}.{}".format(*linker.version())
    monkeypatch.setitem(installation._VERSIONS, toolkit.NVVM, lambda: (13, 99))
    status, out, _ = run("doctor", "--device", "cpu")
    assert status == 0
    assert f"NVVM 13.99 is newer than nvJitLink {assembler}\n" in out
    assert f"pip install 'nvidia-nvvm=={assembler}.*'" in out


def test_headers_older_than_the_compiler_are_a_mismatch(run, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 99))
    out = run("doctor", "--device", "cpu").out
    assert re.search(r"headers 13.\d+ are older than NVRTC 13.99\n.*runtime==13.99.\*'", out)


def test_a_pytorch_for_another_cuda_is_shown(run, monkeypatch, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.9.1'\ncuda: str = '12.8'\n")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert "2.9.1, built for CUDA 12.8; it uses its own" in run("doctor", "--device", "cpu").out


@pytest.fixture
def mounts(tmp_path, monkeypatch):
    def mount(table):
        (tmp_path / "mounts").write_text(table)
        monkeypatch.setattr(scratch, "_MOUNTS", tmp_path / "mounts")

    return mount


def test_slow_and_volatile_file_systems_have_advice(run, mounts, scratch_folder):
    mounts(f"server:/ / nfs4 rw 0 0\nnone {scratch_folder} tmpfs rw 0 0\n")
    out = run("doctor").out
    assert re.search(r"is on nfs4, .*\n +-> Random reads may be slow", out)
    assert re.search(r"is on tmpfs, .*\n +-> Files here take up memory: set TMPDIR", out)


def test_scratch_files_avoid_memory_unless_told(mounts, monkeypatch, tmp_path):
    default = tmp_path / "t m p"
    default.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(default))
    monkeypatch.delenv("TMPDIR")
    mounts("a / ext4 rw 0 0\n")
    assert scratch.directory() == default
    escaped = str(default).replace(" ", r"\040")
    mounts(f"a / ext4 rw 0 0\nb {escaped} tmpfs rw 0 0\n")
    assert scratch.directory() in (Path("/var/tmp"), Path())
    monkeypatch.setenv("TMPDIR", str(default))
    assert scratch.directory() == default
