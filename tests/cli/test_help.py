import re

import pytest


def test_help_imports_nothing_heavy(start):
    process = start("graph", "bfs", "--help", python=["-X", "importtime"])
    out, imports = process.communicate()
    assert process.returncode == 0
    assert "--undirected" in out
    assert not re.findall(r"\| +(numba|llvmlite|scipy|cuda\.core|torch)$", imports, re.MULTILINE)


@pytest.mark.parametrize(
    ("words", "named", "command"),
    [
        ("nope", "nope", "warpstore"),
        ("graph bfs", "GRAPH", "warpstore graph bfs"),
        ("graph bfs rmat:4 --source x", "--source", "warpstore graph bfs"),
        ("graph bfs rmat:4 --cache", "--cache", "warpstore"),
        ("inspect a b", "extra argument", "warpstore inspect"),
        ("doctor --nope", "--nope", "warpstore doctor"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(run, words, named, command):
    status, out, err = run(*words.split())
    assert (status, out) == (2, "")
    assert re.fullmatch(rf"warpstore: .*{named}.* \(see `{command} --help`\)\n", err)


@pytest.mark.parametrize("words", [[], ["graph"]])
def test_no_words_give_the_list_of_commands_with_none_cut_short(run, words):
    _, out, err = run(*words)
    commands = (out + err).partition("\nCommands:\n")[2].splitlines()
    assert len(commands) == 5
    assert not any(line.endswith("...") for line in commands)


def test_a_wrong_device_from_the_environment_says_where_it_came_from(run, monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", "gpu")
    status, _, err = run("doctor")
    assert status == 2
    assert "'gpu', which WARPSTORE_DEVICE names" in err
