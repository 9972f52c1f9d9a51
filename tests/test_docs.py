import re
import tomllib

import pytest

import rfkern as rf
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES
}


@pytest.mark.parametrize("name", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": __name__}
    for block in EXAMPLES[name]:
        exec(compile(block, name, "exec", dont_inherit=True), namespace)
    assert namespace["rf"] is rf


def test_every_public_name_is_in_the_reference():
    words = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text()))
    modules = [rf, rf.ops, rf.grids, rf.diagnostics, rf.training, rf.diffusers]
    modules.append(pytest.importorskip("rfkern.serving", exc_type=ImportError))
    assert {name for module in modules for name in module.__all__} <= words


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [path.parent.relative_to(ROOT) for path in (ROOT / "rfkern").rglob("__init__.py")]
    assert {".".join(folder.parts) for folder in folders} <= set(listed)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor


def test_every_public_name_exists():
    assert all(getattr(rf, name) is not None for name in rf.__all__)
    assert not hasattr(rf, "Sample")
