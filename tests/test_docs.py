import re
from pathlib import Path
from typing import get_args

from clickmill.core.findings import Subject
from docs import recipe_reference

ROOT = Path(__file__).parents[1]


def test_the_recipe_reference_is_current():
    stale = "run: python docs/recipe_reference.py"
    assert recipe_reference.PAGE.read_text(encoding="utf-8") == recipe_reference.render(), stale


def test_the_table_of_findings_has_every_subject():
    page = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    page = page.partition("## Every finding")[2]
    assert {*re.findall(r"^\| `([a-z -]+)` \|", page, re.MULTILINE)} == {*get_args(Subject)}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)}


def test_links_between_the_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), (page, link)
            assert not anchor or anchor in anchors(target), (page, link)
