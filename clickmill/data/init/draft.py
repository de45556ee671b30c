"""Drafting a recipe for a log: a ``Proposal`` as commented TOML, and as a table of decisions."""

import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import tomli_w

from clickmill.config.data import DataConfig
from clickmill.config.operations import ChecksConfig
from clickmill.config.recipe import parse_recipe
from clickmill.core import urls
from clickmill.data.files.partitions import date_of
from clickmill.data.init import names
from clickmill.data.init.event_time import DAY, TimeColumn
from clickmill.data.init.past import ProposedPast
from clickmill.data.init.proposal import FEATURES, Proposal, propose
from clickmill.data.init.raw_sample import take_sample
from clickmill.data.init.roles import Guess
from clickmill.data.init.side_tables import ProposedJoin
from clickmill.data.init.tables import sort_inputs, without
from clickmill.data.init.trial import try_out
from clickmill.scorer.values import to_text

#: The days that a log must span for its training rows to cover every hour, and every weekday.
_CALENDAR_DAYS = {"hour": 1.5, "weekday": 9}
_FEWEST_GROUPS = 10

_MIN_COUNT = (
    "# min_count = 10  # Rarer ids share one embedding. Default: 2 to 10, by the number of rows."
)
_ENDING = """\
[model]
kind = "dcn"
embedding_dim = 16

[train]
epochs = 1
{catch_up}

[retention]
days = 14  # Each run frees the outputs that none has used for so long. Recent champions stay.

# With a schedule, `clickmill up` runs this recipe every night.
# [schedule]
# cron = "30 2 * * *"
# max_data_age_hours = 36  # `clickmill status` fails once the feed has stopped for so long.
"""
_CATCH_UP = {
    True: "catch_up = true  # Once it is measured, the model also learns the held-out rows.",
    False: "catch_up = false  # The next version is compared on rows that this one holds out.",
}
_SLOTS = {
    "multi-hot": "How many of a list's first ids to use.",
    "vector": "Each one's length.",
}
_COMMENTS = {
    "position": "Learnt as a bias, which the export leaves out.",
    "val_fraction": "The default, half of the newest day, is too few rows.",
    "max_bad_rows": "So many are left out, and listed in rejects.csv. One more stops the run.",
    "ignore_columns": "They change by the day.",
    "trusted_columns": "They are known before ranking, and so never a leak.",
}


@dataclass(frozen=True)
class Draft:
    """A proposed recipe's text, and what its user should check."""

    text: str
    warnings: list[str]
    #: For each column: its name, its use, and the reason.
    decisions: list[tuple[str, str, str]]


def draft_recipe(
    given: str | Sequence[str], folder: str, config: DataConfig, checks: ChecksConfig | None = None
) -> Draft:
    """Propose and try a recipe to be saved in ``folder``, for a log and any side tables."""
    inputs = sort_inputs(urls.conceal([given] if isinstance(given, str) else [*given]), config)
    proposal = propose(take_sample(inputs.files, config), config, checks or ChecksConfig(), inputs)
    values = tomllib.loads(_text(proposal, inputs.patterns, os.getcwd()))
    recipe = parse_recipe(values, "the proposed recipe")
    # The text has lost any credentials in the addresses.
    joins = [
        written.model_copy(update={"paths": [*join.table.patterns]})
        for written, join in zip(recipe.data.joins, proposal.joins, strict=True)
    ]
    recipe = recipe.changed("data", paths=inputs.patterns, joins=joins)
    try_out(proposal, recipe, without(inputs.files, recipe.data.exclude))
    text = _text(proposal, inputs.patterns, folder)
    return Draft(text, proposal.warnings, [*_decisions(proposal)])


def _paths(patterns: Sequence[str], folder: str) -> str:
    fixed = {each for each in patterns if urls.is_remote(each) or os.path.isabs(each)}
    return _setting("paths", [p if p in fixed else os.path.relpath(p, folder) for p in patterns])


