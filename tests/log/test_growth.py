"""The file's size, under changes that go on and on."""

import numpy as np
import pytest
from logs import KINDS, Call, Script, append, contents, stored

import warpstore as ws
from warpstore.log import frames, writer
from warpstore.log.format import FRAMES_START


@pytest.fixture
def tmp_path(folder_in_memory):
    return folder_in_memory


@pytest.fixture
def reach(system):
    """The ends of all writes."""
    ends = []

    def pwrite(real, descriptor, memory, nbytes, position):
        ends.append(position + nbytes)
        return real(descriptor, memory, nbytes, position)

    system.replace("pwrite", pwrite)
    return ends


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("removal", [Call.CLEAR, Call.POP])
def test_one_kernel_appends_and_removes_with_no_call_from_python(dev, path, reach, kind, removal):
    calls = np.tile([[Call.APPEND], [removal]], (2000, 2))
    calls[:, 1] = Call.NOTHING
    calls[0, 1] = Call.APPEND if removal == Call.POP else Call.NOTHING  # for compactions to keep
    with ws.Log.create(path, partitions=2, kind=kind, device=dev) as log:
        assert Script(calls, 100).start(log).results()[:, 0].all()
        assert stored(path) == contents(log)
    assert len(reach) * 4096 > 3.5 * writer.SLACK
    assert max(reach) < 2 * writer.SLACK + (2 << 20)


def test_the_hosts_clear_gives_the_space_back(dev, path):
    with ws.Log.create(
        path, partitions=5, capacity="4MiB", durability="on_commit", device=dev
    ) as log:
        for _ in range(2):
            append(log, 4 << 20)
            log.commit()
            assert 20 << 20 < path.stat().st_size < 21 << 20
            log.clear()
            assert path.stat().st_size <= FRAMES_START + writer.SLACK
            assert stored(path) == contents(log) == [b""] * 5
    assert path.stat().st_size == FRAMES_START


def test_the_writes_of_a_large_commit_are_aligned(dev, path, reach):
    options = {"capacity": "1MiB", "durability": "on_commit", "device": dev}
    with ws.Log.create(path, partitions=13, **options) as log:
        append(log, 1, commit=True)
        append(log, 1_000_000)
        reach.clear()
        log.commit()
        assert min(reach) < FRAMES_START  # the mark
        assert [end % frames.LONGEST_FRAME for end in sorted(reach)[1:-1]] == [0, 0, 0]


def test_compaction_keeps_contents_larger_than_its_buffers(dev, path):
    with ws.Log.create(
        path, partitions=3, capacity="5MiB", durability="on_commit", device=dev
    ) as log:
        append(log, [5_000_001, 0, 4_000_003])
        sizes = []
        for seed in range(14):
            Script([[Call.DROP], [Call.APPEND]], [4_000_000, 7, 2_000_001], seed=seed).start(log)
            log.commit()
            sizes.append(path.stat().st_size)
        assert stored(path) == contents(log)
    assert max(sizes) < 60 << 20
    assert sizes != sorted(sizes)


@pytest.mark.usefixtures("little_slack")
def test_compaction_that_meets_damage_fails_the_log(dev, path):
    log = ws.Log.create(path, partitions=1, device=dev)
    append(log, 9)
    with path.open("r+b") as file:
        file.seek(FRAMES_START + 41)
        file.write(b"rot")
    Script(np.tile([[Call.APPEND], [Call.POP]], (5, 1)), 4).start(log)
    for call in (log.sizes, log.close):
        with pytest.raises(ws.CorruptionError, match=f"at byte {FRAMES_START}"):
            call()
