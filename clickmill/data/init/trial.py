"""Trying a proposed recipe: a run's own parsing, data checks and split, in a temporary store.

What they would stop is either settled by a setting, with a warning, or raised.
"""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

from clickmill.config.data import DataConfig
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.findings import Stopped
from clickmill.data import preprocessing
from clickmill.data.files.listing import status
from clickmill.data.init.limits import settle
from clickmill.data.init.proposal import Proposal
from clickmill.data.quality.checked_days import days_of
from clickmill.data.quality.data_checks import review
from clickmill.data.quality.profiles import profiles_of
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.row_sets import Selection, count_rows
from clickmill.data.shards.splits import split_rules
from clickmill.data.sources.discovery import find_sources
from clickmill.formats.manifests import to_record
from clickmill.storage.store import Manifests, Spec, Store

#: Of a larger log, counting what joins add to it, only the newest files are tried.
_MOST_BYTES = 2**29
#: Up to this share of bad rows, and this many, are left out. More are a fault of the log.
_MOST_BAD_SHARE, _MOST_BAD_ROWS = 0.01, 50_000
#: Validation and test each need about this many rows of either class to measure a model.
_CLASS_ROWS = 30
#: With under half as many rows, an AUC's standard error is over about 0.003.
_ROWS_TO_COMPARE_ON = 50_000
_SPLIT_KEYS = {"split", "val_fraction", "test_fraction"}


def try_out(proposal: Proposal, recipe: Recipe, files: Sequence[str]) -> None:
    """Add to the proposal the settings that its recipe needs to run, and the warnings."""
    sides = [file for join in proposal.joins for file in join.table.files]
    if _newest_within(sides, _MOST_BYTES) < len(sides):
        proposal.warnings.append("As the side tables are large, the data checks were not tried.")
        return
    count = _newest_within(files, _MOST_BYTES / (growth := _growth(proposal, recipe)))
    if count < len(files) and growth > 1:
        recipe = _without_wide_features(proposal, recipe)
        count = _newest_within(files, _MOST_BYTES / _growth(proposal, recipe))
    if count < len(files):
        tried = f"only on its newest {count:,} file(s)" if count else "not on it"
        proposal.warnings.append(f"As the log is large, the data checks were tried {tried}.")
        recipe = recipe.changed("data", paths=[*files[len(files) - count :]])
    if not count:
        return
    with tempfile.TemporaryDirectory(prefix="clickmill-init-") as root:
        trial = _Trial(proposal, recipe, Store(root))
        parsed = trial.parse()
        days = RunDays.of(Manifests({"preprocess": parsed}), recipe.data)
        trial.check(parsed, days)
        if count == len(files):
            trial.choose_split(days)


def _newest_within(files: Sequence[str], most: float) -> int:
    """How many of the last files fit into so many bytes."""
    sizes = accumulate(status(file).size for file in reversed(files))
    return len([*takewhile(lambda size: size <= most, sizes)])


def _growth(proposal: Proposal, recipe: Recipe) -> float:
    """How many times wider joins and histories make the log's rows."""
    own, features = proposal.sample.columns, recipe.columns.layout.by_name
    added = (f.slots for n, f in features.items() if n not in (*own, *recipe.columns.calendar))
    slots = sum(features[name].slots if name in features else 1 for name in own)
    return 1 + sum(added) / slots if proposal.guesses else 1


def _without_wide_features(proposal: Proposal, recipe: Recipe) -> Recipe:
    """The recipe without its histories and joined vectors, which could fill the disk."""
    vectors = recipe.data.model_dump()["vectors"]
    own = {name: slots for name, slots in vectors.items() if name in proposal.sample.columns}
    return recipe.changed("features", histories={}, click_rates=[]).changed("data", vectors=own)


