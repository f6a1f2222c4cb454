import bz2
import gzip
import io
import lzma
import os
import random
import tarfile
import threading
import time
import zipfile

import pytest

from warpstore.errors import FormatError
from warpstore.graph.sources import load
from warpstore.graph.text import MAX_LINE

TEXT = "# café\n1 2\n2 3\n"
EDGES = [(1, 2), (2, 3)]
LONG = "".join(f"{i} {i * i}\n" for i in range(2000)).encode()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_marks_and_line_endings(read, edges_of, encoding, ending):
    text = "\ufeff" + TEXT.replace("\n", ending)
    assert edges_of(read(text.encode(encoding))) == EDGES
    with pytest.raises(FormatError, match="line 4: "):
        read(f"{text}oops".encode(encoding))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_encodings_with_no_byte_order_mark(read, edges_of, encoding):
    assert edges_of(read(TEXT.encode(encoding))) == EDGES


@pytest.mark.parametrize("codec", [gzip, bz2, lzma], ids=lambda codec: codec.__name__)
class TestCompression:
    def test_is_found_by_content(self, read, edges_of, codec):
        assert edges_of(read(codec.compress(TEXT.encode("utf-16")))) == EDGES
        assert edges_of(read(TEXT, name="plain.gz")) == EDGES

    def test_members_follow_each_other(self, read, edges_of, codec):
        assert edges_of(read(codec.compress(b"1 2\n2") + codec.compress(b" 3\n"))) == EDGES

    @pytest.mark.parametrize("kept", [12, 1000, -1])
    def test_cut_short(self, read, codec, kept):
        with pytest.raises(FormatError, match="cut short"):
            read(codec.compress(LONG)[:kept])

    def test_damaged(self, read, codec):
        data = bytearray(codec.compress(LONG))
        data[-3] ^= 0xFF
        with pytest.raises(FormatError, match="damaged compressed data"):
            read(bytes(data))


@pytest.mark.parametrize("codec", [gzip, bz2, lzma], ids=lambda codec: codec.__name__)
def test_a_later_stream_with_a_damaged_start_is_not_dropped(read, codec):
    rng = random.Random(0)
    later = codec.compress(b"".join(b"1 %d\n" % rng.getrandbits(60) for _ in range(4000)))
    with pytest.raises(FormatError, match="damaged compressed data"):
        read(codec.compress(LONG) + b"?" + later[1:])


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "gbk", "utf-8", "utf-16", "utf-32"])
def test_text_in_any_script_leaves_the_ids_alone(read, edges_of, encoding):
    label = "\u0434\u043e\u043c" * 300
    assert edges_of(read(f"# {label}\n1,2,{label}\n2,3,{label}\n".encode(encoding))) == EDGES


def test_archives_and_binary_files_are_refused_by_name(read):
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("edges.txt", TEXT)
    with tarfile.open(fileobj=tarred, mode="w:bz2") as archive:
        archive.addfile(tarfile.TarInfo("out.edges"))
    cases = {"zip": zipped.getvalue(), "tar": tarred.getvalue(), "binary": bytes(range(256))}
    for kind, content in cases.items():
        with pytest.raises(FormatError, match=f"is a {kind} "):
            read(content)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_pipe_whose_first_byte_comes_alone(tmp_path, edges_of, compress):
    reader, writer = os.pipe()
    data = compress(TEXT.encode("utf-16"))

    def write():
        with os.fdopen(writer, "wb", buffering=0) as pipe:
            pipe.write(data[:1])
            time.sleep(0.1)
            pipe.write(data[1:])

    (thread := threading.Thread(target=write)).start()
    try:
        assert edges_of(load(f"/dev/fd/{reader}", tmp_path)) == EDGES
    finally:
        thread.join()
        os.close(reader)


@pytest.mark.parametrize(("before", "line"), [("", 1), ("1 2\n", 2), ("1 2\n" * 9, 10)])
def test_the_limit_on_a_line(read, before, line):
    assert read(f"{before}{'#' * MAX_LINE}\n1 2\n").edges == line
    with pytest.raises(FormatError, match=f"line {line}: it is over 1,048,576 characters"):
        read(f"{before}{'#' * (MAX_LINE + 1)}\n1 2\n")


def test_lines_are_counted_across_chunks(read):
    with pytest.raises(FormatError, match="line 600001: "):
        read("1 2\r\n" * 600_000 + "3\r\n")


def test_progress_reaches_the_end_of_each_stage(read):
    reached = {}
    read(LONG, progress=lambda stage, done, total: reached.update({stage: done / total}))
    assert reached == {"Reading edges": 1, "Grouping edges": 1, "Sorting edges": 1}
