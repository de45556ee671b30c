"""Proposing a log's label, event time and column roles from a sample of its rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.config.operations import ChecksConfig
from clickmill.core.errors import UserError
from clickmill.data.files import partitions
from clickmill.data.files.listing import fixed_folder
from clickmill.data.init import leaks, names, roles
from clickmill.data.init.aggregated import check_aggregated
from clickmill.data.init.column import SampledColumn
from clickmill.data.init.event_time import (
    DAY,
    MOST_UNREAD,
    TimeColumn,
    choose_event_time,
    find_times,
    objection_to,
    owner_of,
)
from clickmill.data.init.label import find_label, is_five_stars, read_labels
from clickmill.data.init.past import ProposedPast, propose_past
from clickmill.data.init.raw_sample import RawSample
from clickmill.data.init.roles import Guess
from clickmill.data.init.side_tables import JoinPlanner, ProposedJoin, guess_roles
from clickmill.data.init.tables import GivenTables
from clickmill.data.quality.strength import leak_of
from clickmill.labels.binary import to_other_labels

#: For each feature role, the key of ``[data]`` that lists its columns.
FEATURES = {"dense": "numbers", "sparse": "categories", "multi-hot": "lists", "vector": "vectors"}
_MAX_SEGMENT_VALUES = 50
#: A label with fewer rows of either class in the sample could not be measured.
_MIN_CLASS_ROWS = 20
_GOOD_RATING = ">= 4"
_NOT_SCALAR = ("multi-hot", "vector", "unreadable")


@dataclass
class Proposal:
    """What ``init`` proposes for a log, before it is written as a recipe."""

    sample: RawSample
    label: str
    labels: np.ndarray
    #: The keys of ``[data]`` that say how to read and split the files.
    settings: dict[str, Any]
    warnings: list[str] = field(default_factory=list)
    time: TimeColumn | None = None
    guesses: dict[str, Guess] = field(default_factory=dict)
    suggestions: list[tuple[str, Any, str]] = field(default_factory=list)
    #: The keys of ``[checks]``.
    checks: dict[str, Any] = field(default_factory=dict)
    catch_up: bool = True
    joins: list[ProposedJoin] = field(default_factory=list)
    past: ProposedPast | None = None

    @property
    def click_rate(self) -> float:
        """The sample's share of clicks, by weight if the rows have weights."""
        known, weights = self.labels >= 0, np.ones(len(self.labels))
        if (name := self.settings.get("weight")) in self.sample.columns:
            column = SampledColumn(name, self.sample.columns[name])
            column.decimal = self.settings.get("decimal", ".")
            weights = np.nan_to_num(column.numbers).astype(np.float64)
        return float(weights[self.labels == 1].sum() / (weights[known].sum() or 1))

    def features(self) -> dict[str, Guess]:
        """The columns that the recipe uses as features."""
        return {name: g for name, g in self.guesses.items() if g.role in FEATURES and not g.leak}


def propose(
    sample: RawSample, config: DataConfig, checks: ChecksConfig, inputs: GivenTables
) -> Proposal:
    """Propose a recipe for the log's sample. ``config`` and ``checks`` are the user's settings."""
    pattern = inputs.patterns[0] + (", …" if inputs.patterns[1:] else "")
    given = config.model_dump(exclude_unset=True)
    settings = {key: value for key, value in sample.settings.items() if value}
    settings |= {key: given[key] for key in given if key not in ("label", "time", "time_format")}

    if sample.is_criteo and not config.time:
        proposal = _for_criteo(sample, config.label, settings, pattern)
        if inputs.sides:
            raise UserError(
                f"{inputs.sides[0].name} cannot be joined: {pattern} has Criteo's columns, which "
                "are fixed. Leave it out."
            )
    else:
        (planner := JoinPlanner(inputs, config)).read(sample)
        if (clicks := planner.join_label(sample)) and (label := clicks.label):
            sample, unlabelled = sample.with_column(label, clicks.labels()), []
        else:
            label = find_label(sample.columns, given.get("label"), pattern)
            unlabelled = [file for file, columns in sample.files.items() if label not in columns]
            sample = sample.of_files_with(label)
        planner.join_others(sample, label)
        proposal = _for_own_columns(sample, label, config, checks, settings, pattern, planner.joins)
        proposal.warnings[:0] = planner.warnings
        if unlabelled:
            # Keep the folders, because files in other partitions may have the same name.
            root = f"{fixed_folder(inputs.patterns[0])}/"
            excluded = [file.removeprefix(root) for file in unlabelled]
            proposal.settings["exclude"], listed = config.exclude + excluded, ", ".join(excluded)
            proposal.warnings.append(f"data.exclude leaves out {listed}, for lack of {label}.")
    warnings = proposal.warnings
    if sample.settings:
        warnings.insert(0, f"{pattern} seems to have no header, so its columns are numbered.")
    # With three or more files, their starts alone are a fair sample of the log.
    if sample.unfinished and len(sample.files) < 3:
        warnings.append(f"Only the start of {sample.unfinished[0]} was read, as it is long.")
    proposal.checks = checks.model_dump(exclude_unset=True)
    for key, mark in (("ignore_columns", "drifts"), ("trusted_columns", "trusted")):
        if marked := [name for name, guess in proposal.features().items() if getattr(guess, mark)]:
            proposal.checks[key] = [*dict.fromkeys([*getattr(checks, key), *marked])]
    return proposal


