"""A log that has lost acknowledged commits, or its file, says so."""

import errno
import os
import subprocess

import numpy as np
import pytest
from logs import DURABILITIES, KINDS, Call, Script, append, contents, stored, wait_for_mark
from power import Medium, Recorder

import warpstore as ws
from warpstore.io import deletion
from warpstore.io.datafile import DataFile
from warpstore.log import marks
from warpstore.log.format import BLOCK, FRAMES_START
from warpstore.service import ring, ring_consumer


@pytest.fixture
def tmp_path(folder_in_memory):
    return folder_in_memory


def stored_or_none(path, image):
    path.write_bytes(image)
    try:
        return stored(path)
    except ws.CorruptionError:
        return None


@pytest.mark.parametrize("durability", DURABILITIES)
def test_no_cut_or_zeroed_tail_of_a_killed_log_loses_a_commit_in_silence(
    ring_dev, path, durability
):
    with ws.Log.create(path, partitions=2, durability=durability, device=ring_dev) as log:
        for seed in range(5):
            append(log, 9, seed=seed)
            if durability == "on_commit":
                log.commit()
        image, whole, end = path.read_bytes(), contents(log), log._state._writer.end
    assert stored_or_none(path, image) == whole
    for size in (*range(FRAMES_START, end, BLOCK // 2), end - 8):
        assert stored_or_none(path, image[:size]) is None
        assert stored_or_none(path, image[:size].ljust(len(image), b"\0")) is None
    before = path.read_bytes()
    with pytest.raises(ws.CorruptionError):
        ws.Log.open(path, device=ring_dev)
    assert path.read_bytes() == before


@pytest.mark.parametrize("nbytes", [8, 70_000])
def test_kernels_that_never_pause_leave_a_size_that_shows_any_cut(
    dev, system, path, monkeypatch, nbytes
):
    """And no power cut on the way passes for damage."""
    monkeypatch.setattr(ring, "needs_thread", lambda backend: True)
    options = {"capacity": "1MiB", "durability": "on_commit", "device": dev}
    script = Script(np.tile([[Call.APPEND], [Call.COMMIT]], (12, 1)), nbytes)
    with ws.Log.create(path, partitions=1, **options) as log:
        medium, recorder = Medium(path.read_bytes()), Recorder(system)
        script.start(log).results()
        wait_for_mark(log)
        recorder.add("fdatasync")
        events, file_bytes = list(recorder.events), path.stat().st_size
    marked = [each for each in events if each.position == BLOCK]
    assert len({each.data[32:40] for each in marked}) <= 3
    assert file_bytes <= 1_000_000 + marks.MOST_UNMARKED_BYTES
    rng, synced = np.random.default_rng(0), 0
    for event in events:
        if event in marked and event.data[32:40] == medium.cached()[BLOCK + 32 : BLOCK + 40]:
            continue  # the kernel has paused, which it need not have
        if nbytes < BLOCK or len(medium.pending) > 1:
            assert all(stored_or_none(path, each) for each in medium.outcomes(rng))
        if (
            event.call == "pwrite"
            and event.position >= FRAMES_START
            and not is_zeros(event)
            and synced
        ):
            assert stored_or_none(path, medium.cached()[: synced - 1]) is None
        if event.call == "fdatasync":
            frames = [each for each in medium.pending if not is_zeros(each)]
            synced = max([synced, *(each.position + len(each.data) for each in frames)])
        medium = medium.after(event)
    assert synced > 12 * nbytes


def test_a_thread_that_is_stopped_first_writes_its_mark(dev, system, path, monkeypatch):
    """A repair stops it."""

    def fdatasync(real, descriptor):
        log._state.ring._words[ring_consumer.GENERATION // 8] = 0
        return 0

    monkeypatch.setattr(ring, "needs_thread", lambda backend: True)
    with ws.Log.create(path, partitions=1, device=dev) as log:
        append(log, 4)
        system.replace("fdatasync", fdatasync)
        assert Script(Call.APPEND, 4).start(log).results().all()
        log._state.ring.stop()
        image = path.read_bytes()
    assert stored_or_none(path, image[: FRAMES_START + BLOCK].ljust(len(image), b"\0")) is None


def is_zeros(event):
    return not any(event.data[:64])


def delete(path):
    path.unlink()


def replace(path):
    path.with_name("copy").write_bytes(path.read_bytes())
    path.with_name("copy").replace(path)


def hide_as_nfs_does(path):
    path.rename(path.with_name(".nfs000000000123abcd00000001"))


def hide_as_fuse_does(path):
    path.rename(path.with_name(".fuse_hidden0000000200000001"))


@pytest.mark.parametrize("harm", [delete, replace, hide_as_nfs_does, hide_as_fuse_does])
def test_a_kernel_is_not_acknowledged_into_a_deleted_file(ring_dev, path, harm, monkeypatch):
    if harm not in (delete, replace):
        nfs = deletion.SILLY_RENAME_FILE_SYSTEMS[0]
        monkeypatch.setattr(deletion, "_file_system_type", lambda descriptor: nfs)
    ws.Log.create(path, partitions=1, device=ring_dev).close()
    log = ws.Log.open(path, device=ring_dev)
    append(log, 4)
    harm(path)
    script = Script(Call.APPEND, 4).start(log)
    for call in (ring_dev.synchronize, log.commit, log.close):
        with pytest.raises(ws.StorageError, match="deleted or replaced while open") as caught:
            call()
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(path))
    assert not script.results().any()


@pytest.mark.parametrize("name", ["commit", "clear", "close"])
@pytest.mark.parametrize("is_committed", [False, True])
def test_no_call_from_python_succeeds_on_a_deleted_file(dev, path, name, is_committed):
    log = ws.Log.create(path, partitions=1, durability="on_commit", device=dev)
    append(log, 4, commit=is_committed)
    path.unlink()
    for call in {name: getattr(log, name), "close": log.close}.values():
        with pytest.raises(ws.StorageError, match="writes to it are lost"):
            call()


def test_a_log_with_nothing_to_commit_may_be_dropped_after_its_file(dev, path):
    log = ws.Log.create(path, partitions=1, device=dev)
    append(log, 4)
    path.unlink()
    log._state.release()
    with pytest.raises(ValueError, match="is closed"):
        log.sizes()


def test_the_type_of_a_file_system_is_what_stat_says(path):
    printed = subprocess.check_output(["stat", "--file-system", "--format=%t", path.parent])
    with path.open("w") as file:
        assert deletion._file_system_type(file.fileno()) == int(printed, 16)


def test_a_log_that_is_moved_goes_on(ring_dev, path, monkeypatch):
    nfs = deletion.SILLY_RENAME_FILE_SYSTEMS[0]
    monkeypatch.setattr(deletion, "_file_system_type", lambda descriptor: nfs)
    (folder := path.with_name("elsewhere")).mkdir()
    with ws.Log.create(path, partitions=1, device=ring_dev) as log:
        append(log, 4)
        path.rename(folder / ".nfs")
        append(log, 4)
        os.link(folder / ".nfs", folder / "linked")
        (folder / ".nfs").unlink()
        append(log, 4)
        whole = contents(log)
    assert stored(folder / "linked") == whole


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_file_that_cannot_be_written_is_read(dev, path, monkeypatch, kind, code):
    def reopen(file, flags):
        if flags & os.O_RDWR:
            raise OSError(code, os.strerror(code))
        return real(file, flags)

    with ws.Log.create(path, partitions=2, kind=kind, device=dev) as log:
        records, killed = append(log, [8, 0]), path.read_bytes()
    real = DataFile.reopen
    monkeypatch.setattr(DataFile, "reopen", reopen)
    for image in (path.read_bytes(), killed):
        path.write_bytes(image)
        with ws.Log.open(path, device=dev) as log, ws.Log.open(path, device=dev) as second:
            script = Script([[Call.PEEK, Call.POP], [Call.COMMIT, Call.CLEAR]], 8).start(log)
            assert script.results().tolist() == [[1, 0], [1, 1]]
            assert script.record(0, 0) == records[0]
            for call in (Call.APPEND, Call.POP, Call.DROP, Call.CLEAR):
                script = Script(call, 4).start(log)
                with pytest.raises(ws.StorageError, match="can only be read"):
                    dev.synchronize()
                assert not script.results().any()
            with pytest.raises(ws.StorageError, match="can only be read") as caught:
                log.clear()
            log.commit()
            assert (caught.value.errno, contents(log), contents(second)) == (code, records, records)
        assert path.read_bytes() == image


STOPPED = """#include <warpstore.cuh>
extern "C" __global__ void stop(ws::Log log, int* appended) {
  if (threadIdx.x == 0) {
    while (atomicAdd(appended, 0) < 40) __nanosleep(100);
    __trap();
  }
  while (log.append(make_uint4(1, 2, 3, 4))) atomicAdd(appended, 1);
}"""


def test_appends_that_go_with_a_stopped_kernel_fail_every_commit_until_a_clear(cpu, path):
    options = {"capacity": "1MiB", "kind": "shared", "durability": "on_commit", "overwrite": True}
    losses = 0
    for seed in range(6):
        dev = ws.device("cpu", seed=seed)
        log, appended = ws.Log.create(path, partitions=1, device=dev, **options), dev.zeros(1, "i4")
        with pytest.raises(ws.KernelError, match="trap"):
            dev.compile(STOPPED, "stop").launch(1, 64, log, appended)
        if log.sizes()[0] < 16 * appended.numpy()[0]:
            losses += 1
            for call in (log.commit, log.commit, *[log.close] * (losses % 2)):
                with pytest.raises(ws.StorageError, match="were lost"):
                    call()
            if not losses % 2:
                log.clear()
        log.close()
    assert losses > 1
