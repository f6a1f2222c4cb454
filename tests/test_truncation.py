"""A pinned file is cut short under a launch. No log, store or saved list gets its zeros."""

import contextlib
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from cuda_graphs import capturing
from support import pin_again, saved

import warpstore as ws
from warpstore import scratch
from warpstore.arrays import zero_copy
from warpstore.arrays.array import handle_of
from warpstore.arrays.paged_file import PagedFile
from warpstore.io import truncation
from warpstore.log.writer import Writer
from warpstore.runtime import launch as launch_module
from warpstore.runtime.kernel import own_kernel
from warpstore.runtime.launch import PreparedLaunch
from warpstore.service import ring

pytestmark = pytest.mark.usefixtures("zero_copy")

LENGTH = 2**18
DURABILITIES = ["always", "on_commit"]


def launch(dev, name, *arguments):
    own_kernel(dev, Path(__file__).with_name("truncation.cu"), name).launch(1, 1, *arguments)


def cut(path, nbytes=100):
    os.truncate(path, path.stat().st_size - nbytes)


@contextlib.contextmanager
def before_the_start(action):
    """Act once the next launch on a container has passed every check, as if it were queued."""
    real, actions = PreparedLaunch._submit, [action]

    def submit(self, start, packed, caller, leases, *rest):
        if leases and actions:
            actions.pop()()
        return real(self, start, packed, caller, leases, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreparedLaunch, "_submit", submit)
        yield
    assert not actions


def raises_the_cut():
    return pytest.raises(ws.StorageError, match="cut short")


@pytest.fixture
def x(dev, path, monkeypatch):
    """A pinned array. The CPU device's launches stay unverified until a wait, as a GPU's do."""
    runtime, reap = dev._runtime, dev._runtime.reap
    monkeypatch.setattr(runtime, "reap", lambda blocking=True: blocking and reap())
    saved(path, LENGTH)
    with ws.Cache("64KiB", device=dev) as cache:
        x = cache.open(path)
        x[:1].numpy()
        assert x.stats().bytes_pinned == x.nbytes
        yield x


@pytest.fixture
def new_log(dev, tmp_path):
    """Makes a log that has committed a 7, and checks that it ends with what is `expected`."""

    @contextlib.contextmanager
    def new_log(durability="always", *, expected=(7,), fails=True):
        path = tmp_path / "x.log"
        log = ws.Log.create(path, partitions=1, durability=durability, overwrite=True, device=dev)
        launch(dev, "log_word", dev.asarray(np.uint32([7])), log)
        log.commit()
        yield log
        with raises_the_cut() if fails else contextlib.nullcontext():
            log.close()
        with ws.Log.open(path, device=dev) as log:
            assert log.read(0, "uint32").tolist() == list(expected)

    return new_log


@pytest.mark.parametrize("has_thread", [False, True])
def test_a_kernels_commit_fails(dev, x, path, new_log, monkeypatch, has_thread):
    if has_thread:
        monkeypatch.setattr(ring, "needs_thread", lambda backend: True)
    done = dev.asarray([True])
    with new_log() as log:
        with before_the_start(lambda: cut(path)):
            launch(dev, "log_last", x, log, done)
        with raises_the_cut() as caught:
            dev.synchronize()
        assert path.name in "".join(caught.value.__notes__)
        assert not done.numpy()[0]


@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_later_kernel_commits_nothing_that_it_is_handed(dev, x, path, new_log, durability):
    with new_log(durability) as log:
        with before_the_start(lambda: cut(path)):
            word = x[-1:]
        launch(dev, "log_word", word, log)
        for _ in range(2):
            with raises_the_cut():
                log.commit()


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("seed", range(3))
def test_a_cut_at_any_moment_leaves_only_true_records(dev, x, path, durability, seed):
    def log_until_it_fails():
        while time.monotonic() < deadline:
            launch(dev, "log_pages", x, log, reads)
            log.commit()

    random, log_path = np.random.default_rng(seed), path.with_name("x.log")
    reads = 200 if durability == "always" else 20_000  # so that the cut falls within a launch
    log = ws.Log.create(log_path, partitions=1, capacity="16MiB", durability=durability, device=dev)
    launch(dev, "log_pages", x, log, reads)
    log.commit()
    timer = threading.Timer(random.random() / 50, cut, (path, int(random.integers(1, 100))))
    deadline = time.monotonic() + 60
    timer.start()
    with raises_the_cut():
        log_until_it_fails()
    for call in (dev.synchronize, log.close):
        with contextlib.suppress(ws.StorageError):
            call()
    with ws.Log.open(log_path, device=dev) as log:
        assert len(records := log.read(0, "uint32")) >= reads
        assert records.all()


