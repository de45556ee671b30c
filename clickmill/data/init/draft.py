"""Drafting a recipe for a log: a ``Proposal`` as commented TOML, and as a table of decisions."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import tomli_w

from clickmill.config.data import DataConfig
from clickmill.core import urls
from clickmill.data.init.event_time import DAY, TimeColumn
from clickmill.data.init.proposal import FEATURES, Proposal, propose
from clickmill.data.init.raw_sample import take_sample
from clickmill.data.init.roles import Guess
from clickmill.data.sources.discovery import expand

#: The days that a log must span for its training rows to cover every hour, and every weekday.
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


@dataclass(frozen=True)
class Draft:
    """A proposed recipe's text, and what its user should check."""

    text: str
    warnings: list[str]
    #: For each column: its name, its use, and the reason.
    decisions: list[tuple[str, str, str]]


def draft_recipe(pattern: str, folder: str, config: DataConfig) -> Draft:
    """Propose a recipe to be saved in ``folder``. ``config`` holds what the user has set."""
    pattern = urls.conceal([pattern])[0]
    proposal = propose(take_sample(expand([pattern]), config), config, pattern)
    is_fixed = urls.is_remote(pattern) or os.path.isabs(pattern)
    written = pattern if is_fixed else os.path.relpath(pattern, folder)
    sampled = proposal.sample.files
    files = f"{len(sampled)} files" if len(sampled) > 1 else min(sampled)
    first_word = re.search(r"\w[\w-]{0,60}", os.path.basename(pattern.rstrip("/")))
    lines = [
        _comment(f"Guessed from {len(proposal.labels):,} rows of {os.path.basename(files)}."),
        *(_comment(f"Warning: {warning}") for warning in proposal.warnings),
        _setting("name", first_word[0] if first_word else "clicks"),
        "",
        "[data]",
        f"paths = [{_value(written)}]  # Relative to this file; globs work.",
        *_data_lines(proposal),
        "",
        "[features]",
    ]
    if time := proposal.time:
        spanned = [part for part, days in _CALENDAR_DAYS.items() if time.span >= days * DAY]
        if parts := [part for part in spanned if part != "hour" or time.has_hours]:
            lines.append(f"{_setting('calendar', parts)}  # Callers must then send the time too.")
    return Draft("\n".join([*lines, _ENDING]), proposal.warnings, [*_decisions(proposal)])


def _data_lines(proposal: Proposal) -> Iterator[str]:
    """The lines of ``[data]`` after the paths, and of ``[checks]``."""
    if time := proposal.time:
        yield f"{_setting('time', time.name)}  # {_span(time)}"
        yield from (_setting("time_format", each) for each in time.formats if each)
        if "timezone" not in proposal.settings:
            yield '# timezone = "Europe/Paris"  # Where days begin. Default: UTC.'
        yield 'split = "time"  # The latest rows are held out.'
    elif _is_sorted_by_label(proposal.labels):
        yield 'split = "random"  # The rows are sorted by their label.'
    else:
        yield 'split = "time"  # The last rows are held out. If they are in no order: "random".'
    yield from (_setting(key, value) for key, value in proposal.settings.items())
    yield f"{_setting('label', proposal.label)}  # {_clicks(proposal)}"
    if not proposal.guesses:
        yield "# The columns are Criteo's."
        return

    for key, value, use in proposal.suggestions:
        yield _comment(f"{_setting(key, value)}  # {use}")
    row_id = _row_id(proposal)
    if row_id:
        yield f"{_setting('id_column', row_id)}  # Differs in every row. Copied beside the scores."
    for name, guess in proposal.guesses.items():
        if guess.role not in FEATURES and name != row_id:
            yield _comment(f"Left out: {name!r} {guess.why}")
    yield "# Put a column that is left out back only if it is known before the impression."
    for role in ("dense", "sparse"):
        yield f"{FEATURES[role]} = ["
        for name, guess in proposal.guesses.items():
            if guess.role == role:
                yield f"    {_entry(f'{_value(name)},', guess)}"
        yield "]"
    if lists := {name: g for name, g in proposal.guesses.items() if g.role == "multi-hot"}:
        yield "\n[data.lists]  # How many of a list's first ids to use."
        yield from (_entry(f"{_value(name)} = {g.slots}", g) for name, g in lists.items())
    if drifting := [name for name, guess in proposal.features().items() if guess.drifts]:
        yield "\n[checks]"
        yield f"{_setting('ignore_columns', drifting)}  # They change by the day."


def _entry(text: str, guess: Guess) -> str:
    if guess.leak:
        return _comment(f"{text}  # Left out: it {guess.leak}")
    return f"{text}  {_comment(guess.why)}"


def _decisions(proposal: Proposal) -> Iterator[tuple[str, str, str]]:
    yield proposal.label, "label", _clicks(proposal)
    if proposal.time:
        yield proposal.time.name, "time", _span(proposal.time)
    if not proposal.guesses:
        yield "I1 to I13", "numbers", "Criteo's columns"
        yield "C1 to C26", "categories", "Criteo's columns"
    for name, guess in proposal.features().items():
        exempt = "; changes by the day, so the data checks ignore it" if guess.drifts else ""
        yield name, FEATURES[guess.role], guess.why + exempt
    for name, guess in proposal.guesses.items():
        if guess.leak or guess.role not in FEATURES:
            use = "id_column" if name == _row_id(proposal) else "left out"
            yield name, use, guess.leak or guess.why


def _row_id(proposal: Proposal) -> str | None:
    return next((name for name, guess in proposal.guesses.items() if guess.role == "row id"), None)


def _is_sorted_by_label(labels: np.ndarray) -> bool:
    """Whether the last tenth of the rows lacks a class that is common in the whole sample."""
    last = labels[len(labels) * 9 // 10 :]
    return any(np.sum(labels == label) > 100 and label not in last for label in (0, 1))


def _clicks(proposal: Proposal) -> str:
    return f"{np.mean(proposal.labels == 1):.1%} clicks"


def _span(time: TimeColumn) -> str:
    first = datetime.fromtimestamp(int(time.instants.min()) // 10**6, UTC)
    last = first + timedelta(microseconds=time.span)
    return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"


def _setting(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{key} = [{', '.join(map(_value, value))}]"
    return f"{key} = {_value(value)}"


def _value(value: Any) -> str:
    return tomli_w.dumps({"key": value}).removeprefix("key = ").removesuffix("\n")


def _comment(text: str) -> str:
    """Make a TOML comment. Line breaks are escaped, so that a name cannot become a setting."""
    return "# " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
