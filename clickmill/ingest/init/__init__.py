"""``clickmill init``: writing a commented recipe from a sample of a log's rows."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import tomli_w

from clickmill.config.data import FORM_KEYS, DataConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.ingest import partitions
from clickmill.ingest.discovery import expand
from clickmill.ingest.init import names, roles
from clickmill.ingest.init.event_time import DAY, Times, choose_event_time, find_times
from clickmill.ingest.init.label import find_label, read_labels
from clickmill.ingest.init.roles import Guess, Sampled
from clickmill.ingest.init.sample import Sample, take_sample
from clickmill.ingest.init.suggestions import suggest
from clickmill.ingest.leaks import leak_of
from clickmill.ingest.listing import fixed_folder

#: What ``--set`` may settle, besides a file's form and its label.
TIME_KEYS = ("time", "time_format", "timezone")
_FEATURES = {"dense": "numbers", "sparse": "categories", "multi-hot": "lists"}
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


@dataclass(frozen=True)
class Draft:
    """A recipe's text, and what its user should check."""

    text: str
    warnings: list[str]
    #: For each column: its name, its use, and the reason.
    decisions: list[tuple[str, str, str]]


@dataclass
class _Findings:
    """What is known of a log so far."""

    label: str
    labels: np.ndarray
    #: The keys of ``[data]`` that say how to read the files.
    settings: dict[str, Any]
    warnings: list[str] = field(default_factory=list)
    time: Times | None = None
    guesses: dict[str, Guess] = field(default_factory=dict)
    suggestions: list[tuple[str, Any, str]] = field(default_factory=list)

    def features(self, *wanted: str) -> dict[str, Guess]:
        """Those that the recipe uses, in these roles or in any."""
        roles = wanted or _FEATURES
        return {name: g for name, g in self.guesses.items() if g.role in roles and not g.leak}


def draft_recipe(pattern: str, folder: str, config: DataConfig) -> Draft:
    """``folder`` is where the recipe will lie, and ``config`` what the user has settled."""
    pattern = urls.conceal([pattern])[0]
    sample = take_sample(expand([pattern]), config)
    given = config.model_dump(exclude_unset=True)
    settings = {key: value for key, value in sample.settings.items() if value}
    kept = (*FORM_KEYS, "list_separator", "positive", "timezone")
    settings |= {key: given[key] for key in kept if key in given}

    if sample.is_criteo and not config.time:
        found = _of_criteo(sample, config.label, settings, pattern)
    else:
        label = find_label(sample.columns, given.get("label"), pattern)
        unlabelled = [file for file, own in sample.files.items() if label not in own]
        sample = sample.of_files_with(label)
        found = _of_own_columns(sample, label, config, settings, pattern)
        if unlabelled:
            # With its folders, as a part of every other partition may have the same name.
            root = f"{fixed_folder(pattern)}/"
            found.settings["exclude"] = [file.removeprefix(root) for file in unlabelled]
            listed = ", ".join(found.settings["exclude"])
            found.warnings.append(f"data.exclude leaves out {listed}, for lack of {label}.")
    if sample.settings:
        found.warnings.insert(0, f"{pattern} seems to have no header, so its columns are numbered.")
    # Many files stand for the log even if only their starts do for them.
    if sample.unfinished and len(sample.files) < 3:
        found.warnings.append(f"Only the start of {sample.unfinished[0]} was read, as it is long.")
    if bad := np.count_nonzero(found.labels < 0):
        found.warnings.append(
            f"{bad:,} of the sample's rows have no label. A run stops at the first such row, "
            "unless data.max_bad_rows allows for them."
        )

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
    return Draft("\n".join(lines) + "\n" + _ENDING, found.warnings, [*_decisions(found)])


def _of_criteo(sample: Sample, label: str, settings: dict[str, Any], where: str) -> _Findings:
    """Criteo's columns need no list, and none can be left out of it."""
    found = _Findings(label, sample.columns["label"].to_numpy(), settings)
    if np.all(found.labels < 0):
        raise UserError(f"{where} has Criteo's columns but no label. Give labelled rows.")
    found.labels = found.labels[known := found.labels >= 0]
    for name, column in [*sample.columns.items()][1:]:
        values = column if pa.types.is_floating(column.type) else column.cast("int64").fill_null(-1)
        if evidence := leak_of(found.labels, values.to_numpy(zero_copy_only=False)[known]):
            found.warnings.append(
                f"Column {name} alone gives the label away ({evidence}): is it known only after "
                "the click? Check the data."
            )
    return found