def _text(proposal: Proposal, patterns: Sequence[str], folder: str) -> str:
    sampled = proposal.sample.files
    files = f"{len(sampled)} files" if len(sampled) > 1 else min(sampled)
    # Of several paths, the first may be a part such as test.parquet, and their folder is the log.
    log = patterns[0].rstrip("/")
    first_word = re.search(
        r"\w[\w-]{0,60}", os.path.basename(os.path.dirname(log) if patterns[1:] else log)
    )
    lines = [
        _comment(f"Guessed from {len(proposal.labels):,} rows of {os.path.basename(files)}."),
        *(_comment(f"Warning: {warning}") for warning in proposal.warnings),
        _setting("name", first_word[0] if first_word else "clicks"),
        "",
        "[data]",
        f"{_paths(patterns, folder)}  # Relative to this file; globs work.",
        *_data_lines(proposal),
        *(line for join in proposal.joins for line in _join_lines(join, folder)),
        *(["", "[checks]"] if proposal.checks else []),
        *(_commented(key, value) for key, value in proposal.checks.items()),
        "",
        "[features]",
    ]
    if (time := proposal.time) and not time.is_relative:
        spanned = [part for part, days in _CALENDAR_DAYS.items() if time.span >= days * DAY]
        if parts := [part for part in spanned if part != "hour" or time.has_hours]:
            lines.append(f"{_setting('calendar', parts)}  # Callers must then send the time too.")
    lines += [_MIN_COUNT, *(_past_lines(proposal.past, proposal.label) if proposal.past else ())]
    return "\n".join([*lines, "", _ENDING.format(catch_up=_CATCH_UP[proposal.catch_up])])


def _data_lines(proposal: Proposal) -> Iterator[str]:
    """The lines of ``[data]`` after the paths."""
    if time := proposal.time:
        yield f"{_setting('time', time.name)}  # {_span(time)}"
        yield from (_setting("time_format", each) for each in time.formats if each)
        if "timezone" not in proposal.settings:
            yield '# timezone = "Europe/Paris"  # Where days begin. Default: UTC.'
    if "split" not in proposal.settings:
        yield _split_line(proposal)
    yield from (_commented(key, value) for key, value in proposal.settings.items())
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
        if guess.role not in FEATURES and name not in _other_uses(proposal):
            yield _comment(f"Left out: {name!r} {guess.why}")
    yield "# Put a column that is left out back only if it is known before the impression."
    for role in ("dense", "sparse"):
        yield f"{FEATURES[role]} = ["
        for name, guess in proposal.guesses.items():
            if guess.role == role:
                yield f"    {_entry(f'{_value(name)},', guess)}"
        yield "]"
    for role, meaning in _SLOTS.items():
        if lists := {name: g for name, g in proposal.guesses.items() if g.role == role}:
            yield f"\n[data.{FEATURES[role]}]  # {meaning}"
            yield from (_entry(f"{_value(name)} = {g.slots}", g) for name, g in lists.items())


def _join_lines(join: ProposedJoin, folder: str) -> Iterator[str]:
    yield f"\n[[data.joins]]  {_comment(_matches(join))}"
    yield _paths(join.table.patterns, folder)
    yield from (_setting(key, value) for key, value in join.form.items())
    if join.rename:
        yield _setting("rename", join.rename)
    yield _setting("on", join.key.on)
    if join.time:
        yield f"{_setting('time', join.time)}  # Each event gets the newest row from before it."
    if join.label in join.columns:
        yield f"{_setting('fill', {join.label: 0})}  # Without a row, there was no click."
    elif join.label:
        yield f"{_setting('matched', join.label)}  # 1 with a row in this table, and else 0."


def _matches(join: ProposedJoin) -> str:
    return f"{join.key.matched:.1%} of the events have a row"


def _past_lines(past: ProposedPast, label: str) -> Iterator[str]:
    yield "# These come from the log's earlier days. The export then holds its users' histories."
    yield "# If clicks are logged late, set data.label_delay_hours."
    lines = [_setting("click_rates", [past.user, past.item])]
    for name, test in past.histories.items():
        lines += [
            f"\n[features.histories.{name}]",
            _setting("of", past.item),
            _setting("by", past.user),
            _setting("where", {label: test}),
            "last = 30",
            "# fresh = true  # Up to the event itself. Callers then send it, and the user's rate.",
        ]
    if past.objection:
        yield f"# They are off, because {past.objection}."
        lines = [line and f"# {line}" for line in "\n".join(lines).split("\n")]
    yield from lines