def _for_criteo(sample: RawSample, label: str, settings: dict[str, Any], where: str) -> Proposal:
    """Propose for Criteo's columns. They are fixed, so a leak only draws a warning."""
    found = Proposal(sample, label, sample.columns["label"].to_numpy(), settings)
    if np.all(found.labels < 0):
        raise UserError(f"{where} has Criteo's columns but no label. Give labelled rows.")
    found.labels = found.labels[known := found.labels >= 0]
    for name, column in [*sample.columns.items()][1:]:
        values = column if pa.types.is_floating(column.type) else column.cast("int64").fill_null(-1)
        if evidence := leak_of(found.labels, values.to_numpy(zero_copy_only=False)[known]):
            doubt = f"Column {name} alone gives the label away ({evidence})"
            found.warnings.append(f"{doubt}: is it known only after the click? Check the data.")
    return found


def _for_own_columns(
    sample: RawSample,
    label: str,
    config: DataConfig,
    checks: ChecksConfig,
    settings: dict[str, Any],
    where: str,
    joins: list[ProposedJoin],
) -> Proposal:
    """Propose the event time and each column's role, for a log with columns of its own."""
    others = [SampledColumn(name, sample.columns[name]) for name in sample.columns if name != label]
    warnings = []
    if not {"decimal", "list_separator"} & {*settings} and roles.has_decimal_commas(others):
        settings["decimal"], config = ",", config.model_copy(update={"decimal": ","})
        warnings.append('Values such as 1,5 are taken as numbers: data.decimal = ",".')
    for column in others:
        column.decimal = config.decimal
    for join in joins:
        join.find_decimal(config.decimal, has_comma_lists=config.list_separator == ",")
    every = [*others, *(c for join in joins if not join.label for c in join.columns.values())]
    separator = config.list_separator or roles.find_list_separator(every)
    for column in every:
        column.list_separator = separator
        column.is_separator_given = bool(config.list_separator)
    written = SampledColumn(label, sample.columns[label], decimal=config.decimal)
    weight = config.weight or next((c.name for c in others if names.is_weight(c.name)), None)
    if weight and weight not in sample.columns:
        raise UserError(f"data.weight: {where} has no column {weight!r}. Check its name.")
    if weight:
        settings["weight"] = weight
    else:
        warnings += check_aggregated(written, others, checks.trusted_columns, where)
    if not config.positive and is_five_stars(label, written.values, config.decimal):
        settings["positive"] = _GOOD_RATING
        config = config.model_copy(update={"positive": _GOOD_RATING})
        warnings.append(
            f"{label} is a rating of up to 5 stars, so 4 or more count as a click: data.positive = "
            f'"{_GOOD_RATING}".'
        )
    labels = read_labels(label, written.values, config, where)
    found = Proposal(sample, label, labels, settings, warnings)
    is_joined = any(join.label for join in joins)
    if "label" not in config.model_fields_set and not (names.is_label(label) or is_joined):
        warnings.append(f"{label} is taken as the label. If it is not, choose one with --label.")

    if config.time and config.time not in sample.columns:
        raise UserError(f"data.time: {where} has no column {config.time!r}. Check its name.")
    # A partition's date already gives the days, so it is neither a feature nor the event time.
    keys = {key for file in sample.files for key in partitions.partition_values(file)}
    keys = {key for key in keys if partitions.is_time_key(key) and key != config.time}
    candidates = [column for column in others if column.name not in keys]
    times = {each.name: each for each in find_times(candidates, config)}
    found.time = times[config.time] if config.time else _usable_time(candidates, times, warnings)
    days = _day_numbers(sample, found.time)
    for join in (join for join in joins if join.label):
        labels[join.unread_events(found.time)] = -1
    for column in others:
        if found.time and column.name == found.time.name:
            continue
        if column.name == weight:
            guess = Guess("unused", "is each row's weight")
        elif column.name in keys:
            guess = Guess("unused", "is the time of a partition")
        elif column.name in times or _is_unparsed_time(column):
            guess = Guess("unused", "is a time, which later rows will not repeat")
        else:
            guess = roles.guess_role(column, labels, days)
        found.guesses[column.name] = guess
    columns = _add_joined_columns(found, joins, others, days, config)
    _find_leaks(found, columns, joins, checks.trusted_columns)
    _keep_useful_joins(found, joins)
    ids = [c for c in others if c.name in found.features()]
    ids = [c for c in ids if found.guesses[c.name].role == "sparse"]
    found.past = propose_past(ids, found.time, config.positive, written, [label, *found.guesses])

    if not found.features():
        first = [*found.guesses.items()][:5]
        reasons = "; ".join(f"{name} {guess.leak or guess.why}" for name, guess in first)
        raise UserError(f"{where} has no column to learn from: {reasons}. Give a file with some.")
    if any(guess.role == "multi-hot" for guess in found.guesses.values()):
        settings["list_separator"] = separator
    used = [c.name for c in others if c.name in (*found.features(), settings.get("position"))]
    if optional := [name for name in used if any(name not in f for f in sample.files.values())]:
        settings["optional_columns"] = [*dict.fromkeys(config.optional_columns + optional)]
    warnings += _doubts(found.guesses)
    scalars = {n for n, g in found.guesses.items() if g.role not in _NOT_SCALAR}
    found.suggestions += _suggest([column for column in others if column.name in scalars], labels)
    return found


