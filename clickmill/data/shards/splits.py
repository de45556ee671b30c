"""Which rows are for training, validation and test."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.timeline import Timeline, TimeWindow, now_of, typical_day
from clickmill.formats.manifests import ParsedFile
from clickmill.schema.rules import Box, RowRule
from clickmill.storage.store import Manifests

SPLITS = ("train", "val", "test")
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 5_000_000
#: Fewer are too few to judge a model by.
_USABLE_ROWS = 1000


def rules_of_run(manifests: Manifests, config: DataConfig) -> dict[str, RowRule]:
    """The rule of each split: by the rows' times if they have any, or else by the files' order."""
    files = manifests.preprocess.files
    if not config.time:
        return split_rules(config, files)
    data = TimeWindow.of(manifests, config).timeline
    own = {
        name: Timeline.of(data.shards, its).between(0, now_of(config))
        for name, its in _own_files(files).items()
    }
    if config.split == "random":
        rules = _by_hash(config, data.rule, own)
    else:
        time_of = cache(data.time_of)
        day_edges = [0, *accumulate(day.rows for day in data.days.values())]
        edges = _time_edges(config, day_edges, own, lambda row: time_of(row)[1])
        if not edges[1]:
            raise UserError(
                f"The column {config.time} has too few distinct times to split the {data.rows:,} "
                "rows by, as rows of one time stay together. Give more data, or a finer column."
            )
        cuts = pairwise(time_of(edge)[0] for edge in edges)
        rules = {name: data.rule_between(*cut) for name, cut in zip(SPLITS, cuts, strict=True)}
    rules |= {name: timeline.rule for name, timeline in own.items()}
    for name, most in _limits(config).items():
        if (whole := own.get(name) or data.only(rules[name])).rows > most:
            rules[name] = whole.rule_between(0, max(whole.time_of(most)[0], whole.span[0] + 1))
    return rules


def split_rules(config: DataConfig, files: Sequence[ParsedFile]) -> dict[str, RowRule]:
    """The rule of each split, given the files oldest first. A split may have files of its own."""
    data, own = [file for file in files if file.role == "data"], _own_files(files)
    if config.split == "random":
        rules = _by_hash(config, whole_files(data), own)
    else:
        last_file = {file.day: n for n, file in enumerate(data)}
        ends = [*accumulate(file.rows for file in data)]
        day_edges = [0, *sorted(ends[n] for n in last_file.values())]
        cuts = pairwise(_time_edges(config, day_edges, own))
        rules = {
            name: _between(whole_files(data), *cut) for name, cut in zip(SPLITS, cuts, strict=True)
        }
    rules |= {name: whole_files(its) for name, its in own.items()}
    return rules | {name: _between(rules[name], 0, most) for name, most in _limits(config).items()}


def rows_in(manifests: Manifests, rule: RowRule) -> int:
    """How many of the run's rows are in a rule that does not go by hashes."""
    files = manifests.preprocess.files
    if manifests.preprocess.schema.clock:
        return Timeline.of(Shards.of(manifests), files).only(rule).rows
    return sum(box[1] - box[0] for file in files for box in rule.ranges.get(file.digest, ()))


def divide(manifests: Manifests, rule: RowRule, edges: Sequence[int]) -> list[RowRule]:
    """The parts of such a rule between these row numbers, counted in time order."""
    files = manifests.preprocess.files
    if manifests.preprocess.schema.clock:
        own = Timeline.of(Shards.of(manifests), files).only(rule)
        return [own.rule_between(*cut) for cut in pairwise(own.time_of(edge)[0] for edge in edges)]
    rule = rule.of_files(file.digest for file in files)
    return [_between(rule, *cut) for cut in pairwise(edges)]


def _own_files(files: Sequence[ParsedFile]) -> dict[str, list[ParsedFile]]:
    own = {name: [file for file in files if file.role == name] for name in SPLITS[1:]}
    return {name: its for name, its in own.items() if its}


def _limits(config: DataConfig) -> dict[str, int]:
    limits = {"val": config.max_val_rows, "test": config.max_test_rows}
    return {name: most for name, most in limits.items() if most}


def _by_hash(config: DataConfig, rows: RowRule, own: Container[str]) -> dict[str, RowRule]:
    val, test = (
        0 if name in own else getattr(config, f"{name}_fraction") or _DEFAULT_FRACTION
        for name in SPLITS[1:]
    )
    cuts = pairwise((0.0, 1.0 - test - val, 1.0 - test, 1.0))
    return {name: replace(rows, hashes=cut) for name, cut in zip(SPLITS, cuts, strict=True)}


def _time_edges(
    config: DataConfig,
    day_edges: list[int],
    own: Container[str],
    possible: Callable[[int], int] = lambda row: row,
) -> list[int]:
    """Where the splits meet, in rows from the start. ``possible`` moves an edge off a tie."""
    total, sizes = day_edges[-1], np.diff(day_edges).tolist()
    if config.split == "last_day":
        if len(sizes) < 2:
            raise UserError('data.split = "last_day" needs at least two days. Give more data.')
        return [0, day_edges[-2], total - sizes[-1] // 2, total]
    default = min(round(total * _DEFAULT_FRACTION), _MOST_HELD_OUT)
    if len(sizes) > 1:
        # By the rows' times, the newest day may be unfinished.
        unfinished = config.time and 2 * sizes[-1] < sizes[-2]
        day = sizes[-2 if unfinished else -1]
        if day // 2 < _USABLE_ROWS <= default and 2 * day < (typical := typical_day(sizes)):
            day = min(typical, 20 * _USABLE_ROWS)
        default = min(default, day // 2)

    edges = [total]
    for name in ("test", "val"):
        days, fraction = getattr(config, f"{name}_days"), getattr(config, f"{name}_fraction")
        if name in own:
            start = edges[0]
        elif days:
            earlier = [edge for edge in day_edges if edge < edges[0]]
            if days >= len(earlier):
                raise UserError(
                    f"data.{name}_days = {days} leaves none of the {len(sizes)} day(s) for "
                    "training. Lower it, or give more data."
                )
            start = earlier[-days]
        else:
            start = possible(max(edges[0] - (round(total * fraction) if fraction else default), 0))
        edges.insert(0, start)
    return [0, *edges]


def whole_files(files: Iterable[ParsedFile]) -> RowRule:
    """The rule of all their rows."""
    return RowRule({file.digest: [[0, file.rows]] for file in files})


def _between(rule: RowRule, start: int, stop: int) -> RowRule:
    """A stretch of a rule's positions, counted through its files in their order."""
    ranges: dict[str, list[Box]] = {}
    for digest, boxes in rule.ranges.items():
        for low, high, *others in sorted(boxes):
            first, last = low + max(start, 0), min(low + stop, high)
            if first < last:
                ranges.setdefault(digest, []).append([first, last, *others])
            start, stop = start - (high - low), stop - (high - low)
    return RowRule(ranges, rule.hashes)
