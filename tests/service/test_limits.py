"""The cores and memory that a process takes for its own, under cgroups and beside other ranks."""

import mmap
import os

import pytest
from support import run_script

import warpstore as ws
from warpstore import limits
from warpstore.service.layout import Geometry

GIB = 1 << 30
LAUNCHER, WRAPPER = 100, 200


class Host:
    """A /proc and cgroup trees in a folder. The process's parent is its launcher."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.parent = folder, LAUNCHER
        self.cores = {0: 16, LAUNCHER: 16}
        monkeypatch.setattr(limits, "_PROC", folder / "proc")
        monkeypatch.setattr(os, "getppid", lambda: self.parent)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(self.cores[pid]))
        monkeypatch.setattr(limits, "_limited_cgroups", limits._limited_cgroups.__wrapped__)
        monkeypatch.setattr(limits, "_recent_sizes", limits._recent_sizes.__wrapped__)
        slurm = "SLURM_NODEID", "SLURM_CPUS_ON_NODE", "SLURM_PTY_PORT"
        for name in (*limits._RANK_COUNTS, *slurm, "TORCHELASTIC_RUN_ID"):
            monkeypatch.delenv(name, raising=False)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(f"{text}\n")

    def mount(self, controllers, own, root="/", launcher=None):
        """One hierarchy, at "c g". No controllers means version 2."""
        kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 none rw"
        mount = str(self.folder / "c g").replace(" ", r"\040")
        self.write(
            {
                "proc/self/mountinfo": f"36 27 0:32 {root} {mount} rw shared:4 - {kind}",
                "proc/self/cgroup": f"7:pids:/other\n3:{controllers}:{own}",
                f"proc/{LAUNCHER}/cgroup": f"3:{controllers}:{launcher or own}",
            }
        )


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_a_process_alone_leaves_two_cores(host, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "8")  # as in a batch script with no srun
    assert Geometry.for_gpu().threads == 14


@pytest.mark.parametrize("variable", limits._RANK_COUNTS)
def test_ranks_divide_the_cores(host, monkeypatch, variable):
    monkeypatch.setenv(variable, "8")
    assert (limits.usable_cores(), Geometry.for_gpu().threads) == (2, 1)


@pytest.mark.parametrize("text", ["", "0", "-3", "many", "²"])
def test_a_count_that_makes_no_sense_is_ignored(host, monkeypatch, text):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", text)
    assert limits.usable_cores() == 16


@pytest.mark.parametrize(("node", "cores"), [(0, 4), (2, 4), (3, 8)])
def test_slurm_gives_each_node_its_own_count(host, monkeypatch, node, cores):
    host.cores[LAUNCHER] = 128
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "16")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x3),2")
    monkeypatch.setenv("SLURM_NODEID", str(node))
    assert limits.usable_cores() == cores


@pytest.mark.parametrize("bound_to", [16, 64], ids=["its own cores", "a socket"])
def test_a_bound_rank_is_not_divided_twice(host, monkeypatch, bound_to):
    host.cores, host.parent = {0: bound_to, WRAPPER: bound_to, LAUNCHER: 128}, WRAPPER
    host.write(
        {
            f"proc/{WRAPPER}/environ": "A=1\0OMPI_COMM_WORLD_LOCAL_SIZE=8\0",
            f"proc/{WRAPPER}/status": f"Pid:\t{WRAPPER}\nPPid:\t{LAUNCHER}",
        }
    )
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert limits.usable_cores() == 16


@pytest.mark.parametrize(
    ("controllers", "files"),
    [
        ("", {"job/cpu.max": "650000 100000", "job/step/cpu.max": "max 100000"}),
        (
            "cpu,cpuacct",
            {
                "job/cpu.cfs_quota_us": 300000,
                "job/cpu.cfs_period_us": 50000,
                "job/step/cpu.cfs_quota_us": -1,
                "job/step/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize(("launcher", "share"), [("/job", 2), ("/daemon", 5)])
def test_a_quota_is_divided_if_the_ranks_share_it(
    host, monkeypatch, controllers, files, launcher, share
):
    host.mount(controllers, "/job/step", launcher=launcher)
    host.write({f"c g/{name}": text for name, text in files.items()})
    assert limits.usable_cores() == 6
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert limits.usable_cores() == share


@pytest.mark.parametrize(
    ("controllers", "own", "root", "name", "text"),
    [
        ("memory", "/slurm/job/step/task", "/", "slurm/job/memory.limit_in_bytes", GIB),
        ("memory", "/docker/abc", "/docker/abc", "memory.limit_in_bytes", GIB),
        ("memory", "/docker/abc/in", "/docker/abc", "in/memory.limit_in_bytes", GIB),
        ("memory", "/", "/", "memory.stat", f"cache 5\nhierarchical_memory_limit {GIB}"),
        ("", "/job/step", "/", "job/memory.max", GIB),
        ("", "/job/step", "/", "job/step/memory.high", GIB),
        ("", "/", "/", "memory.max", GIB),
    ],
)
def test_the_limit_of_any_cgroup_above_counts_as_the_size_of_memory(
    host, controllers, own, root, name, text
):
    host.mount(controllers, own, root)
    host.write({"c g/memory.max": "max", "c g/other/memory.limit_in_bytes": 5})
    assert limits.memory_bytes() > GIB
    host.write({f"c g/{name}": text})
    assert limits.memory_bytes() == GIB


@pytest.mark.parametrize(
    ("mapped", "stat", "pinned", "room"),
    [
        (1, None, 0, 32),
        (1, None, 30, 2),
        (31, None, 0, 20),  # as for a second rank, which adds nothing if its file is the same
        (52, None, 0, -1),
        (1, f"anon {6 * GIB}\nshmem {2 * GIB}\nfile_mapped {2 * GIB}", 1, 3),
        (1, f"rss 0\ntotal_rss {8 * GIB}\ntotal_mapped_file {5 * GIB}", 0, 1),
    ],
)
def test_the_room_to_pin_counts_other_processes_and_cgroups(host, mapped, stat, pinned, room):
    sizes = {"MemAvailable": 64, "Mapped": mapped, "Shmem": 3, "ShmemPmdMapped": 9}
    host.write({"proc/meminfo": "\n".join(f"{name}: {n << 20} kB" for name, n in sizes.items())})
    host.mount("", "/")
    if stat:
        host.write({"c g/memory.max": 16 * GIB, "c g/memory.stat": stat})
    assert limits.room_to_pin(pinned * GIB) == room * GIB
    assert not limits.must_unpin(pinned * GIB)
    assert limits.must_unpin((7 if stat else 49) * GIB)


def test_spawned_workers_divide_the_cores(cpu, tmp_path):
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):  # noqa: PTH110
        pytest.skip("this kernel does not list a process's children")
    (tmp_path / "ranks.py").write_text("""