def _add_joined_columns(
    found: Proposal,
    joins: list[ProposedJoin],
    own: list[SampledColumn],
    days: np.ndarray | None,
    config: DataConfig,
) -> dict[str, SampledColumn]:
    """Guess the joined columns' roles. Returns them with the log's own columns, by name."""
    columns = {column.name: column for column in own}
    for join in joins:
        for column, guess in guess_roles(join, own, found.labels, days, config):
            columns[column.name], found.guesses[column.name] = column, guess
        for name in join.key.on:
            if (guess := found.guesses[name]).role == "dense":
                why = f"codes, as it is a key; {guess.why}"
                found.guesses[name] = replace(guess, role="sparse", why=why)
    return columns


def _find_leaks(
    found: Proposal,
    columns: dict[str, SampledColumn],
    joins: list[ProposedJoin],
    trusted: Sequence[str],
) -> None:
    """Mark the features that are not known before ranking, and take the position out of them."""
    features = [(columns[n], g) for n, g in found.features().items() if g.role != "vector"]
    found.guesses |= leaks.judge(features, found.labels, trusted)
    own = [(c, found.guesses[c.name]) for c, _ in features if c.name in found.sample.columns]
    for name, guess in leaks.find_position(own, found.labels).items():
        found.guesses[name], found.settings["position"] = guess, name
    shown = (c for c, guess in own if guess.role == "sparse" and names.is_item(c.name))
    item = max(shown, key=lambda column: column.distinct, default=None)
    for column, guess in features:
        join = next((each for each in joins if column.name in each.columns), None)
        is_open = column.name not in trusted and not found.guesses[column.name].leak
        if join and is_open and (leak := join.leak_of(column, guess.role, found.labels, item)):
            found.guesses[column.name] = replace(guess, leak=leak)


def _keep_useful_joins(found: Proposal, joins: list[ProposedJoin]) -> None:
    """Give the proposal the joins that add the label, a feature, or the key of another such."""
    needed = {*found.features()}
    for join in reversed(joins):
        if join.label or needed & join.columns.keys():
            found.joins.insert(0, join)
            needed |= {*join.key.on}
        else:
            reasons = [f"{n} {(g := found.guesses.pop(n)).leak or g.why}" for n in join.columns]
            listed = "; ".join(reasons[:5]) or "it has only its key"
            found.warnings.append(f"{join.table.name} is not joined, as it adds nothing: {listed}.")


def _doubts(guesses: dict[str, Guess]) -> Iterator[str]:
    """Yield warnings about the columns that the user should decide on."""
    for name, guess in guesses.items():
        if guess.role == "unreadable":
            yield f"Column {name} is left out, because it {guess.why}."
        elif guess.despite:
            yield (
                f"Column {name} {guess.despite}, but is trusted, as it {guess.trusted}. If it is "
                "not known before ranking, take it out of the recipe."
            )
    if later := [name for name, guess in guesses.items() if guess.leak]:
        yield (
            "Left out, because they seem to be known only after ranking or after the impression: "
            f"{', '.join(later)}. Is that so? The recipe has the evidence for each."
        )


