import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile

import pytest

from warpstore.errors import FormatError
from warpstore.graph.loading import load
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
def test_encodings_with_no_mark(read, edges_of, encoding):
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


def test_a_pipe(tmp_path, edges_of):
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(TEXT.encode()))
    os.close(writer)
    try:
        assert edges_of(load(f"/dev/fd/{reader}", tmp_path)) == EDGES
    finally:
        os.close(reader)


@pytest.mark.parametrize(("before", "line"), [("", 1), ("1 2\n", 2), ("1 2\n" * 9, 10)])
def test_the_limit_on_a_line(read, before, line):
    assert read(f"{before}{'#' * MAX_LINE}\n1 2\n").edges == line
    with pytest.raises(FormatError, match=f"line {line}: it is over 1,048,576 characters"):
        read(f"{before}{'#' * (MAX_LINE + 1)}\n1 2\n")


def test_lines_are_counted_across_runs(read):
    with pytest.raises(FormatError, match="line 600001: "):
        read("1 2\r\n" * 600_000 + "3\r\n")


def test_progress_reaches_the_end_of_each_stage(read):
    reached = {}
    read(LONG, progress=lambda stage, done, total: reached.update({stage: done / total}))
    assert reached == {"Reading edges": 1, "Grouping edges": 1, "Sorting edges": 1}
