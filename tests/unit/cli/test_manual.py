"""The manual's reference is that of the code, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
from harness import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_reference_is_what_the_script_prints():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/generate-reference"], text=True)
    assert (ROOT / "docs/commands.md").read_text() == printed, "run: scripts/generate-reference > docs/commands.md"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_its_heading(page):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page))):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