def test_another_thread_cannot_launch_on_the_zeros(dev, x, path, new_log):
    with new_log("on_commit", fails=False) as log, ThreadPoolExecutor(1) as pool:
        with before_the_start(lambda: cut(path)):
            word = pool.submit(lambda: x[-1:]).result()
        dev._runtime.backend.synchronize()
        with raises_the_cut():
            launch(dev, "log_word", word, log)
        with raises_the_cut():
            pool.submit(dev.synchronize).result()


@pytest.mark.parametrize("durability", DURABILITIES)
def test_what_an_open_view_has_read_is_not_committed(dev, x, path, new_log, durability):
    word = dev.zeros(1, "uint32")
    with new_log(durability) as log:
        with x.view() as view:
            cut(path)
            on_device = dev._runtime.queue().upload(view.view("uint8"))
            launch(dev, "read_view", on_device, word)
            launch(dev, "log_word", word, log)
            with raises_the_cut():
                log.commit()
        with raises_the_cut():
            dev.synchronize()


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("is_destroyed", [False, True])
def test_a_replay_commits_nothing(dev, x, path, new_log, durability, is_destroyed):
    done = dev.asarray([True])
    with new_log(durability) as log:
        with capturing(dev) as graph:
            launch(dev, "log_last", x, log, done)
        cut(path)
        graph.replay()
        if is_destroyed:
            dev._runtime.backend.synchronize()
            del graph
            gc.collect()
        with raises_the_cut():
            dev.synchronize()
    with new_log(fails=False):  # once the error is raised, a live graph holds no other log back
        pass


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("is_found_first", [False, True])
def test_a_graph_commits_nothing_that_it_is_handed(
    dev, x, path, new_log, durability, is_found_first
):
    word, last = dev.zeros(1, "uint32"), dev.asarray([LENGTH - 1])
    with new_log(durability) as log:
        with capturing(dev) as graph:
            launch(dev, "log_word", word, log)
        with before_the_start(lambda: cut(path)):
            x.take(last, out=word)
        if is_found_first:
            dev._runtime.reap()
        graph.replay()
        with raises_the_cut():
            dev.synchronize()


def test_a_launch_shares_the_fate_of_another_threads_that_is_filling_its_buffer(
    dev, x, path, new_log
):
    def finish_the_gather():
        dev._runtime.backend.synchronize()
        with raises_the_cut():
            pool.submit(dev._runtime.raise_errors).result()

    with new_log(fails=False) as log, ThreadPoolExecutor(1) as pool:
        with before_the_start(lambda: cut(path)):
            word = pool.submit(lambda: x[-1:]).result()
        word._last_use[None] = Mock(done=lambda: False)
        with before_the_start(finish_the_gather):
            launch(dev, "log_word", word, log)
        del word._last_use[None]
        with raises_the_cut():
            dev.synchronize()


def test_a_launch_that_is_still_starting_is_marked_by_whoever_finds_the_cut(dev, x, path, new_log):
    def count_and_reap_elsewhere(leases):
        count(leases)
        dev._runtime.backend.synchronize()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dev._runtime.reap).result()

    count = launch_module.count_launch
    with new_log("on_commit") as log:
        with before_the_start(lambda: cut(path)):
            word = x[-1:]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch_module, "count_launch", count_and_reap_elsewhere)
            launch(dev, "log_word", word, log)
        with raises_the_cut():
            dev.synchronize()


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("step", ["verify_reads", "poison"])
def test_ctrl_c_does_not_lose_the_verification(
    dev, x, path, new_log, monkeypatch, is_replayed, step
):
    def interrupt_once(self):
        if interrupts:
            raise interrupts.pop()
        return real(self)

    owner, interrupts, done = Writer if step == "poison" else PagedFile, [], dev.asarray([True])
    real = getattr(owner, step)
    monkeypatch.setattr(owner, step, interrupt_once)
    with new_log("on_commit") as log:
        if is_replayed:
            with capturing(dev) as graph:
                launch(dev, "log_last", x, log, done)
            cut(path)
            graph.replay()
        else:
            with before_the_start(lambda: cut(path)):
                launch(dev, "log_last", x, log, done)
        interrupts.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            dev.synchronize()
        with raises_the_cut():
            dev.synchronize()


