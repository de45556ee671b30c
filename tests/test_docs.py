import re
from pathlib import Path

from docs import recipe_reference

ROOT = Path(__file__).parents[1]


def test_the_recipe_reference_is_current():
    stale = "run: python docs/recipe_reference.py"
    assert recipe_reference.PAGE.read_text(encoding="utf-8") == recipe_reference.render(), stale


def test_links_between_the_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
        assert [each for each in targets if not (page.parent / each).exists()] == [], page
