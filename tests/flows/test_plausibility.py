"""A result that is too good, or no good, draws a warning in the terminal and in the report."""

import html
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.commands import reused


def warnings_of(user, frames, *numbers):
    """The same of a first run and of one that reuses it."""
    for day, frame in enumerate(frames):
        frame.to_csv(user.folder / f"day_{day}", index=False)
    words = ["run", "--data", "day_*", "--set", f"data.numbers={[*numbers]}", "--until", "evaluate"]
    first, again = (user.run(*words).stderr for _ in range(2))
    found = [line.partition("Warning: ")[2] for line in first.splitlines() if "Warning: " in line]
    result = user.json(*words)
    assert "features" in reused(result)
    report = html.unescape(Path(result["report"]).read_text())
    assert all(warning in again and warning in report for warning in found)
    return found


@pytest.mark.long
def test_a_leak_and_a_copy(user):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"label": random.integers(0, 2, 3000), "x": random.random(3000)})
    frame["<seconds>"] = frame["label"] * 3 + random.normal(size=3000)
    leak, copy = warnings_of(user, [frame, frame[::-1]], "x", "<seconds>")
    assert "<seconds> alone nearly gives the label away" in leak
    assert "100% of the held-out rows repeat training rows" in copy


@pytest.mark.long
def test_labels_that_do_not_belong_to_their_rows(user):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"label": random.integers(0, 2, 5000), "x": random.random(5000)})
    (warning,) = warnings_of(user, [frame], "x")
    assert "no better than chance" in warning
