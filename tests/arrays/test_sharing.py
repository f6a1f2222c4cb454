"""Arrays that share a file, bytes or a sector, and writers that want the same file."""

import errno
import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import copy_into, run_script, same_bytes, saved
from system import holdings, members

import warpstore as ws
from warpstore.io import datafile

ROWS = (12, 1024)


@pytest.fixture
def cache(dev):
    with ws.Cache("1MiB", device=dev) as cache:
        yield cache


@pytest.fixture
def other(dev):
    with ws.Cache("32KiB", device=dev) as cache:
        yield cache


def test_a_file_opened_twice_is_one_view_under_any_name(cache, path):
    data, link = saved(path, ROWS), path.with_name("link.npy")
    os.link(path, link)
    reader = cache.open(path)
    assert same_bytes(reader[:], data)
    first, second = cache.open(link, mode="r+"), cache.open(path, mode="r+")
    first[2] = data[2] = 7
    second.add_at([2], 1)
    data[2] += 1
    assert all(same_bytes(each[:], data) for each in (reader, first, second))
    assert not cache.stats().bytes_written
    with pytest.raises(ValueError, match="read-only"):
        reader[0] = 1
    first.close()
    second[3] = data[3] = 9
    second.close()
    assert same_bytes(reader[:], data)
    assert np.array_equal(np.load(path), data)


