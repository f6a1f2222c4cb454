import pytest

import warpstore as ws
from warpstore.checker.programs.clusters import ClusterRules
from warpstore.checker.programs.run import run
from warpstore.ptx import tree


@pytest.fixture
def program(hopper, built):
    return built(hopper, "clusters.cu", "-arch=sm_90")


def test_clusters_of_each_size_under_the_checker(hopper, program):
    with ws.check(raises=False, timeout=60) as report:
        assert run(program, ["sizes"], hopper) == 0
    assert (report.launches, report.findings, report.gaps) == (8, [], []), str(report)


def test_a_refused_cluster_gives_a_status_and_a_reason(hopper, program, capfd):
    assert run(program, ["refusals"], hopper) == 0
    assert capfd.readouterr().err.replace("warpstore: ", "").splitlines() == [
        "any_size was not launched: the grid (3, 1, 1) is not a multiple of the cluster (2, 1, 1)",
        "any_size was not launched: its clusters have 1 to 8 blocks, not 16; "
        "set cudaFuncAttributeNonPortableClusterSizeAllowed",
        "declared was not launched: this kernel needs clusters of (2, 2, 1), not (4, 1, 1)",
        "bounded was not launched: its clusters have 1 to 4 blocks, not 8",
        "unsized was not launched: this kernel needs cluster dimensions, and the launch has none",
    ]


def test_attributes_and_occupancy(hopper, program):
    assert run(program, ["queries"], hopper) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("how", "spaces"), [("independent", []), ("racy", ["shared"])])
def test_blocks_that_ignore_their_cluster_are_checked(hopper, program, how, spaces):
    with ws.check(raises=False, timeout=60) as report:
        assert run(program, [how], hopper) == 0
    assert [each.space for each in report.findings] == spaces
    assert report.gaps == []


def test_a_grid_that_counts_clusters_is_named():
    entry = tree.Function("entry", "_Z4tilev", directives=(tree.Directive("blocksareclusters"),))
    with pytest.raises(ws.DeviceError, match="tile is declared with __block_size__"):
        ClusterRules.of(entry)
