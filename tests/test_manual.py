"""The manual's internal links resolve."""

import re

from tests.support.guides import DOCS


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_resolve_and_readme_links_every_page():
    readme, broken = DOCS.parent / "README.md", []
    for page in (readme, DOCS.parent / "CHANGELOG.md", *DOCS.glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme.read_text("utf-8")] == []