def _split_line(proposal: Proposal) -> str:
    if proposal.time:
        return 'split = "time"  # The latest rows are held out.'
    if _is_sorted_by_label(proposal.labels):
        return 'split = "random"  # The rows are sorted by their label.'
    is_dated = len({*map(date_of, proposal.sample.files)}) > 1
    for name, guess in {} if is_dated else proposal.features().items():
        is_owner = guess.role == "sparse" and (names.is_person(name) or names.is_item(name))
        if is_owner and name in (own := proposal.sample.columns) and _is_grouped(own[name]):
            return f'split = "random"  {_comment(f"The rows are sorted by {name}.")}'
    return 'split = "time"  # The last rows are held out. If they are in no order: "random".'


def _entry(text: str, guess: Guess) -> str:
    if guess.leak:
        return _comment(f"{text}  # Left out: it {guess.leak}")
    return f"{text}  {_comment(guess.why)}"


def _decisions(proposal: Proposal) -> Iterator[tuple[str, str, str]]:
    yield proposal.label, "label", _clicks(proposal)
    if proposal.time:
        yield proposal.time.name, "time", _span(proposal.time)
    for join in proposal.joins:
        since = f", from before it by {join.time}" if join.time else ""
        yield ", ".join(join.key.on), "join", f"{_matches(join)} in {join.table.name}{since}"
    if not proposal.guesses:
        yield "I1 to I13", "numbers", "Criteo's columns"
        yield "C1 to C26", "categories", "Criteo's columns"
    for name, guess in proposal.features().items():
        reasons = [guess.why]
        if guess.trusted:
            reasons.append(f"trusted, as it {guess.trusted}")
        if name in proposal.checks.get("ignore_columns", ()):
            reasons.append("changes by the day, so the data checks ignore it")
        yield name, FEATURES[guess.role], "; ".join(reasons)
    if (past := proposal.past) and not past.objection:
        for name, kind in zip(past.histories, ("clicked", "not clicked"), strict=False):
            yield name, "histories", f"each {past.user}'s {past.item}s of earlier days, {kind}"
        yield f"{past.user}, {past.item}", "click_rates", "impressions and clicks of earlier days"
    uses = _other_uses(proposal)
    for name, guess in proposal.guesses.items():
        if guess.leak or guess.role not in FEATURES:
            yield name, uses.get(name, "left out"), guess.leak or guess.why


def _other_uses(proposal: Proposal) -> dict[str | None, str]:
    """By column, the setting that uses it as something other than a feature."""
    named = {proposal.settings.get(key): key for key in ("weight", "position")}
    return {_row_id(proposal): "id_column"} | named


def _row_id(proposal: Proposal) -> str | None:
    return next((name for name, guess in proposal.guesses.items() if guess.role == "row id"), None)


def _is_sorted_by_label(labels: np.ndarray) -> bool:
    """Whether the last tenth of the rows lacks a class that is common in the whole sample."""
    last = labels[len(labels) * 9 // 10 :]
    return any(np.sum(labels == label) > 100 and label not in last for label in (0, 1))


def _is_grouped(column: pa.Array) -> bool:
    """Whether values repeat, and each one's rows lie together."""
    codes = to_text(column).dictionary_encode().indices.to_numpy()
    return bool(_FEWEST_GROUPS <= codes[-1] < len(codes) / 2 and np.all(np.diff(codes) >= 0))


def _clicks(proposal: Proposal) -> str:
    return f"{proposal.click_rate:.{1 if proposal.click_rate >= 0.01 else 2}%} clicks"


def _span(time: TimeColumn) -> str:
    first = datetime.fromtimestamp(int(time.instants[time.instants >= 0].min()) // 10**6, UTC)
    last = first + timedelta(microseconds=time.span)
    return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"


def _commented(key: str, value: Any) -> str:
    return _setting(key, value) + (f"  # {_COMMENTS[key]}" if key in _COMMENTS else "")


def _setting(key: str, value: Any) -> str:
    return f"{key} = {_value(value)}"


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _value(key) for key in value)
        return f"{{ {', '.join(map(_setting, keys, value.values()))} }}"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").removesuffix("\n")


def _comment(text: str) -> str:
    """Make a TOML comment. Line breaks are escaped, so that a name cannot become a setting."""
    return "# " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
