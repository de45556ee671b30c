"""Splitting a run's rows into training, validation and test."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate, pairwise

from clickmill.config.data import DataConfig
from clickmill.core.errors import NothingNew, UserError
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.timeline import typical_day
from clickmill.schema.rules import RowRule

SPLITS = ("train", "val", "test")
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 5_000_000
#: A split needs about this many rows to measure a model.
_USABLE_ROWS = 1000


def split_rules(days: RunDays, config: DataConfig) -> dict[str, RowRule]:
    """The rule of each split. Validation and test may have files of their own."""
    rules = _by_hash(days, config) if config.split == "random" else _in_order(days, config)
    rules |= {name: rows.rule for name, rows in days.held_out.items()}
    for name, most in (("val", config.max_val_rows), ("test", config.max_test_rows)):
        if most and (rows := days.held_out.get(name) or days.data.only(rules[name])).rows > most:
            # The rows of the first moment stay, even if they are more than the limit.
            rules[name] = rows.rule_between(0, max(rows.cut_at(most)[0], rows.span[0] + 1))
    return rules


def all_rows(days: RunDays, config: DataConfig) -> RowRule:
    """The union of the splits that come from ``data.paths``, ignoring their limits on rows."""
    if config.split == "random":
        return days.data.rule
    rules = _in_order(days, config)
    return reduce(RowRule.together_with, (rules[n] for n in SPLITS if n not in days.held_out))


def split_new_rows(
    days: RunDays, config: DataConfig, rules: dict[str, RowRule], learnt: RowRule
) -> dict[str, RowRule] | None:
    """Splits that hold out fewer rows than ``rules``, if those leave too few new rows to train on.

    A parent that caught up has learnt all but the newest day, which the usual splits hold out
    entirely. So validation and test each get at most a quarter of the rows that are not ``learnt``.
    """
    if config.split == "random":
        return None
    every = all_rows(days, config)
    new = days.data.only(every.without(learnt))
    names = [name for name in SPLITS[1:] if name not in days.held_out]
    wanted = [days.data.only(rules[name]).rows for name in names]
    if max(wanted, default=0) <= new.rows // 4 or not new.rows:
        return None
    sizes = [min(count, new.rows // 4) for count in wanted]
    edges = accumulate(sizes, initial=new.rows - sum(sizes))
    parts = [new.rule_between(*cut) for cut in pairwise(new.cut_at(edge)[0] for edge in edges)]
    if not all(new.only(part).rows for part in (*parts, reduce(RowRule.without, parts, new.rule))):
        raise NothingNew(
            f"The {new.rows:,} new rows are too few, or have too few distinct times, to hold some "
            "of them out. They wait for more."
        )
    train = reduce(RowRule.without, parts, every)
    return rules | {"train": train} | dict(zip(names, parts, strict=True))


def _by_hash(days: RunDays, config: DataConfig) -> dict[str, RowRule]:
    val = 0 if "val" in days.held_out else config.val_fraction or _DEFAULT_FRACTION
    test = 0 if "test" in days.held_out else config.test_fraction or _DEFAULT_FRACTION
    cuts = zip(SPLITS, pairwise((0.0, 1.0 - test - val, 1.0 - test, 1.0)), strict=True)
    return {name: replace(days.data.rule, hashes=cut) for name, cut in cuts}


def _in_order(days: RunDays, config: DataConfig) -> dict[str, RowRule]:
    """The oldest rows are for training, the next for validation, and the newest for test."""
    data, cut_at = days.data, cache(days.data.cut_at)
    edges = _edges(days, config, cut_at)
    if data.by_time and not edges[1]:
        raise UserError(
            f"The column {config.time} has too few distinct times to split the {data.rows:,} "
            "rows by, as rows of one time stay together. Give more data, or a finer column."
        )
    cuts = zip(SPLITS, pairwise(cut_at(edge)[0] for edge in edges), strict=True)
    return {name: data.rule_between(*cut) for name, cut in cuts}


def _edges(
    days: RunDays, config: DataConfig, cut_at: Callable[[int], tuple[int, int]]
) -> list[int]:
    """Where the three splits begin and end, as numbers of rows from the start."""
    sizes = days.data.day_sizes
    *day_starts, total = accumulate(sizes, initial=0)
    if config.split == "last_day":
        if len(sizes) < 2:
            raise UserError('data.split = "last_day" needs at least two days. Give more data.')
        return [0, day_starts[-1], total - sizes[-1] // 2, total]
    edges, default = [total], _default_rows(sizes, may_end_early=days.data.by_time)
    for name in ("test", "val"):
        count, fraction = getattr(config, f"{name}_days"), getattr(config, f"{name}_fraction")
        if name in days.held_out:
            start = edges[0]
        elif count:
            earlier = [edge for edge in day_starts if edge < edges[0]]
            if count >= len(earlier):
                raise UserError(
                    f"data.{name}_days = {count} leaves none of the {len(sizes)} day(s) for "
                    "training. Lower it, or give more data."
                )
            start = earlier[-count]
        else:
            rows = round(total * fraction) if fraction else default
            _, start = cut_at(max(edges[0] - rows, 0))
        edges.insert(0, start)
    return [0, *edges]


def _default_rows(sizes: Sequence[int], may_end_early: bool) -> int:
    """The default size of a held-out split: a share of all rows, but at most half a recent day."""
    default = min(round(sum(sizes) * _DEFAULT_FRACTION), _MOST_HELD_OUT)
    if len(sizes) == 1:
        return default
    is_unfinished = may_end_early and 2 * sizes[-1] < sizes[-2]
    day = sizes[-2 if is_unfinished else -1]
    if day // 2 < _USABLE_ROWS <= default and 2 * day < (typical := typical_day(sizes)):
        day = min(typical, 20 * _USABLE_ROWS)
    return min(default, day // 2)
