"""Every link in the guide, and every mention of a page in the code, leads somewhere."""

import re

import pytest

from tests.guide.pages import GUIDE, PAGES, ROOT, text_of


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_their_anchors_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert anchors_of(target).count(anchor) == 1, f"{file}#{anchor}"


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\((\w+\.md)\)", text_of("README.md")))
    assert listed == {page.name for page in GUIDE.glob("*.md")} - {"README.md"}


def test_the_pages_that_the_code_names_exist():
    mentioned = set()
    for folder in (ROOT / "compat", ROOT / "examples", GUIDE / "examples"):
        for path in folder.rglob("*.py"):
            mentioned.update(re.findall(r"\b[a-z_0-9]+\.md\b", path.read_text(encoding="utf-8")))
    assert "reference.md" in mentioned
    assert [name for name in mentioned if not (GUIDE / name).exists()] == []