import os
from warpstore import limits
def rank(barrier):
    os.sched_getaffinity, os.environ, limits._cpu_quotas = lambda pid: range(15), {}, lambda pid: {}
    barrier.wait()
    os.write(1, b"%d " % limits.usable_cores())
    barrier.wait()
""")
    script = """
import multiprocessing, sys
sys.path.append(sys.argv[1])
import ranks
spawn = multiprocessing.get_context("spawn")
barrier = spawn.Barrier(3)
for _ in range(3):
    spawn.Process(target=ranks.rank, args=[barrier]).start()
for child in multiprocessing.active_children():
    child.join()
"""
    done = run_script(script, cpu, tmp_path)
    assert done.stdout.split() == ["5"] * 3, done.stderr


def test_the_cpu_device_refuses_more_than_a_host_that_overcommits_has(cpu, monkeypatch):
    def overcommitting(descriptor, nbytes, *, flags, real=mmap.mmap):
        return real(descriptor, nbytes, flags=flags | 0x4000)  # MAP_NORESERVE

    monkeypatch.setattr(mmap, "mmap", overcommitting)
    with pytest.raises(ws.CapacityError, match="memory and swap"):
        cpu.zeros(limits.memory_and_swap() + 1, "uint8")


@pytest.mark.parametrize(("tasks", "ranks"), [(1, 8), (2, 4), (2, 2)])
@pytest.mark.parametrize("is_bound", [False, True])
def test_torchrun_divides_the_share_of_its_slurm_task(host, monkeypatch, tasks, ranks, is_bound):
    own = 64 // tasks if is_bound else 64
    host.cores, host.parent = {0: own, WRAPPER: own, LAUNCHER: 64}, WRAPPER
    host.write(
        {
            f"proc/{WRAPPER}/environ": f"SLURM_STEP_TASKS_PER_NODE={tasks}\0",
            f"proc/{WRAPPER}/status": f"PPid:\t{LAUNCHER}",
        }
    )
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", str(tasks))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert limits.usable_cores() == 64 // (tasks * ranks)


@pytest.mark.parametrize(("has_terminal", "cores"), [(True, 16), (False, 2)])
def test_an_interactive_slurm_shell_is_alone(host, monkeypatch, has_terminal, cores):
    monkeypatch.setattr(os, "isatty", lambda descriptor: has_terminal)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    monkeypatch.setenv("SLURM_PTY_PORT", "40000")
    assert limits.usable_cores() == cores


def test_a_launcher_on_reserved_cores_does_not_starve_its_ranks(host, monkeypatch):
    host.cores[LAUNCHER] = 2
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "128")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    assert limits.usable_cores() == 16
