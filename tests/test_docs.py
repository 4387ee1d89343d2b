"""The manual's links lead somewhere, and the messages that it quotes are ones that we print."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_each_quoted_symptom_is_a_message_of_ours():
    trees = (ast.parse(file.read_bytes()) for file in ROOT.glob("lightning_fleet/**/*.py"))
    texts = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    symptoms = re.findall(r"^\|([^|]*)", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    quoted = re.findall(r'"([^"]+)"', "\n".join(symptoms))
    assert quoted
    assert [words for words in quoted if words not in texts] == []