def test_views_that_overlap_in_any_way_agree_with_numpy(served, tmp_path):
    random = np.random.default_rng(0)
    model, paths = np.zeros(12000, "uint32"), [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        model[:6000].tofile(path)
    with ws.Cache("32KiB", device=served) as cache:
        a, b = (cache.open(each, dtype="uint32", mode="r+") for each in paths)
        window = cache.open(paths[0], dtype="uint32", offset=4 * 777, shape=3000, mode="r+")
        everything = np.arange(12000)
        views = [
            (a, everything[:6000]),
            (b, everything[6000:]),
            (window, everything[777:3777]),
            (cache.concatenate([a, b]), everything),
            (cache.concatenate([b, window]), np.r_[6000:12000, 777:3777]),
        ]
        for step in range(80):
            view, places = views[random.integers(len(views))]
            indices = random.choice(len(places), 20, replace=False)
            if step % 4 == 0:
                view[indices] = model[places[indices]] = step
            elif step % 4 == 1:
                view.add_at(indices, step)
                model[places[indices]] += step
            else:
                view.prefetch(indices)
                assert same_bytes(view[:], model[places])
    assert b"".join(each.read_bytes() for each in paths) == model.tobytes()


def test_a_flush_covers_what_was_written_through_an_overlapping_array(cache, disk):
    a, b = (cache.create(each, 9, "uint32") for each in members(disk.folder, "several"))
    both = cache.concatenate([a, b])
    both[:] = 5
    b.flush()
    assert np.load(disk.crash() / "1.npy").tolist() == [5] * 9


def test_a_launch_that_writes_one_of_two_overlapping_arrays_is_refused(cache, tmp_path):
    a, b = (cache.create(each, 9, "uint32") for each in members(tmp_path, "several"))
    with pytest.raises(ValueError, match="shares only a part"):
        copy_into(a, cache.concatenate([a, b]))


def test_a_new_writer_does_not_put_back_pages_from_before_its_lock(cache, other, path):
    data = saved(path, ROWS)
    reader, status = cache.open(path), path.stat()
    reader[:].numpy()
    with other.open(path, mode="r+") as y:
        y[:] = data = data + 1
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as a coarse clock leaves it
    with cache.open(path, mode="r+") as y:
        y.add_at(slice(None), 1)
    assert np.array_equal(np.load(path), data + 1)


@pytest.mark.parametrize("io", ["auto", "direct"])
@pytest.mark.parametrize(("offset", "page_size"), [(3, 4096), (128, 512), (4096, 512), (0, 4096)])
def test_neighbours_in_a_sector_and_bytes_outside_the_array_are_kept(
    served, path, io, offset, page_size
):
    random = np.random.default_rng(offset)
    whole = random.integers(1, 256, offset + 100 * 333 + 77, dtype="uint8")
    whole.tofile(path)
    rows = whole[offset:-77].reshape(100, 333)
    with ws.Cache(8 * page_size, page_size=page_size, io=io, device=served) as cache:
        y = cache.open(path, dtype="uint8", offset=offset, shape=rows.shape, mode="r+")
        for indices in (slice(None), random.permutation(100)[:60]):
            y[indices] = rows[indices] = ~rows[indices]
        assert same_bytes(y[:], rows)
    assert path.read_bytes() == whole.tobytes()


def test_tensors_of_one_safetensors_file_are_written_side_by_side(cache, tmp_path):
    path = tmp_path / "model.safetensors"
    spans = {"a": (0, 5001), "b": (5001, 5004), "kept": (5004, 5100), "empty": (5100, 5100)}
    header = json.dumps(
        {
            name: {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}
            for name, (begin, end) in spans.items()
        }
    ).encode()
    start = len(header).to_bytes(8, "little") + header
    path.write_bytes(start + b"?" * 5100)
    tensors = {name: cache.open(path, name=name, mode="r+") for name in ("a", "b", "empty")}
    for name, tensor in tensors.items():
        tensor[:] = ord(name[0])
    cache.flush()
    assert path.read_bytes() == start + b"a" * 5001 + b"bbb" + b"?" * 96


@pytest.mark.parametrize("layout", [None, "stripe"])
def test_a_second_writer_is_refused_until_the_first_has_closed(cache, other, tmp_path, layout):
    paths = members(tmp_path, layout)
    y, reader = cache.create(paths, 9, "uint32", layout=layout), cache.open(paths)
    y[:] = 5
    before = holdings()
    for attempt in (
        lambda: other.open(paths, mode="r+"),
        lambda: other.create(paths, 1, "int8", layout=layout, overwrite=True),
        lambda: cache.create(paths, 1, "int8", layout=layout, overwrite=True),
    ):
        with pytest.raises(ws.StorageError, match="open for writing") as caught:
            attempt()
        assert caught.value.errno == errno.EBUSY
        assert holdings() <= before
    y.close()
    assert other.open(paths, mode="r+")[8].numpy() == reader[8].numpy() == 5


def test_another_process_is_refused_and_a_forked_child_neither_writes_nor_unlocks(dev, cache, path):
    held = cache.create(path, 9, "uint32")
    script = """
import os, sys
import numpy as np, warpstore as ws
def second_writer(path):
    try:
        ws.Cache("32KiB").open(path, mode="r+")
    except ws.StorageError:
        print("refused")
second_writer(sys.argv[1])
own = sys.argv[1] + ".own"
y = ws.Cache("32KiB").create(own, 9, "uint32")
y[:] = 5
ws.device().synchronize()
sys.stdout.flush()
if os.fork() == 0:
    try:
        y.flush()
    except ws.DeviceError as error:
        print("forked" in str(error))
    sys.exit()
print(os.wait()[1], np.load(own)[8])
second_writer(own)
y.flush()
print(np.load(own)[8])
"""
    done = run_script(script, dev, path)
    assert done.stdout.split() == ["refused", "True", "0", "0", "refused", "5"], done.stderr
    held.close()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, 524])
def test_a_file_system_with_no_locks_gets_a_warning(cache, other, path, monkeypatch, code):
    def flock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(RuntimeWarning, match="no flock"):
        y = cache.create(path, 9, "uint32")
    y[:] = 5
    with pytest.raises(ws.StorageError, match=f"open for writing in this process .*{os.getpid()}"):
        other.open(path, mode="r+")
    y.close()
    assert np.load(path)[8] == 5


def test_a_file_that_is_replaced_before_its_lock_is_taken_is_refused(cache, path, monkeypatch):
    saved(path, 9)
    real = datafile.FileLock

    def lock(*arguments, **options):
        saved(path.with_name("new.npy"), 9)
        path.with_name("new.npy").replace(path)
        return real(*arguments, **options)

    monkeypatch.setattr(datafile, "FileLock", lock)
    with pytest.raises(ws.StorageError, match="replaced"):
        cache.open(path, mode="r+")


def test_threads_open_add_flush_and_close_one_file(served, path):
    np.save(path, np.zeros(ROWS, "uint32"))

    def work(number):
        with cache.open(path, mode="r+") as y:
            y.add_at(np.arange(12), number)
            if number % 2:
                y.flush()

    with ws.Cache("32KiB", device=served) as cache, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(12)))
    assert (np.load(path) == sum(range(12))).all()
