"""Files that are torn, damaged, of another version, or no log."""

import lzma
import struct
from pathlib import Path

import numpy as np
import pytest
from logs import Call, Script, append, contents, stored

import warpstore as ws
from warpstore.log import frames
from warpstore.log.format import BLOCK, FRAMES_START, SUPERBLOCKS

VERSION_1 = Path(__file__).with_name("version1")


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def sealed(fields):
    """A block, by docs/reference/log-format.md alone."""
    body = fields.ljust(BLOCK - 8, b"\0")
    return body + struct.pack("<Q", crc32c(body))


def superblock(start=FRAMES_START, end=FRAMES_START, closed=0, size=0):
    return sealed(struct.pack("<5Q", 77, start, end, closed, size))


def head(*, version=1, partitions=2, capacity=100, **fields):
    description = struct.pack("<8sIHHQQ", b"WARPSLOG", version, 0, 1, partitions, capacity)
    return sealed(description) + 2 * superblock(**fields)


def frame(index, *changes, synced=None, commits=1, epoch=77):
    """A change is a partition, and bytes to append or a length to cut to."""
    data = table = b""
    for partition, change in changes:
        cuts = isinstance(change, int)
        table += struct.pack("<Q", cuts << 63 | (change if cuts else len(change)) << 28 | partition)
        data += b"" if cuts else change + bytes(-len(change) % 4)
    position = FRAMES_START + index * BLOCK
    fields = epoch, position, synced or position, BLOCK, len(changes), len(data), commits
    return sealed(struct.pack("<3Q4I", *fields) + data + table)


def flipped(image, offset):
    return image[:offset] + bytes([image[offset] ^ 1 << offset % 8]) + image[offset + 1 :]


def damage_in(path, image):
    path.write_bytes(image)
    with pytest.raises(ws.CorruptionError) as caught:
        stored(path)
    assert f"at byte {caught.value.offset}:" in str(caught.value)
    return caught.value.offset


@pytest.fixture
def tmp_path(folder_in_memory):
    return folder_in_memory


@pytest.fixture
def closed(dev, path):
    """A log of two frames that was closed cleanly."""
    with ws.Log.create(path, partitions=3, durability="on_commit", device=dev) as log:
        append(log, [5, 0, 40])
        log.commit()
        append(log, 3)
    return path.read_bytes()


def test_the_format_is_as_its_page_says(dev, path):
    assert crc32c(b"123456789") == 0xE3069283
    first, second = frame(0, (0, b"hello"), (1, b"x")), frame(1, (0, 4), (0, b"!"), (1, 0))
    path.write_bytes(head() + first + second)
    with ws.Log.open(path, device=dev) as log:
        assert (log.partitions, log.capacity, contents(log)) == (2, 100, [b"hell!", b""])
        (record,) = append(log, 3, threads=1)
        third, ends = frame(2, (0, record)), (FRAMES_START + 3 * BLOCK, FRAMES_START + 2 * BLOCK)
        image = path.read_bytes()
        (size,) = struct.unpack_from("<Q", image, BLOCK + 32)
        assert size in (0, len(image))
        assert image[BLOCK:FRAMES_START] == superblock(end=ends[0], size=size) + superblock(
            end=ends[1]
        )
    assert path.read_bytes() == head(end=ends[0], closed=1) + first + second + third


def test_a_journal_that_lies_past_4_gib(dev, path):
    far = (5 << 30) // BLOCK
    start = FRAMES_START + far * BLOCK
    with path.open("wb") as file:
        file.write(head(start=start, end=start))
        file.seek(start)
        file.write(frame(far, (0, b"far")))
    with ws.Log.open(path, device=dev) as log:
        first, second = append(log, 4)
    assert (stored(path), path.stat().st_size > start) == ([b"far" + first, second], True)


@pytest.mark.parametrize("name", ["closed", "crashed", "marked"])
def test_version_1_opens_whole(dev, path, name):
    path.write_bytes(lzma.decompress((VERSION_1 / f"{name}.log.xz").read_bytes()))
    with ws.Log.open(path, device=dev) as log:
        assert contents(log) == [b"first", b"", bytes(range(250)) * 20]


def test_every_flipped_bit_of_a_closed_log_is_found(path, closed):
    rng = np.random.default_rng(0)
    for block in range(0, len(closed), BLOCK):
        for offset in (*range(128), *rng.integers(BLOCK, size=60), *range(BLOCK - 9, BLOCK)):
            assert damage_in(path, flipped(closed, block + offset)) == block


def test_every_cut_of_a_closed_log_is_found(path, closed):
    edges = [
        block + step for block in range(BLOCK, len(closed) + 1, BLOCK) for step in (-1, -BLOCK)
    ]
    for size in (*range(40), *range(40, len(closed), 499), *edges):
        assert damage_in(path, closed[:size]) == size


