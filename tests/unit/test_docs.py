"""The links and source paths in the docs resolve."""

import re

import pytest

from tests.support import REPOSITORY_ROOT

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    """Return the anchor that GitHub gives each heading of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


@each_page
def test_source_paths_exist(page):
    packages = REPOSITORY_ROOT, REPOSITORY_ROOT / "vllm_plugin"
    paths = re.findall(r"`(\w+(?:/\w+)+\.(?:py|txt|h|cpp))`", page.read_text())
    missing = [path for path in paths if not any((root / path).exists() for root in packages)]
    assert missing == []
