"""What the top of the report says of the data."""

from typing import get_args

import pytest

from clickmill.core.findings import DataSubject, Finding
from clickmill.formats.manifests import ParsedFile
from clickmill.operations.report.summary import data_warnings, with_sizes
from clickmill.schema.rules import DayRows


def day(number, rows=1000, **others):
    date = f"2030-01-{number:02}"
    entry = {"name": date, "digest": date, "date": date, "role": "data", "rows": rows}
    checked = {"passed": 1.0, "usual_rows": 1000 if number > 1 else None}
    return entry | checked | {"verdict": "passed", "problems": []} | others


def file(rows, rejected=0, **others):
    return ParsedFile("/logs/a.csv", "a", 0, "data", rows, 1, rejected, "", True, **others)


def warned(days, files=(), findings=()):
    return " ".join(data_warnings(with_sizes(days, files), files, findings))


@pytest.mark.parametrize(
    ("days", "files", "words"),
    [
        ([day(1), day(2, 750)], [], "2030-01-02 has 750 rows, 25% fewer than the usual 1,000."),
        ([day(1, 750), day(2), day(3)], [], "2030-01-01 has 750 rows, 25% fewer"),
        ([day(1), day(2, 750, passed=0.75)], [], "and they end 75% into the day."),
        ([day(1), day(2), day(4)], [], "2030-01-03 has no rows."),
        ([day(1)], [file(750, 250)], "a.csv lost 25% of its rows as bad rows."),
    ],
)
def test_lost_rows_are_named(days, files, words):
    assert words in warned(days, files)


def test_ordinary_days_draw_no_warning():
    assert not warned([day(1, 900), day(2, 1100), day(3, 880)], [file(10_000, 3)])
    assert not warned([day(1), day(8), day(15)])
    assert not warned([day(1), day(2), day(9, 50, role="test")])
    waiting_for_labels = file(1000, days={"2030-01-02": DayRows(1000, 1, 0, 1)})
    assert not warned([day(1), day(2, 500, passed=0.5)], [waiting_for_labels])
    assert not warned([day(1)], findings=[Finding("speed", "note", "Slow.")])


def test_every_finding_about_the_data_is_a_warning():
    for subject in get_args(DataSubject):
        assert subject in warned([day(1), day(2)], findings=[Finding(subject, "note", "So.")])
