"""A proof is reused for other arrays of the same sizes, and only where it still holds."""

import textwrap

import numpy as np
import pytest
from checking import Case, assert_clean
from support import run_script

import warpstore as ws
from warpstore.checker import engine, proven_launches
from warpstore.runtime.buffer import address, subarray

PARAMETERS = "int* out, const int* in, int n"
STRAY = """#include <warpstore.cuh>
__global__ void stray(ws::Array<const int> y) { y[9]; }
__global__ void proven(int* out) { out[threadIdx.x] = 1; }"""
COPY = "int i = B * 32 + T; if (i < n) out[i] = in[i];"


@pytest.fixture
def calls(monkeypatch):
    """The steps that checked launches have taken."""
    taken = []

    def spy(name, step):
        return lambda run: (taken.append(name), step(run))[1]

    for name in ("start", "wait"):
        monkeypatch.setattr(
            engine._CheckedLaunch, name, spy(name, getattr(engine._CheckedLaunch, name))
        )
    return taken


def kinds_after_a_proof(dev, body, *arguments, n=64):
    kernel = Case(dev, body, parameters=PARAMETERS).kernel
    with ws.check(raises=False) as report:
        kernel.launch(2, 32, dev.zeros(64, "int32"), dev.zeros(64, "int32"), n)
        assert_clean(report)
        kernel.launch(2, 32, *(each() if callable(each) else each for each in arguments))
    return {each.kind for each in report.findings}


def test_other_arrays_need_no_analysis_and_no_wait(dev, calls):
    kernel, ones = Case(dev, COPY, parameters=PARAMETERS).kernel, dev.asarray(np.ones(50, "int32"))
    outs = [dev.zeros(50, "int32") for _ in range(3)]
    with ws.check() as report:
        for out in outs:
            kernel.launch(2, 32, out, ones, 50)
    assert (calls, report.launches) == (["start"], 3)
    assert all(out.numpy().all() for out in outs)


def test_tests_of_the_first_and_last_blocks_are_understood(dev, calls):
    body = "int i = B * 32 + T; if (i > 0 && i < n - 1) out[i] = in[i - 1] + in[i + 1];"
    kernel = Case(dev, body, parameters=PARAMETERS).kernel
    with ws.check():
        kernel.launch(4, 32, dev.zeros(120, "int32"), dev.zeros(120, "int32"), 120)
    assert calls == ["start"]


@pytest.mark.parametrize(
    ("body", "timeout"),
    [(COPY, 60), (COPY + "if (in[0]) __trap();", None)],
    ids=["timeout", "trap"],
)
def test_a_launch_that_could_fail_is_waited_for(dev, calls, body, timeout):
    kernel = Case(dev, body, parameters=PARAMETERS).kernel
    arrays = [dev.zeros(64, "int32") for _ in range(3)]
    with ws.check(timeout=timeout):
        for out in arrays[1:]:
            kernel.launch(2, 32, out, arrays[0], 64)
    assert calls == ["start", "wait"] * 2


def test_arrays_that_overlap(dev):
    pool = dev.zeros(65, "int32")
    views = subarray(pool, 1, (64,)), subarray(pool, 0, (64,))
    assert kinds_after_a_proof(dev, COPY, *views, 64) == {"unsynchronized"}


def test_a_shorter_array(dev):
    arrays = dev.zeros(60, "int32"), dev.zeros(64, "int32")
    assert kinds_after_a_proof(dev, COPY, *arrays, 64) == {"out-of-bounds"}


def test_another_number(dev):
    arrays = dev.zeros(64, "int32"), dev.zeros(64, "int32")
    body = "out[(B * 32 + T) * n] = 1;"
    assert "unsynchronized" in kinds_after_a_proof(dev, body, *arrays, 0, n=1)


def test_memory_that_nothing_has_written(dev):
    out, fresh = dev.zeros(64, "int32"), lambda: dev.empty(64, "int32")
    body = "out[B * 32 + T] = in[B * 32 + T] + 1;"
    assert kinds_after_a_proof(dev, body, out, fresh, 64) == {"uninitialized-read"}


def test_a_proof_that_read_an_address_is_not_reused(dev):
    body = r"""
    unsigned low; asm("ld.param.u32 %0, [k_param_1];" : "=r"(low));
    out[(B * 32 + T) * (1 - (low >> 2 & 1))] = 1;"""
    pool = dev.zeros(65, "int32")
    assert address(pool) % 8 == 0
    odd = subarray(pool, 1, (64,))
    assert "unsynchronized" in kinds_after_a_proof(dev, body, dev.zeros(64, "int32"), odd, 64)


def test_proofs_are_bounded(dev, calls, monkeypatch):
    monkeypatch.setattr(proven_launches, "MAX_PER_KERNEL", 2)
    kernel = Case(dev, COPY, parameters=PARAMETERS).kernel
    with ws.check():
        for n in (1, 2, 1, 3, 1):
            kernel.launch(1, 32, dev.zeros(4, "int32"), dev.zeros(4, "int32"), n)
    assert calls == ["start"] * 4


def test_a_proven_launch_in_a_worker_still_forwards_its_unraised_errors(path):
    script = f"""
        import concurrent.futures, multiprocessing, os
        import warpstore as ws

        def work():
            dev = ws.device("cpu")
            source = {STRAY!r}
            stray, proven = dev.compile(source, "stray"), dev.compile(source, "proven")
            y = ws.Cache("1MiB", device=dev).create({str(path)!r}, 4, "int32")
            proven.launch(1, 32, out := dev.zeros(32, "int32"))
            concurrent.futures.ThreadPoolExecutor(1).submit(stray.launch, 1, 1, y).result()
            proven.launch(1, 32, out)
            os._exit(0)

        with ws.check(raises=False, kernels="proven") as report:
            (worker := multiprocessing.get_context("fork").Process(target=work)).start()
            worker.join()
        assert ["no call raised its error" in gap for gap in report.gaps] == [True], report
    """
    done = run_script(textwrap.dedent(script), ws.device("cpu"))
    assert done.returncode == 0, done.stderr
