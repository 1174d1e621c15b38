"""Parses the documentation, and records which of its code blocks the tests run."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}

# Block selectors: a page name and a substring of the block, as in "api.md: create_tenant".
TESTED_SELECTORS = set()


@dataclass(frozen=True)
class CodeBlock:
    page: str
    line: int
    text: str

    def matches_selector(self, selector):
        page, _, substring = selector.partition(": ")
        return page == self.page and substring in self.text


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text(encoding="utf-8"))


def list_inline_tokens(page, *token_types):
    return [child for token in parse_page(page) for child in token.children or () if child.type in token_types]


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    page_tokens = parse_page(page)
    headings = (
        page_tokens[index + 1].content for index, token in enumerate(page_tokens) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_code_blocks():
    fenced = ((page, token) for page in PAGES for token in parse_page(page) if token.type in ("fence", "code_block"))
    return [CodeBlock(page, token.map[0] + 1, token.content) for page, token in fenced]


def get_block_text(selector):
    texts = [block.text for block in list_code_blocks() if block.matches_selector(selector)]
    assert len(texts) == 1, f"{selector!r} matches {len(texts)} blocks."
    return texts[0]


def use_blocks(*selectors):
    """Pass the blocks that `selectors` match to a test, as `blocks`, and add them to `TESTED_SELECTORS`."""
    TESTED_SELECTORS.update(selectors)
    return pytest.mark.parametrize("blocks", [selectors], indirect=True, ids=[selectors[0].partition(":")[0]])


def split_commands(block):
    """Split `block` into its shell commands, so that a test can pass one command's output to the next."""
    return re.split(r"\n(?=\w)", block.strip())