def _usable_time(
    sample: list[SampledColumn], times: dict[str, TimeColumn], warnings: list[str]
) -> TimeColumn | None:
    """Choose the event time. If a run could not read the likeliest one, add a warning instead."""
    time = choose_event_time([*times.values()], sample)
    if time and time.missing <= MOST_UNREAD and len(time.formats) == 1:
        if time.is_relative and time.formats == ["s"]:
            warnings.append(
                f"{time.name} is taken as seconds from a start of its own. If it has another unit, "
                "set data.time_format."
            )
        if (owner := owner_of(time, sample)) or names.is_attribute_time(time.name):
            doubt = f"each {owner} has only one" if owner else "its name suggests another date"
            warnings.append(
                f"{time.name} is taken as the event time, although {doubt}. If it is not the "
                "impression's time, take data.time out of the recipe."
            )
        return time
    if time and len(time.formats) == 1:
        name, problem = time.name, f"{time.missing:.2%} of its rows lack it"
        advice = "To use it, set data.time, and data.max_bad_rows for those rows."
    elif time:
        name, problem = time.name, f"it can be read as {' or '.join(map(str, time.formats))}"
        advice = "Set data.time, and data.time_format to the right one."
    elif unparsed := [c.name for c in sample if c.name not in times and _is_unparsed_time(c)]:
        name, problem = unparsed[0], "its format is not recognised"
        advice = 'Set data.time, and data.time_format to a pattern or a unit such as "s".'
    else:
        dates = (c.name for c in sample if c.distinct > 1 and roles.holds_dates(c))
        reasons = [
            f"{name} {objection_to(each, sample) or 'is no likelier than the others'}"
            for name, each in times.items()
        ] + [f"{name} cannot be read as one" for name in dates if name not in times]
        if reasons:
            warnings.append(
                f"No column is taken as the event time, so the split does not follow one: "
                f"{'; '.join(reasons)}. If one is the impression's time, set data.time, and "
                "data.max_bad_rows for any rows that lack it."
            )
        return None
    warnings.append(
        f"{name} seems to be the event time, but {problem}, so the rows are split in the order "
        f"of the files. {advice}"
    )
    return None


def _is_unparsed_time(column: SampledColumn) -> bool:
    """Whether a column is named like the event time, and is not a duration or a calendar part."""
    is_named = names.event_time_rank(column.name) == 3 and not names.is_outcome(column.name, False)
    return is_named and not names.is_calendar(column.name) and column.distinct > 100


def _day_numbers(sample: RawSample, time: TimeColumn | None) -> np.ndarray | None:
    """Number each row's day, as the data checks will. Returns None if there is only one day."""
    if time:
        days = np.where(time.instants < 0, time.instants.max(), time.instants) // DAY
    else:
        dates = [partitions.date_of(file) for file in sample.files]
        called = [partitions.day_of(file) for file in sample.files]
        order = dates if all(dates) else [*map(called.index, called)]
        days = np.array(order)[sample.file_of_row]
    numbers = np.unique(days, return_inverse=True)[1]
    return numbers if numbers.any() else None


def _suggest(columns: list[SampledColumn], labels: np.ndarray) -> Iterator[tuple[str, Any, str]]:
    """Yield keys of ``[data]`` for the recipe's comments, each with its value and what it does."""
    others: dict[str, np.ndarray] = {}
    for column in (column for column in columns if names.is_outcome(column.name, is_flag=True)):
        with suppress(ValueError):
            values = to_other_labels(column.values)
            enough = min(np.sum(values == 0), np.sum(values == 1)) >= _MIN_CLASS_ROWS
            if enough and not any(np.array_equal(values, o) for o in (labels, *others.values())):
                others[column.name] = values
    if others:
        yield "other_labels", [*others], "Predict these too, with the same model."
    if groups := [c for c in columns if names.is_user(c.name) and 1 < c.distinct < len(labels)]:
        yield "group", min(groups, key=lambda c: c.distinct).name, "Measure the AUC within each."
    few = (c.name for c in columns if 1 < c.distinct <= _MAX_SEGMENT_VALUES)
    if segments := [name for name in few if names.is_surface(name)]:
        yield "segments", segments, "Measure and gate each frequent value."
