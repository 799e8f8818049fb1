"""The manual's relative links and anchors lead somewhere, and its index lists every page."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
INDEX = ROOT / "docs/README.md"
PAGES = sorted(INDEX.parent.glob("*.md"))


@cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link and image."""
    for block in parse(page):
        for token in block.children or ():
            if target := token.attrGet("href") or token.attrGet("src"):
                url = urlsplit(target)
                if not url.scheme:
                    yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def anchors(page):
    """The anchors that GitHub gives a page's headings. It numbers those that repeat."""
    tokens, found = parse(page), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[index + 1].children)
            anchor = stem = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            count = 0
            while anchor in found:
                count += 1
                anchor = f"{stem}-{count}"
            found.add(anchor)
    return found


def broken_links(page):
    return [
        (path, anchor) for path, anchor in links(page) if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `best_of`, too\n# Twice\n# Twice\n```sh\n# comment\n[code](code.md)\n```\n"
        "[a](#best_of-too) [b](page.md#twice-1) [c](https://example.com) [d](#comment) ![e](gone.png)\n"
    )
    assert broken_links(page) == [(page, "comment"), (tmp_path.resolve() / "gone.png", "")]


def test_the_index_lists_every_page_and_example():
    listed = {path for path, _ in links(INDEX)}
    assert {*PAGES, *ROOT.glob("examples/*.py")} - listed == {INDEX}
