"""Which rows are for training, validation and test, and reading them in place in the shards."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import uniform
from clickmill.core.manifests import ParsedFile
from clickmill.core.rules import Box, RowRule
from clickmill.core.schema import Rows
from clickmill.core.workers import executor
from clickmill.dataset.shards import Shards, copy_rows
from clickmill.dataset.timeline import Timeline, Window, now_of
from clickmill.storage.checksums import read_checked
from clickmill.storage.store import Manifests

SPLITS = ("train", "val", "test")
#: The training rows that are left after downsampling negatives.
SAMPLED = "sampled"
COUNTS_FILE = "blocks.safetensors"
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 5_000_000
#: A sample reads about one block in each of at most so many equal stretches of its split.
_MOST_STRATA = 1024
_MOST_HELD = 128
_BLOCKS_AT_ONCE = 256

#: A block, and a half-open range among its selected rows.
Span = tuple[int, int, int]


def rules_of_run(manifests: Manifests, config: DataConfig) -> dict[str, RowRule]:
    """The rule of each split: by the rows' times if they have any, or else by the files' order."""
    files = manifests.preprocess.files
    if not config.time:
        return split_rules(config, files)
    data = Window.of(manifests, config).timeline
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
        # By the rows' times, the newest day may have only just begun.
        just_begun = config.time and 2 * sizes[-1] < sizes[-2]
        default = min(default, sizes[-2 if just_begun else -1] // 2)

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


@dataclass(frozen=True)
class Selection:
    """The rows of a rule, with only a share of the negatives kept."""

    rule: RowRule
    keep_negatives: float = 1.0
    seed: int = 0

    def mask(self, shards: Shards, block: int) -> np.ndarray:
        """Which of a block's rows are selected."""
        chosen = shards.inside(self.rule, block)
        if self.keep_negatives < 1:
            digest, positions = shards.origin(block)
            kept = uniform(positions, "sample", self.seed, digest) < self.keep_negatives
            chosen &= kept | (shards.column(block, shards.schema.label) == 1)
        return chosen

    def within(self, shards: Shards) -> Self:
        """The same for these shards, without the ranges of all other files."""
        return replace(self, rule=self.rule.of_files(shard.digest for shard in shards.shard_of))


