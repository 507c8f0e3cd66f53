"""The manual stays short, and its links lead somewhere."""

import re

from launching import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_the_pages_for_users_have_at_most_20_000_words():
    """As `wc -w` counts them, so with code and the bars of tables."""
    for_users = [p for p in PAGES if p.parent.name != "internals" and p.name != "CHANGELOG.md"]
    words = {str(page.relative_to(ROOT)): len(page.read_text().split()) for page in for_users}
    assert sum(words.values()) <= 20_000, words


def test_every_link_has_its_target():
    broken = [
        f"{page.name}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(PAGES[0])} == set()


def test_the_code_names_only_pages_that_exist():
    folders = "psvar", "examples", "benchmarks", "tests"
    missing = [
        f"{source.relative_to(ROOT)}: {path}"
        for folder in folders
        for source in (ROOT / folder).rglob("*.py")
        for path in re.findall(r"docs/[\w/-]+\.md", source.read_text())
        if not (ROOT / path).exists()
    ]
    assert missing == []