def _of_own_columns(
    sample: Sample, label: str, config: DataConfig, settings: dict[str, Any], where: str
) -> _Findings:
    others = [Sampled(name, values) for name, values in sample.columns.items() if name != label]
    warnings = []
    if not {"decimal", "list_separator"} & {*settings} and roles.has_decimal_commas(others):
        settings["decimal"], config = ",", config.model_copy(update={"decimal": ","})
        warnings.append('Values such as 1,5 are taken as numbers: data.decimal = ",".')
    mark = config.list_separator or roles.find_list_separator(others, config.decimal)
    for column in others:
        column.list_separator, column.decimal = mark, config.decimal
    labels = read_labels(label, sample.columns[label], config, where)
    found = _Findings(label, labels, settings, warnings)
    if "label" not in config.model_fields_set and not names.is_label(label):
        warnings.append(f"{label} is taken as the label. If it is not, choose one with --label.")

    if config.time and config.time not in sample.columns:
        raise UserError(f"data.time: {where} has no column {config.time!r}. Check its name.")
    # Days already go by the paths, so a partition's date is neither a feature nor the event time.
    keys = {key for file in sample.files for key in partitions.partition_values(file)}
    keys = {key for key in keys if partitions.is_time_key(key) and key != config.time}
    inside = [column for column in others if column.name not in keys]
    times = {each.name: each for each in find_times(inside, config)}
    found.time = times[config.time] if config.time else _usable_time(inside, times, warnings)
    days = _days(sample, found.time)
    for column in others:
        if found.time and column.name == found.time.name:
            continue
        if column.name in keys:
            guess = Guess("unused", "is the time of a partition")
        elif column.name in times or _is_unread_time(column):
            guess = Guess("unused", "is a time, which later rows will not repeat")
        else:
            guess = roles.guess_role(column, labels, days)
        found.guesses[column.name] = guess

    if not found.features():
        first = [*found.guesses.items()][:5]
        reasons = "; ".join(f"{name} {guess.leak or guess.why}" for name, guess in first)
        raise UserError(f"{where} has no column to learn from: {reasons}. Give a file with some.")
    if any(guess.role == "multi-hot" for guess in found.guesses.values()):
        settings["list_separator"] = mark
    if optional := [n for n in found.features() if any(n not in f for f in sample.files.values())]:
        settings["optional_columns"] = optional
    warnings += _doubts(found.guesses)
    single = [
        name for name, g in found.guesses.items() if g.role not in ("multi-hot", "unreadable")
    ]
    found.suggestions += suggest([column for column in others if column.name in single], labels)
    return found


def _doubts(guesses: dict[str, Guess]) -> Iterator[str]:
    """The warnings on columns that are left out, and that the user may want."""
    for name, guess in guesses.items():
        if guess.role == "unreadable":
            yield f"Column {name} is left out, because it {guess.why}."
    if leaks := [name for name, guess in guesses.items() if guess.leak]:
        yield (
            "Left out, because they seem to be known only after the impression: "
            f"{', '.join(leaks)}. Is that so? The recipe has the evidence for each."
        )


def _usable_time(
    sample: list[Sampled], times: dict[str, Times], warnings: list[str]
) -> Times | None:
    """The event time, or a warning if there seems to be one that a run could not read."""
    time = choose_event_time([*times.values()])
    if time and not time.missing and len(time.formats) == 1:
        return time
    if time and time.missing:
        name, problem = time.name, f"{time.missing:.2%} of its rows lack it"
        advice = "To use it, set data.time, and data.max_bad_rows for those rows."
    elif time:
        name, problem = time.name, f"it can be read as {' or '.join(map(str, time.formats))}"
        advice = "Set data.time, and data.time_format to the right one."
    elif unread := [c.name for c in sample if c.name not in times and _is_unread_time(c)]:
        name, problem = unread[0], "it is written in no usual way"
        advice = 'Set data.time, and data.time_format to a pattern or a unit such as "s".'
    else:
        return None
    warnings.append(
        f"{name} seems to be the event time, but {problem}, so the rows are split in the order "
        f"of the files. {advice}"
    )
    return None


def _is_unread_time(column: Sampled) -> bool:
    """An hour of the day has few values, and a duration says what it is the time of."""
    is_named = names.event_time_rank(column.name) == 3 and not names.is_outcome(column.name, False)
    return is_named and not names.is_calendar(column.name) and column.distinct > 100


def _days(sample: Sample, time: Times | None) -> np.ndarray | None:
    """The number of each row's day, as the data checks will take them. None for a single day."""
    if time:
        days = time.instants // DAY
    else:
        dates = [partitions.date_of(file) for file in sample.files]
        called = [partitions.day_of(file) for file in sample.files]
        order = dates if all(dates) else [*map(called.index, called)]
        days = np.array(order)[sample.file_of_row]
    numbers = np.unique(days, return_inverse=True)[1]
    return numbers if numbers.any() else None


def _calendar(time: Times | None) -> list[str]:
    parts = [part for part, days in _CALENDAR_DAYS.items() if time and time.span >= days * DAY]
    return [part for part in parts if part != "hour" or (time and time.has_hours)]


def _data(found: _Findings) -> Iterator[str]:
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
        if guess.role not in _FEATURES and name != row_id:
            yield _comment(f"Left out: {name!r} {guess.why}")
    yield "# Put a column that is left out back only if it is known before the impression."
    for role in ("dense", "sparse"):
        yield f"{_FEATURES[role]} = ["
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


def _decisions(found: _Findings) -> Iterator[tuple[str, str, str]]:
    yield found.label, "label", _clicks(found)
    if found.time:
        yield found.time.name, "time", _span(found.time)
    if not found.guesses:
        yield "I1 to I13", "numbers", "Criteo's columns"
        yield "C1 to C26", "categories", "Criteo's columns"
    for name, guess in found.features().items():
        exempt = "; changes by the day, so the data checks ignore it" if guess.drifts else ""
        yield name, _FEATURES[guess.role], guess.why + exempt
    for name, guess in found.guesses.items():
        if guess.leak or guess.role not in _FEATURES:
            yield (
                name,
                "id_column" if name == _row_id(found) else "left out",
                guess.leak or guess.why,
            )


def _row_id(found: _Findings) -> str | None:
    return next((name for name, guess in found.guesses.items() if guess.role == "row id"), None)


def _is_sorted_by_label(labels: np.ndarray) -> bool:
    """Whether the last tenth lacks a label of which it should hold many."""
    last = labels[len(labels) * 9 // 10 :]
    return any(np.sum(labels == label) > 100 and label not in last for label in (0, 1))


def _clicks(found: _Findings) -> str:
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
