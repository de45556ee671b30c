"""The findings on a log, as a commented recipe and as a list of decisions."""

import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import tomli_w

from clickmill.core import urls
from clickmill.data.init.event_time import DAY, Times
from clickmill.data.init.proposal import FEATURES, Proposal
from clickmill.data.init.raw_sample import RawSample
from clickmill.data.init.roles import Guess

#: From so many days on, the training rows hold every hour, and every weekday.
_CALENDAR_DAYS = {"hour": 1.5, "weekday": 9}

_ENDING = """\
# min_count = 10  # Rarer ids share one embedding. Default: 2 to 10, by the number of rows.

[model]
kind = "dcn"
embedding_dim = 16

[train]
epochs = 1
catch_up = true  # Once it is measured, the model also learns the held-out rows.
"""


def recipe_text(found: Proposal, sample: RawSample, pattern: str, folder: str) -> str:
    is_fixed = urls.is_remote(pattern) or os.path.isabs(pattern)
    written = pattern if is_fixed else os.path.relpath(pattern, folder)
    files = f"{len(sample.files)} files" if len(sample.files) > 1 else min(sample.files)
    lines = [
        _comment(f"Guessed from {len(found.labels):,} rows of {os.path.basename(files)}."),
        *(_comment(f"Warning: {warning}") for warning in found.warnings),
        _setting("name", _model_name(pattern)),
        "",
        "[data]",
        f"paths = [{_value(written)}]  # Relative to this file; globs work.",
        *_data(found),
        "",
        "[features]",
    ]
    if calendar := _calendar(found.time):
        lines.append(f"{_setting('calendar', calendar)}  # Callers must then send the time too.")
    return "\n".join(lines) + "\n" + _ENDING


def _calendar(time: Times | None) -> list[str]:
    parts = [part for part, days in _CALENDAR_DAYS.items() if time and time.span >= days * DAY]
    return [part for part in parts if part != "hour" or (time and time.has_hours)]


def _data(found: Proposal) -> Iterator[str]:
    """The lines of ``[data]`` after the paths, and of ``[checks]``."""
    if time := found.time:
        yield f"{_setting('time', time.name)}  # {_span(time)}"
        yield from (_setting("time_format", each) for each in time.formats if each)
        if "timezone" not in found.settings:
            yield '# timezone = "Europe/Paris"  # Where days begin. Default: UTC.'
        yield 'split = "time"  # The latest rows are held out.'
    elif _is_sorted_by_label(found.labels):
        yield 'split = "random"  # The rows are sorted by their label.'
    else:
        yield 'split = "time"  # The last rows are held out. If they are in no order: "random".'
    yield from (_setting(key, value) for key, value in found.settings.items())
    yield f"{_setting('label', found.label)}  # {_clicks(found)}"
    if not found.guesses:
        yield "# The columns are Criteo's."
        return

    for key, value, use in found.suggestions:
        yield _comment(f"{_setting(key, value)}  # {use}")
    row_id = _row_id(found)
    if row_id:
        yield f"{_setting('id_column', row_id)}  # Differs in every row. Copied beside the scores."
    for name, guess in found.guesses.items():
        if guess.role not in FEATURES and name != row_id:
            yield _comment(f"Left out: {name!r} {guess.why}")
    yield "# Put a column that is left out back only if it is known before the impression."
    for role in ("dense", "sparse"):
        yield f"{FEATURES[role]} = ["
        for name, guess in found.guesses.items():
            if guess.role == role:
                yield f"    {_entry(f'{_value(name)},', guess)}"
        yield "]"
    if lists := {name: g for name, g in found.guesses.items() if g.role == "multi-hot"}:
        yield "\n[data.lists]  # How many of a list's first ids to use."
        yield from (_entry(f"{_value(name)} = {g.slots}", g) for name, g in lists.items())
    if drifting := [name for name, guess in found.features().items() if guess.drifts]:
        yield "\n[checks]"
        yield f"{_setting('ignore_columns', drifting)}  # They change by the day."


def _entry(text: str, guess: Guess) -> str:
    if guess.leak:
        return _comment(f"{text}  # Left out: it {guess.leak}")
    return f"{text}  {_comment(guess.why)}"


def decisions(found: Proposal) -> Iterator[tuple[str, str, str]]:
    yield found.label, "label", _clicks(found)
    if found.time:
        yield found.time.name, "time", _span(found.time)
    if not found.guesses:
        yield "I1 to I13", "numbers", "Criteo's columns"
        yield "C1 to C26", "categories", "Criteo's columns"
    for name, guess in found.features().items():
        exempt = "; changes by the day, so the data checks ignore it" if guess.drifts else ""
        yield name, FEATURES[guess.role], guess.why + exempt
    for name, guess in found.guesses.items():
        if guess.leak or guess.role not in FEATURES:
            yield (
                name,
                "id_column" if name == _row_id(found) else "left out",
                guess.leak or guess.why,
            )


def _row_id(found: Proposal) -> str | None:
    return next((name for name, guess in found.guesses.items() if guess.role == "row id"), None)


def _is_sorted_by_label(labels: np.ndarray) -> bool:
    """Whether the last tenth lacks a label of which it should hold many."""
    last = labels[len(labels) * 9 // 10 :]
    return any(np.sum(labels == label) > 100 and label not in last for label in (0, 1))


def _clicks(found: Proposal) -> str:
    return f"{np.mean(found.labels == 1):.1%} clicks"


def _span(time: Times) -> str:
    first = datetime.fromtimestamp(int(time.instants.min()) // 10**6, UTC)
    last = first + timedelta(microseconds=time.span)
    return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"


def _model_name(pattern: str) -> str:
    word = re.search(r"\w[\w-]{0,60}", os.path.basename(pattern.rstrip("/")))
    return word[0] if word else "clicks"


def _setting(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{key} = [{', '.join(map(_value, value))}]"
    return f"{key} = {_value(value)}"


def _value(value: Any) -> str:
    return tomli_w.dumps({"key": value}).removeprefix("key = ").removesuffix("\n")


def _comment(text: str) -> str:
    """A name with a line break in it must not become a setting."""
    return "# " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
