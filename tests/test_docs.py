import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/devices.md",
        "docs/python-kernels.md",
        "docs/arrays.md",
        "docs/writing.md",
        "docs/layouts.md",
        "docs/logs.md",
        "docs/skiplist.md",
        "docs/store.md",
        "docs/checker.md",
        "docs/graphs.md",
        "docs/pytorch.md",
    ],
)
def test_the_examples_run(dev, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WARPSTORE_DEVICE", dev.name)
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
    assert any("assert" in example for example in examples)
    exec(compile("\n".join(examples), page, "exec"), {})


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in (ROOT / "README.md", *pages):
        prose = re.sub(r"(?s)```.*?```|`[^`]*`", "code", page.read_text())
        for name, section in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
            text = (page.parent / name if name else page).read_text()
            titles = re.findall(r"(?m)^#+ (.*)", text)
            anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in titles]
            assert section in ("", *anchors), f"{page.name} links to {name}#{section}"
    assert all(f"(docs/{page.name})" in (ROOT / "README.md").read_text() for page in pages)
