"""The manual is run. Its C++ stands inside its Python, which compiles and launches it."""

import ast
import importlib.util
import inspect
import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import warpstore as ws
from warpstore import cli
from warpstore.bench import reports, suite
from warpstore.bench.timing import Cost, Figure
from warpstore.checker import report_json

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"(?ms)^(?:<!-- not run: ([^\n]+) -->\n)? *```(\w*)\n(.*?)^ *```$")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


class Block(NamedTuple):
    why_not_run: str | None
    language: str
    text: str
    line: int


def blocks(page, language=None):
    text = page.read_text()
    found = [Block(*m.groups(), text.count("\n", 0, m.start(3))) for m in FENCE.finditer(text)]
    return [block for block in found if language in (None, block.language)]


def prose(page):
    return FENCE.sub("", page.read_text())


def examples(page):
    return [block for block in blocks(page, "python") if not block.why_not_run]


def each_of(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@each_of(filter(examples, PAGES))
def test_the_python_runs_and_its_kernels_compile(dev, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WARPSTORE_DEVICE", dev.name)
    names = {}
    for block in examples(page):
        assert "assert" in block.text
        for kernel in re.findall(r"__global__ void (\w+)", block.text):
            assert f'compile(SOURCE, "{kernel}' in block.text
        exec(compile("\n" * block.line + block.text, page, "exec"), names)


@each_of(PAGES)
def test_no_code_escapes_these_tests(page):
    assert "```" not in prose(page)
    for block in blocks(page):
        assert block.language in ("python", "sh", "json", ""), "put C++ in Python that compiles it"
        if block.language == "python":
            ast.parse(block.text)
        elif block.language == "json":
            json.loads(block.text)
        else:
            assert not re.search(r"__global__|#include|(?m:^import )", block.text)
        if block.why_not_run:
            assert (ROOT / re.search(r"examples/\w+\.py", block.why_not_run)[0]).exists()


def check_warpstore(words, *, whole):
    """A command in a sentence need not be `whole`."""
    command = typer.main.get_command(cli.app)
    while words and hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    own = words[: words.index("--")] if "--" in words else words
    known = {"--help", *(name for each in command.params for name in each.opts)}
    assert {word for word in own if word.startswith("--")} <= known
    if whole and "--help" not in words:
        given = command.make_context("warpstore", words).params
        assert set(given.get("names") or ()) <= set(suite.BENCHMARKS)


def check_command(line, *, whole):
    words = shlex.split(line, comments=True)
    for word in words:
        assert not word.startswith("examples/") or (ROOT / word).exists()
    if words[:1] == ["warpstore"]:
        check_warpstore([word.strip("[]") for word in words[1:]], whole=whole)
    elif words[:1] == ["make"] and words[1:]:
        targets = re.findall(r"(?m)^([\w -]+):", (ROOT / "Makefile").read_text())
        assert words[1] in " ".join(targets).split()
    elif module := re.search(r"python -m ([\w.]+)", line):
        assert importlib.util.find_spec(module[1])
    elif extras := re.search(r"pip install .*\[(.*?)\]'", line):
        assert set(extras[1].split(",")) <= set(EXTRAS)


@each_of(PAGES)
def test_the_commands_parse(page):
    for block in blocks(page, "sh"):
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for line in re.sub(r"\\?\n +", " ", block.text).splitlines():
            check_command(line, whole=True)
    for line in re.findall(r"`((?:warpstore|make|pip) [^`]*)`", prose(page)):
        check_command(line, whole=False)


@pytest.mark.parametrize(
    "line",
    [
        "warpstore graph dfs g.txt",
        "warpstore graph bfs",
        "warpstore check x.py --stirct",
        "warpstore check examples/none.py",
        "warpstore bench [arrays]",
        "make tests",
        "python -m nothing",
        "pip install '.[all]'",
    ],
)
def test_a_wrong_command_would_be_found(line):
    with pytest.raises((AssertionError, KeyError, typer.BadParameter)):
        check_command(line, whole=True)


def keys(document):
    if isinstance(document, dict):
        return {key: keys(value) for key, value in document.items()}
    return list(map(keys, document)) if isinstance(document, list) else None


def shown(name):
    return json.loads(blocks(ROOT / "docs/reference" / name, "json")[0].text)


def test_a_race_report_has_the_keys_of_its_page(dev):
    kernel = dev.compile("__global__ void last(int* out) {\n  *out = blockIdx.x;\n}", "last")
    with ws.check(raises=False) as report:
        kernel.launch(2, 1, dev.zeros(1, "int32"))
    written, page = json.loads(report_json.render(report)), shown("report-format.md")
    assert keys(written) == keys(page)
    for key in ("kind", "severity", "space", "count", "kernel", "buffer", "offset", "fix"):
        assert written["findings"][0][key] == page["findings"][0][key]


def test_saved_figures_have_the_keys_of_their_page(tmp_path):
    figures = [Figure("", "", 1, "", 1), Cost("", "", 1)]
    reports.write_json(tmp_path / "saved.json", [reports.Result("", "", figures)])
    assert keys(json.loads((tmp_path / "saved.json").read_text())) == keys(shown("bench-format.md"))


def public_words():
    for module, names in ((ws, ws.__all__), (ws.graph, ws.graph.__all__), (ws.interop, ["Loader"])):
        for name in names:
            thing = getattr(module, name)
            members = {n: v for n, v in vars(thing).items() if not n.startswith("_")}
            yield from (name, *members)
            built = thing in (ws.Cache, ws.SkipList, ws.interop.Loader)
            for each in (thing.__init__ if built else thing, *(getattr(thing, n) for n in members)):
                if inspect.isfunction(each) or inspect.ismethod(each):
                    yield from inspect.signature(each).parameters


def test_every_option_of_a_command_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    commands = [typer.main.get_command(cli.app)]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
    options = {name for each in commands for option in each.params for name in option.opts}
    assert {name for name in options if name.startswith("--") and name not in manual} == set()


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES)))
    assert set(public_words()) - words - {"self"} == set()


@each_of(PAGES)
def test_links_lead_somewhere(page):
    for name, section in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", re.sub("`.*?`", "", prose(page))):
        target = page.parent / name if name else page
        assert target.exists()
        if section:
            titles = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert section in [re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles]


def test_the_readme_lists_every_page():
    table = README.read_text().partition("\n## Pages\n")[2]
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in table] == []