@dataclass(frozen=True)
class RowSet:
    """A split's rows, read in place."""

    shards: Shards
    selection: Selection
    #: The number of selected rows in each block, which is what makes seeking free.
    counts: np.ndarray
    #: Selected rows that do not count.
    excluded: tuple[RowRule, ...] = ()
    #: If this is a sample: the number of rows that it was drawn from.
    drawn_from: int | None = None

    @classmethod
    def of(cls, manifests: Manifests, split: str) -> Self:
        """One of a run's ``SPLITS``, or ``SAMPLED``."""
        features = manifests.features
        if split == SAMPLED:
            selection = Selection(features.splits["train"], **features.sampling)
        else:
            selection = Selection(features.splits[split])
        stored = read_checked(storage.join(manifests.folders["features"], COUNTS_FILE))
        counts = safetensors.numpy.load(stored)[split].astype(np.int64)
        # The features' schema also knows the segments' frequent values.
        return cls(replace(Shards.of(manifests), schema=features.schema), selection, counts)

    @classmethod
    def open(cls, preprocess: str, features: str, split: str) -> Self:
        """As ``of``, given the folders of the two outputs."""
        return cls.of(Manifests({"preprocess": preprocess, "features": features}), split)

    @cached_property
    def rows(self) -> int:
        return int(self.counts.sum())

    def without_features(self) -> Self:
        """The same rows with only what metrics read."""
        schema = self.shards.schema
        lean = replace(schema, columns=(schema.columns[0], *schema.extras))
        return replace(self, shards=replace(self.shards, schema=lean))

    def share(self, rank: int, world_size: int) -> tuple[int, int]:
        """A rank's range, when ranks divide the rows in order."""
        return self.rows * rank // world_size, self.rows * (rank + 1) // world_size

    def without(self, rule: RowRule) -> Self:
        """The rows that are not in the rule. Call this before ``sample``."""
        if not self.selection.rule.within(rule).ranges:
            return self
        left = replace(self, counts=self.counts.copy(), excluded=(*self.excluded, rule))
        for block in np.flatnonzero(self.counts).tolist():
            held = self.shards.held_by(rule, block)
            if held is not False:
                left.counts[block] = 0 if held else len(left._picks(block))
        return left

    def sample(self, size: int) -> Self:
        """So many rows from all over the set, or the whole set if it has no more.

        Every row has the same chance, and the same set always gives the same sample. Stored scores
        belong to these rows, so the choice can never change.
        """
        if self.rows <= size:
            return self
        # A run at a random place in each stratum, which wraps around its end, says how many rows
        # each block gives. `_picks` draws that many from the whole block.
        strata = min(-(-size // 32), _MOST_STRATA)
        before = size * np.arange(strata + 1) // strata
        edges = before + (self.rows - size) * np.arange(strata + 1) // strata
        offsets = (uniform(np.arange(strata), "strata") * np.diff(edges)).astype(np.int64)
        ends = np.cumsum(self.counts)
        at = np.searchsorted(edges[1:], ends)
        within, run, offset = ends - edges[at], np.diff(before)[at], offsets[at]
        wrapped = np.maximum(offset + run - np.diff(edges)[at], 0)
        taken = before[at] + np.clip(within - offset, 0, run) + np.minimum(within, wrapped)
        return replace(self, counts=np.diff(taken, prepend=0), drawn_from=self.rows)

    def scatter(self, spans: Sequence[Span], into: Rows, targets: np.ndarray) -> None:
        """Put each of the spans' rows in its target place, or nowhere if that is negative."""
        done = 0
        for block, start, stop in spans:
            picks, own = np.arange(start, stop), targets[done : done + stop - start]
            if self.counts[block] < self.shards.block_rows[block]:
                picks = self._picks(block)[start:stop]
            copy_rows(self.shards.read(block), self.shards.schema, picks, into, own)
            done += stop - start

    def batches(self, size: int, within: tuple[int, int] | None = None) -> Iterator[Rows]:
        """The rows in order, ``size`` at a time."""
        blocks = np.flatnonzero(self.counts)
        ends = np.cumsum(self.counts[blocks])
        first, last = within or (0, self.rows)
        stride = size * -(-32_768 // size)
        for start in range(first, last, stride):
            spans = locate(blocks, ends, start, min(start + stride, last))
            rows, done = Rows.blank(self.shards.schema, min(stride, last - start)), 0
            # A sample takes few rows from each of many blocks, and remote ones are held whole.
            for some in (spans[n : n + _MOST_HELD] for n in range(0, len(spans), _MOST_HELD)):
                self.shards.prefetch(block for block, _, _ in some)
                self.scatter(some, rows, np.arange(done, len(rows)))
                done += sum(high - low for _, low, high in some)
            for offset in range(0, len(rows), size):
                yield rows[offset : offset + size]

    def _picks(self, block: int) -> np.ndarray:
        """The places of the set's rows in a block."""
        digest, positions = self.shards.origin(block)
        chosen = self.selection.mask(self.shards, block)
        for rule in self.excluded:
            chosen &= ~self.shards.inside(rule, block)
        picks = np.flatnonzero(chosen)
        if self.drawn_from is None:
            return picks
        draws, count = uniform(positions[picks], "drawn", digest), self.counts[block]
        return picks[np.sort(np.argpartition(draws, count - 1)[:count])]


def locate(blocks: np.ndarray, ends: np.ndarray, start: int, stop: int) -> list[Span]:
    """Where rows ``start`` to ``stop`` lie in a sequence of blocks that end at ``ends``."""
    spans = []
    for i in range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1):
        begin = int(ends[i - 1]) if i else 0
        spans.append((int(blocks[i]), max(start - begin, 0), min(stop, int(ends[i])) - begin))
    return spans


@dataclass(frozen=True)
class Counted:
    """A selection's rows in every block, its clicks, and its first and last time if it has any."""

    rows: np.ndarray
    clicks: int
    times: tuple[int, int] | None


def count_rows(
    shards: Shards, selections: Mapping[str, Selection], events: Events
) -> dict[str, Counted]:
    """Count all the selections in one pass, which reads only blocks that they reach."""
    groups = np.split(np.arange(len(shards)), range(_BLOCKS_AT_ONCE, len(shards), _BLOCKS_AT_ONCE))
    futures, parts, ends = [], [], np.cumsum(shards.block_rows)
    with executor() as pool:
        for part in map(shards.part, groups):
            own = [selection.within(part) for selection in selections.values()]
            futures.append(pool.submit(_count_blocks, part, own))
        for group, future in zip(groups, futures, strict=True):
            parts.append(future.result())
            events.progress("split", int(ends[group[-1]]), int(ends[-1]))
    counted = {}
    for name, (rows, clicks, first, last) in zip(selections, np.dstack(parts), strict=True):
        timed = shards.schema.clock and rows.any()
        times = (int(first[rows > 0].min()), int(last.max())) if timed else None
        counted[name] = Counted(rows.astype(np.int32), int(clicks.sum()), times)
    return counted


def _count_blocks(shards: Shards, selections: list[Selection]) -> np.ndarray:
    """[selections, 4, blocks]: rows, clicks, and the first and last time."""
    counts = np.zeros((len(selections), 4, len(shards)), np.int64)
    held = {b: [shards.held_by(each.rule, b) for each in selections] for b in range(len(shards))}
    reached = [block for block, answers in held.items() if {*answers} != {False}]
    shards.prefetch(reached, all_columns=False)
    for block in reached:
        labels = shards.column(block, shards.schema.label)
        times = shards.times(block) if shards.schema.clock else None
        for own, selection, whole in zip(counts, selections, held[block], strict=True):
            if whole is False:
                continue
            every = whole and selection.keep_negatives == 1
            mask = slice(None) if every else selection.mask(shards, block)
            own[:2, block] = len(labels[mask]), np.count_nonzero(labels[mask])
            if times is not None and own[0, block]:
                own[2:, block] = times[mask].min(), times[mask].max()
    return counts