@dataclass
class _Trial:
    """A recipe that is being tried, and the proposal that gets each change to it."""

    proposal: Proposal
    recipe: Recipe
    store: Store

    def parse(self) -> str:
        """Return the folder of the preprocess output. Allow for a few bad rows."""
        try:
            return self._preprocess(self.recipe)
        except UserError as first:
            if "max_bad_rows" in self.proposal.settings:
                raise
            with suppress(UserError):
                folder = self._preprocess(self.recipe.changed("data", max_bad_rows=_MOST_BAD_ROWS))
                found = Manifests({"preprocess": folder}).preprocess
                if found.rejected <= _MOST_BAD_SHARE * (found.rows + found.rejected):
                    self.proposal.settings["max_bad_rows"] = found.rejected
                    left_out = f"data.max_bad_rows leaves out {found.rejected:,} bad row(s)."
                    self.proposal.warnings.append(f"{left_out} The first: {first}")
                    return folder
            raise

    def check(self, parsed: str, days: RunDays) -> None:
        """Run the data checks. Raise for a stop that no setting should hide, and warn of holds."""

        limits, data = self.recipe.checks, self.recipe.data
        found = review(self.store, parsed, limits, None, False, data).findings
        if any(each.effect != "note" for each in found):
            profiles = profiles_of(self.store, days.data.shards, days_of(days), data.decimal)
            settled, reasons = settle(profiles, limits, data)
            for key, why in reasons.items():
                self.proposal.checks[key] = getattr(settled, key)
                self.proposal.warnings.append(f"checks.{key} is set, because {why}. Is that real?")
            found = review(self.store, parsed, settled, None, False, data).findings
        if stops := [each for each in found if each.effect == "stop"]:
            raise Stopped(*stops)
        holds = (each.message for each in found if each.effect == "hold")
        self.proposal.warnings += [f"A run will hold its version back. {each}" for each in holds]

    def choose_split(self, days: RunDays) -> None:
        """Hold out more rows if the default, half of the newest day, is too few to judge by."""
        data, least = self.recipe.data, self.recipe.promotion.min_rows
        share = min(float(f"{2 * least / days.data.rows:.1g}"), 0.1)
        ways: list[dict[str, Any]] = [{}]
        if not _SPLIT_KEYS & self.proposal.settings.keys():
            ways += [dict.fromkeys(("val_fraction", "test_fraction"), f) for f in (share, 0.1)]
            ways += [{"split": "random"}]
        sizes = [_held_out(days, data.model_copy(update=way)) for way in ways]
        by_time = [n for n, way in enumerate(ways) if "split" not in way and sizes[n][1]]
        ample = (n for n in by_time if sizes[n][0] >= least and sizes[n][1] >= _CLASS_ROWS)
        best = next(ample, max(by_time or range(len(ways)), key=lambda n: sizes[n][1]))
        if not sizes[best][1]:
            self.proposal.warnings.append(
                f"A run needs more than these {days.data.rows:,} rows, or another split: training "
                "and validation must each get both clicks and other rows."
            )
        elif "split" in ways[best]:
            self.proposal.warnings.append(
                "The split is random, because the last rows would not give training and validation "
                "both clicks and other rows. The metrics may be better than serving will be."
            )
        self.proposal.settings |= ways[best]
        if ways[1:] and not best and 2 * sizes[0][0] < min(sizes[2][0], _ROWS_TO_COMPARE_ON):
            why = f"Now only {sizes[0][0]:,} rows. Hold out more to compare similar models."
            self.proposal.suggestions += [(key, value, why) for key, value in ways[2].items()]
        # Once a champion has learnt the held-out days, no rows would be left to compare it on.
        self.proposal.catch_up = not (best and sizes[best][0] >= least)

    def _preprocess(self, recipe: Recipe) -> str:
        sources = find_sources(recipe.data, self.store.root, past=recipe.columns.past)

        def build(folder: str) -> dict[str, Any]:
            spec = Spec("preprocess", recipe, self.store.root, folder, sources=sources)
            return to_record(preprocessing.run(spec, Events()))

        return self.store.produce("preprocess", str(recipe.data.max_bad_rows), build).path


def _held_out(days: RunDays, config: DataConfig) -> tuple[int, int]:
    """The validation rows, and the fewest rows of a class in training or validation."""
    try:
        rules = split_rules(days, config)
    except UserError:  # Too few distinct times
        return 0, 0
    sets = count_rows(days.data.shards, {n: Selection(r) for n, r in rules.items()}, Events())
    classes = (min(sets[n].clicks, sets[n].rows - sets[n].clicks) for n in ("train", "val"))
    return sets["val"].rows, min(classes) if sets["test"].rows else 0
