"""Which compilers are used, whatever else is installed or loaded."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from support import run_script

import warpstore as ws
from warpstore.compiler import cuda_cpp, linker, numba_cuda, nvvm, toolkit

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
# What PyTorch's releases from 2.10 to 2.16 require, or bring with them.
BESIDE_PYTORCH = {
    "cuda-bindings": ["12.9.4", "13.0.3", "13.5.1"],
    "nvidia-cuda-nvrtc": ["13.0.88", "13.2.86"],
    "nvidia-cuda-runtime": ["13.0.96", "13.2.86"],
    "nvidia-nvjitlink": ["13.0.88", "13.5.79"],
    "nvidia-cuda-cccl": ["13.3.5.0.6"],
}


def test_the_requirements_admit_what_pytorch_installs():
    ours = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["jit"])
    allowed = {each.name: each.specifier for each in ours}
    for name, releases in BESIDE_PYTORCH.items():
        assert list(allowed[name].filter(releases)) == releases


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_libraries_of_another_cuda_are_neither_used_nor_displaced(dev, tmp_path, monkeypatch):
    names = "nvrtcVersion", "nvrtcCreateProgram", "nvrtcGetNumSupportedArchs", "nvJitLinkCreate"
    (tmp_path / "old.c").write_text("".join(f"int {name}() {{ return 12; }}" for name in names))
    subprocess.run(["cc", "-shared", "-fPIC", "old.c", "-o", "old.so"], cwd=tmp_path, check=True)
    monkeypatch.setenv("WARPSTORE_CACHE_DIR", str(tmp_path / "cache"))
    script = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)  # as PyTorch loads its own
import warpstore as ws
from warpstore.compiler.cuda_cpp import compile_unit
from warpstore.compiler.linker import link_to_ptx
unit = compile_unit('extern "C" __global__ void k() {}', "k.cu", 90)
assert ".entry k" in link_to_ptx([unit], 90)
assert not hasattr(ctypes.CDLL(None), "nvrtcCompileProgram")
assert not hasattr(ctypes.CDLL(None), "nvJitLinkComplete")"""
    done = run_script(script, dev, tmp_path / "old.so")
    assert done.returncode == 0, done.stderr


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a file on an empty machine, with `site` on sys.path and CUDA_HOME at `cuda`."""

    def make(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    roots = toolkit._roots
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setattr(toolkit, "_roots", lambda: (e for e in roots() if tmp_path in e.parents))
    for name in ("find", "load", "identity"):
        monkeypatch.setattr(toolkit, name, getattr(toolkit, name).__wrapped__)
    return make


def test_wheels_come_first_and_only_cuda_13_counts(install):
    install("site/nvidia/cuda_nvcc/nvvm/lib64/libnvvm.so.4")
    in_toolkit = install("cuda/nvvm/lib64/libnvvm.so.4")
    install("cuda/lib64/libcudart.so.12")
    with pytest.raises(ws.CompileError, match=r"NVVM for CUDA 13 was not found.*nvidia-nvvm"):
        toolkit.load(toolkit.NVVM)
    install("cuda/lib64/libcudart.so.13")
    assert toolkit.path_of(toolkit.NVVM) == in_toolkit
    in_wheel = install("site/nvidia/cu13/lib/libnvvm.so.4")
    assert toolkit.path_of(toolkit.NVVM) == in_wheel
    with pytest.raises(ws.CompileError, match="NVVM did not load"):
        toolkit.load(toolkit.NVVM)


@pytest.mark.parametrize("component", [toolkit.NVRTC, *toolkit.HEADERS], ids=lambda c: c.name)
def test_the_cache_key_changes_with_each_part_of_the_compiler(install, component):
    name = f"site/nvidia/cu13/{component.folders[0]}/{component.file}"
    install(name, "one release")
    before = cuda_cpp.toolchain_identity()
    install(name, "and the next")
    assert cuda_cpp.toolchain_identity() != before


@pytest.mark.parametrize("mix", ["NVVM newer than nvJitLink", "NVVM older than the GPU"])
def test_python_kernels_compile_with_compilers_of_mixed_releases(dev, path, monkeypatch, mix):
    pytest.importorskip("numba_cuda")
    cuda = numba_cuda.load()
    from warpstore.jit import compilation

    monkeypatch.setattr(compilation, "_toolchain", lambda real=compilation._toolchain: real() + mix)
    if mix == "NVVM older than the GPU":
        monkeypatch.setattr(nvvm, "supports", lambda architecture: architecture <= 80)
    else:
        monkeypatch.setattr(nvvm, "version", lambda: (13, 99))
        monkeypatch.delattr(linker, "link_to_ptx")

    @ws.jit
    def roots(x, out):
        out[cuda.grid(1)] = x[cuda.grid(1)] ** 0.5

    np.save(path, np.arange(32.0) ** 2)
    with ws.Cache("64KiB", device=dev) as cache:
        roots.launch(1, 32, cache.open(path), out := dev.zeros(32, "f8"))
    assert np.allclose(out.numpy(), np.arange(32))