def test_opening_a_damaged_log_changes_nothing_and_keeps_no_lock(dev, path, closed):
    path.write_bytes(damaged := flipped(closed, FRAMES_START + 50))
    for _ in range(2):
        with pytest.raises(ws.CorruptionError, match=f"at byte {FRAMES_START}"):
            ws.Log.open(path, device=dev)
    assert path.read_bytes() == damaged


GOOD = frame(0, (0, b"good"))


@pytest.mark.parametrize(
    "tail",
    [
        frame(1, (0, b"lost"))[:100],
        flipped(frame(1, (0, b"lost")), 42),
        frame(1, (0, 0), (0, b"lost"), commits=0),
        bytes(BLOCK) + frame(2, (0, b"lost"), synced=FRAMES_START + BLOCK),
        frame(1, (0, b"lost"), epoch=76),
        frame(2, (0, b"lost")),
    ],
    ids=["cut", "torn", "unfinished", "reordered", "old epoch", "misplaced"],
)
def test_a_torn_tail_is_ignored_and_kept_until_the_first_write(dev, path, tail):
    path.write_bytes(image := head() + GOOD + tail)
    with ws.Log.open(path, device=dev) as log:
        assert contents(log) == [b"good", b""]
        assert Script([[Call.PEEK], [Call.COMMIT]], 4).start(log).results().all()
        log.commit()
    assert path.read_bytes() == image
    with ws.Log.open(path, device=dev) as log:
        (record,) = append(log, 3, threads=1)
        assert not any(path.read_bytes()[FRAMES_START + 2 * BLOCK :])
    assert stored(path) == [b"good" + record, b""]


@pytest.mark.parametrize("gap", [1, 2 * frames.BUFFER_BYTES // BLOCK])
def test_a_lost_frame_that_a_later_one_calls_synced_is_damage(path, gap):
    image = head() + GOOD + bytes(gap * BLOCK) + frame(1 + gap, (0, b"later"))
    assert damage_in(path, image) == FRAMES_START + BLOCK


def test_a_lost_frame_that_the_superblock_calls_synced_is_damage(path):
    assert damage_in(path, head(end=FRAMES_START + BLOCK) + flipped(GOOD, 41)) == FRAMES_START


def test_one_superblock_is_enough_after_a_crash(path):
    image = head() + GOOD
    for position in SUPERBLOCKS:
        path.write_bytes(flipped(image, position))
        assert stored(path) == [b"good", b""]
    assert damage_in(path, flipped(flipped(image, SUPERBLOCKS[0]), SUPERBLOCKS[1])) == BLOCK


@pytest.mark.parametrize(
    ("image", "offset"),
    [
        (head(partitions=0), 0),
        (head(capacity=1 << 63), 0),
        (head(version=0), 0),
        (head(start=0), BLOCK),
        (head(start=FRAMES_START + BLOCK), BLOCK),
        (head() + frame(0, (2, b"no such partition")), FRAMES_START),
        (head() + frame(0, (0, bytes(101))), FRAMES_START),
        (head() + frame(0, (0, 1)), FRAMES_START),
        (head() + sealed(GOOD[:28] + struct.pack("<I", 1 << 31) + GOOD[32:60]), FRAMES_START),
        (head() + sealed(GOOD[:32] + struct.pack("<I", 8) + GOOD[36:60]), FRAMES_START),
    ],
    ids=range(10),
)
def test_nonsense_under_a_right_checksum_is_damage(path, image, offset):
    assert damage_in(path, image) == offset


@pytest.mark.parametrize("resealed", [False, True])
def test_a_newer_version_is_refused_by_name(dev, path, resealed):
    path.write_bytes(head(version=2) if resealed else head()[:8] + b"\2" + head()[9:])
    with pytest.raises(ws.FormatError, match="format version 2") as caught:
        ws.Log.open(path, device=dev)
    assert isinstance(caught.value, ws.CorruptionError) != resealed


@pytest.mark.parametrize(("data", "message"), [(b"", "is empty"), (b"a,b\n" * 9999, "not a warps")])
def test_a_file_that_is_no_log_is_left_alone(dev, path, data, message):
    path.write_bytes(data)
    with pytest.raises(ws.FormatError, match=message):
        ws.Log.open(path, device=dev)
    assert path.read_bytes() == data


def test_a_record_that_holds_a_log_is_only_a_record(dev, path):
    inner = bytes(BLOCK - frames.HEADER_BYTES) + frame(1, (0, b"inner"), synced=1 << 40)
    script = Script(Call.APPEND, len(inner))
    script.memory[: len(inner)] = np.frombuffer(inner, "uint8")
    with ws.Log.create(path, partitions=1, capacity=len(inner), device=dev) as log:
        unmarked = path.read_bytes()
        script.start(log).results()
        image = unmarked + path.read_bytes()[FRAMES_START:]
    assert image[FRAMES_START + BLOCK :].startswith(inner[-BLOCK:][:64])
    path.write_bytes(flipped(image, FRAMES_START))
    assert stored(path) == [b""]
