"""The source tree keeps its shape, and docs/architecture.md describes that tree."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("clickmill", "clickmill_cli", "components", "flows", "tasks")
SOURCES = {
    path.relative_to(ROOT): path.read_text(encoding="utf-8")
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def test_no_folder_is_a_heap():
    assert max(Counter(path.parent for path in SOURCES).values()) <= 18


def test_no_two_public_classes_share_a_name():
    names = Counter(re.findall(r"(?m)^class ([A-Z]\w*)", "\n".join(SOURCES.values())))
    # The second Scorer is the first, under the name that an export gives it.
    assert {name for name, count in names.items() if count > 1} == {"Scorer"}


def test_only_the_upgrade_module_names_an_earlier_release():
    knowing = [str(p) for p, text in SOURCES.items() if re.search(r"(?i)releases? \d\.\d", text)]
    assert knowing == ["clickmill/formats/upgrade.py"]


def test_every_module_on_the_architecture_page_exists_and_has_the_name_before_it():
    for name, named in re.findall(r"(?:`([\w.]+)` (?:\(|in ))?`(\w+/[\w/]+\.py)`", PAGE):
        found = [path for path in (ROOT / named, ROOT / "clickmill" / named) if path.exists()]
        assert found, named
        assert name.rpartition(".")[2] in found[0].read_text(encoding="utf-8"), (name, named)


def test_every_package_is_on_the_architecture_page():
    packages = {path.parent for path in SOURCES if len(path.parent.parts) in (2, 3)}
    inner = [package for package in packages if package.parts[0] == "clickmill"]
    assert [package for package in inner if f"{package.name}/`" not in PAGE] == []
