import numpy as np
import pytest

from warpstore.graph.results import write_csv


def test_an_interrupted_write_leaves_the_old_file(read, tmp_path):
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    graph = read("1 2\n")
    out = tmp_path / "out.csv"
    out.write_text("old")
    before = set(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        write_csv(out, graph, np.array([0, 1]), interrupt)
    assert out.read_text() == "old"
    assert set(tmp_path.iterdir()) == before


def test_a_link_is_followed_and_the_mode_is_kept(read, tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_csv(link, read(f"7 {2**63}\n"), np.array([0, -1]), lambda *progress: None)
    assert target.read_text() == f"vertex,value\n7,0\n{2**63},-1\n"
    assert target.stat().st_mode & 0o777 == 0o600
