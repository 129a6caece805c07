import re
from pathlib import Path

import pytest

from support.docs import FENCED, PAGES, ROOT, page_name

LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
FOLDERS = ("src", "csrc", "tests", "scripts", "examples", "benchmarks", "docs", "pkg", ".ci")
PATH = re.compile(rf"(?<![\w/.-])(?:\./)?((?:{'|'.join(map(re.escape, FOLDERS))})/[\w/.-]*\w)")
every_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_files_and_headings_that_exist(page):
    def leads_somewhere(path: str, anchor: str) -> bool:
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = LINK.findall(FENCED.sub("", page.read_text()))
    assert [link for link in links if not leads_somewhere(*link)] == []


@every_page
def test_repository_paths_exist(page):
    """`NAME` stands for any name, so only the folder before it must exist."""
    paths = {path.partition("NAME")[0] for path in PATH.findall(page.read_text())}
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_code_and_scripts_name_exist():
    files = [*(ROOT / "src").rglob("*.py"), *(ROOT / "scripts").rglob("*"), ROOT / ".ci/run"]
    texts = (file.read_text(errors="replace") for file in files if file.is_file())
    named = {page for text in texts for page in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path, _ in LINK.findall((ROOT / "README.md").read_text())}
    assert set((ROOT / "docs").rglob("*.md")) <= linked
