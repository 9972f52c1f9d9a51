import re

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
    assert set(rf.__all__ + rf.ops.__all__) <= words
    words = set(re.findall(r"\w+", (ROOT / "docs/diagnostics.md").read_text()))
    assert set(rf.diagnostics.__all__) <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
