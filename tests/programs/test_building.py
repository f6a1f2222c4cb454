import re
import shutil
import subprocess
from pathlib import Path

import pytest

import warpstore as ws
from warpstore.checker.programs import build, fatbin
from warpstore.checker.programs.flags import adapt
from warpstore.checker.programs.run import run

pytestmark = pytest.mark.slow

PARTS = ["parts/kernel.cu", "parts/callee.cu", "parts/main.c"]


def nvcc(*arguments):
    subprocess.run([build._find_nvcc(), *arguments], check=True, cwd=Path(__file__).parent)


def test_separate_device_code_in_a_debug_build(dev, built, capfd):
    binary = built(dev, *PARTS, "-rdc=true", "-G", "-DEXPECTED=1204", "-arch=sm_80", "-lcudart")
    assert run(binary, [], dev) == 0
    assert capfd.readouterr().out == "callee\nkernel\n" * 2


def test_a_project_s_own_build_needs_no_relinking(dev, tmp_path):
    objects, binary = tmp_path / "parts.a", tmp_path / "program"
    nvcc("-lib", "-rdc=true", "-arch=sm_75", "-DEXPECTED=1204", *PARTS, "-o", objects)
    nvcc("-arch=sm_75", "-cudart=shared", objects, "-o", binary)
    assert run(binary, [], dev) == 0

    nvcc("-arch=sm_75", objects, "-o", binary)
    with pytest.raises(ws.DeviceError, match="-cudart shared"):
        run(binary, [], dev)


def test_the_ptx_is_picked_from_a_fat_binary(tmp_path):
    def pack(*flags):
        nvcc("-fatbin", *flags, "-o", tmp_path / "code")
        code = (tmp_path / "code").read_bytes()
        return lambda offset, nbytes: code[offset : offset + nbytes]

    source = tmp_path / "k.ptx"
    body = "\n".join(f".global .u32 variable{n};" for n in range(100))
    source.write_text(f".version 8.0\n.target sm_75\n.address_size 64\n{body}\n")
    for mode in ("none", "speed", "size"):
        code = pack(source, "-arch=sm_75", f"--compress-mode={mode}")
        assert "variable99;" in fatbin.extract_ptx(code, 90)
    with pytest.raises(ws.CompileError, match=r"no PTX.*compute_90"):
        fatbin.extract_ptx(pack(source, "-gencode=arch=compute_75,code=sm_75"), 90)


@pytest.mark.parametrize(
    ("given", "adapted"),
    [
        ("-O3", "compute_90 -lineinfo -O3"),
        ("-arch native -G", "compute_90 -G"),
        ("-arch=sm_90a -cudart static", "compute_90a -lineinfo"),
        ("-gencode arch=compute_75,code=sm_75 -arch=sm_86 -G", "compute_86 -G"),
        ("-Xcompiler -shared -G", "compute_90 -Xcompiler -shared -G"),
    ],
)
def test_flags_ask_for_ptx_alone(given, adapted):
    target, *rest = adapted.split()
    assert adapt(given.split(), 90) == [f"-gencode=arch={target},code={target}", *rest]


@pytest.mark.parametrize("flags", [["-o", "x"], ["-c"], ["-arch"], ["-arch=hopper"]])
def test_flags_that_make_no_program_are_refused(flags):
    with pytest.raises(ValueError, match=flags[0].partition("=")[0]):
        adapt(flags, 90)


def test_no_text_reaches_a_shell_as_a_command(dev, tmp_path):
    source = tmp_path / "main (1).cpp"
    source.write_text("#include <string>\nint main() { return (N) + std::string(S).size(); }")
    binary = build.build([source], ["-D", "N=(1<<2)", '-DS="a;b"'], tmp_path, dev)
    assert run(binary, [], dev) == 7
    for flags in (["-DN=$(true)"], ["-I`true`"], ["-Xcompiler", "-DN;true"], ['-DN=\\";true']):
        with pytest.raises(ValueError, match="shell"):
            build.build([source], flags, tmp_path, dev)
    with pytest.raises(ValueError, match="shell"):
        build.build([source.rename(tmp_path / "$(true).cpp")], [], tmp_path, dev)


def test_a_failed_build_gives_the_log(dev, tmp_path):
    (tmp_path / "bad.cpp").write_text("int main() { return missing; }")
    with pytest.raises(ws.CompileError, match=r"bad\.cpp:1.*missing"):
        build.build([tmp_path / "bad.cpp"], [], tmp_path, dev)


@pytest.mark.parametrize("missing", ["g++", "nvcc"])
def test_a_missing_compiler_is_named(dev, tmp_path, monkeypatch, missing):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **at: name != missing and which(name, **at))
    with pytest.raises(ws.CompileError, match=rf"{re.escape(missing)}.* was not found"):
        build.build([Path(__file__).with_name("endings.cu")], [], tmp_path, dev)
