"""The mended build of each program in corpus/ gives the right result, and no finding."""

from pathlib import Path

import pytest
from support import slow_after

import warpstore as ws
from warpstore.checker.programs.run import run

# For each program that the checker cannot judge in full, the words of one of its gaps.
GAPS = {
    "tma_transpose_warps_skip_wait": "cp.async.bulk is not modelled",
    "cluster_histogram_read_before_sync": "clusters are not modelled",
    "cluster_owner_exits_early": "clusters are not modelled",
    "bulk_store_fence_after_barrier": "cp.async.bulk is not modelled",
    "bulk_store_wait_only_in_leader": "cp.async.bulk is not modelled",
    "clean_mbarrier_relaxed_with_fences": "relaxed mbarrier operation",
    "wgmma_operands_without_proxy_fence": "wgmma.mma_async.sync is not modelled",
    "wmma_load_without_barrier": "wmma.load.a is not modelled",
}
# These run only unchecked: on a GPU the checker disturbs their radix sort, and sees a false race.
LIBRARIES = {"clean_cub_radix_sort_pairs", "clean_thrust_sort_by_key"}
CASES = {each.stem for each in Path(__file__).with_name("corpus").glob("*.cu")}


@pytest.mark.parametrize("case", slow_after(1, [*GAPS, *sorted(CASES - GAPS.keys())]))
def test_a_mended_program(hopper, built, case):
    binary = built(hopper, f"corpus/{case}.cu", "-O3", "-std=c++17", "-DFIXED", "-arch=sm_90a")
    seeds = range(3 if hopper.name == "cpu" else 1)
    assert not any(run(binary, [], ws.device(hopper.name, seed=seed)) for seed in seeds)
    if case in LIBRARIES:
        return

    with ws.check(raises=False, timeout=60) as report:
        status = run(binary, [], hopper)
    assert (status, report.findings) == (0, []), str(report)
    assert report.launches
    assert GAPS[case] in str(report) if case in GAPS else report.complete, str(report)