@pytest.mark.parametrize("call", ["add", "exclusive_unless_faulted"])
def test_a_launch_that_races_an_open_or_a_close_is_verified(dev, x, path, new_log, call):
    def launch_first(*arguments, **options):  # as another thread might
        delattr(cache, call)
        with before_the_start(lambda: cut(path)):
            launch(dev, "log_last", x, log, done)
        return getattr(cache, call)(*arguments, **options)

    def race():
        if call == "add":
            stack.enter_context(contextlib.suppress(ws.StorageError))
            writer = stack.enter_context(x._cache.open(path, mode="r+"))
            writer[:1]
        else:
            x._cache.close()
        dev.synchronize()

    cache, done = x._page_cache, dev.asarray([True])
    with new_log("on_commit") as log, contextlib.ExitStack() as stack:
        setattr(cache, call, launch_first)
        with raises_the_cut():
            race()


def test_a_loader_does_not_deliver_a_batch_that_it_had_fetched_ahead(dev, x, path):
    pytest.importorskip("torch")
    from warpstore.interop import Loader

    batches = iter(Loader(x, batch_size=LENGTH // 4, shuffle=False))
    next(batches), next(batches)
    dev.synchronize()
    with before_the_start(lambda: cut(path)):
        next(batches)
    with raises_the_cut():
        dev.synchronize()
    with raises_the_cut():
        next(batches)


def test_launches_that_are_still_running_do_not_bring_the_error_again(dev, x, path):
    x[:1]
    with before_the_start(lambda: cut(path)):
        x[-1:]
    dev._runtime.backend.synchronize()
    (works,), end = dev._runtime.in_flight._queues.values(), time.monotonic() + 0.3
    works[-1] = works[-1]._replace(event=Mock(done=lambda: time.monotonic() > end))
    with raises_the_cut():
        dev._runtime.raise_errors()
    dev.synchronize()


def test_a_launch_is_verified_after_its_pinning_has_stopped(dev, x, path, new_log):
    with new_log() as log:
        with before_the_start(lambda: cut(path)):
            word = x[-1:]
        dev._runtime.backend.synchronize()
        handle_of(x).paged.zero_copy.stop()
        launch(dev, "log_word", word, log)
        with raises_the_cut():
            dev.synchronize()


def test_a_launch_that_starts_after_another_thread_found_the_cut_writes_nothing(dev, x, path):
    def reap_elsewhere():
        dev._runtime.backend.synchronize()
        (thread := threading.Thread(target=dev._runtime.reap)).start()
        thread.join()

    y = x._cache.create(other := path.with_name("y.npy"), 4, "uint32")
    launch(dev, "copy_word", dev.asarray(np.uint32([7])), y)
    y.flush()
    with before_the_start(lambda: cut(path)):
        word = x[-1:]
    with before_the_start(reap_elsewhere):
        launch(dev, "copy_word", word, y)
    with raises_the_cut():
        dev.synchronize()
    with pytest.raises(ws.StorageError, match="writes were lost"):
        y.close()
    assert np.load(other)[0] == 7


def test_a_file_that_has_grown_again_still_counts_if_the_cpu_faulted_on_it(dev, x, path):
    if dev.name != "cpu":
        pytest.skip("a GPU goes on reading the old pages")
    size = path.stat().st_size
    with before_the_start(lambda: cut(path, size - 4096)):
        x[-1:]
    os.truncate(path, size)
    assert truncation.has_unverified_cut(-1)
    with raises_the_cut():
        dev.synchronize()
    assert not truncation.has_unverified_cut(-1)


@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_cut_counts_although_the_file_has_grown_back(dev, x, path, new_log, durability):
    def cut_and_restore():
        tail = path.read_bytes()[-9000:]
        cut(path, len(tail))
        with path.open("ab") as file:
            file.write(tail)

    done = dev.asarray([True])
    with new_log(durability) as log:
        with before_the_start(cut_and_restore):
            launch(dev, "log_last", x, log, done)
        with raises_the_cut():
            dev.synchronize()


@pytest.mark.parametrize("had_writer", [False, True])
def test_a_cut_within_the_last_page_gives_no_zeros(dev, x, path, new_log, had_writer):
    if had_writer:
        if scratch.file_system(path) not in zero_copy._COHERENT_FILE_SYSTEMS:
            pytest.skip("writers do not pin on this file system")
        with x._cache.open(path, mode="r+"):
            pin_again(x)
        pin_again(x)
    tail, last, done = path.read_bytes()[-100:], np.load(path)[-1], dev.asarray([True])
    with new_log("on_commit", fails=False, expected=[7, last]) as log:
        with before_the_start(lambda: cut(path, len(tail))):
            launch(dev, "log_last", x, log, done)
        dev._runtime.backend.synchronize()
        with path.open("ab") as file:
            file.write(tail)
        log.commit()


def test_a_graph_does_not_go_on_with_a_closed_writers_last_page(dev, x, path, new_log):
    if scratch.file_system(path) not in zero_copy._COHERENT_FILE_SYSTEMS:
        pytest.skip("writers do not pin on this file system")
    tail, done = path.read_bytes()[-100:], dev.asarray([True])
    with new_log("on_commit", fails=False) as log:
        with x._cache.open(path, mode="r+"):
            pin_again(x)
            with capturing(dev) as graph:
                launch(dev, "log_last", x, log, done)
        assert x.stats().bytes_pinned == 0
        cut(path, len(tail))
        graph.replay()
        dev._runtime.backend.synchronize()
        with path.open("ab") as file:
            file.write(tail)
        with raises_the_cut():
            dev.synchronize()


@pytest.mark.parametrize("mode", ["r+b", "wb"])
def test_a_file_that_is_overwritten_or_saved_anew_fails_no_log(dev, x, path, new_log, mode):
    def write_again():
        with path.open(mode) as file:
            file.write(contents)

    contents, last, done = path.read_bytes(), np.load(path)[-1], dev.asarray([True])
    with new_log(fails=False, expected=[7, last]) as log, before_the_start(write_again):
        launch(dev, "log_last", x, log, done)


def test_a_cut_with_no_launch_under_way_fails_no_log(dev, x, path, new_log):
    with capturing(dev) as graph:
        x[:1]
    del graph
    gc.collect()
    with x.view():
        pass
    with pytest.raises(TypeError):
        launch(dev, "log_last", x, 1, 2)
    dev.synchronize()
    cut(path)
    with new_log(fails=False):
        pass


def test_the_log_of_a_thread_that_never_used_the_array_goes_on(dev, x, path, new_log):
    def commit():
        with new_log(fails=False, expected=[7, 8]) as log:
            word = dev.asarray(np.uint32([8]))
            is_ready.set()
            assert is_cut.wait(60)
            launch(dev, "log_word", word, log)

    is_ready, is_cut = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(commit)
        assert is_ready.wait(60)
        with before_the_start(lambda: cut(path)):
            x[-1:]
        is_cut.set()
        other.result()
    with raises_the_cut():
        dev.synchronize()


def test_a_list_that_may_have_the_zeros_is_not_saved(dev, x, path):
    index, other = (
        ws.SkipList(key="int64", value="int64", capacity=9, device=dev) for _ in range(2)
    )
    index.save(snapshot := path.with_name("index.npz"))
    other.insert([1], [1])
    dev.synchronize()
    with before_the_start(lambda: cut(path)):
        launch(dev, "insert_last", x, index)
    for _ in range(2):
        with raises_the_cut():
            index.save(snapshot)
    assert len(ws.SkipList.load(snapshot, device=dev)) == 0
    other.save(snapshot)


@pytest.mark.parametrize("way", ["kernel", "put", "batch"])
def test_a_store_commits_none_of_the_zeros(dev, x, path, way):
    def write():
        if way == "kernel":
            launch(dev, "put_last", x, store)
        else:
            with store.batch() if way == "batch" else contextlib.nullcontext():
                store.put([1], x[-1:])
        store.commit()

    with ws.Store.create(path.with_name("store"), dtype="uint32", shape=(), device=dev) as store:
        store.put([1], [7])
        with before_the_start(lambda: cut(path)), raises_the_cut():
            write()
        store.commit()
    with ws.Store.open(path.with_name("store"), device=dev) as store:
        assert store.get([1])[0].numpy().tolist() == [7]
