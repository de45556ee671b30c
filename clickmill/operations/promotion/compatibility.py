"""Whether a version can take the champion's place, however well it scores."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from clickmill.config.file_form import label_meaning
from clickmill.config.operations import PromotionConfig
from clickmill.core.findings import Finding
from clickmill.data.shards.days import YEAR_AHEAD
from clickmill.formats.manifests import ExportManifest
from clickmill.modeling.features.parent import has_other_calendar, shared_features
from clickmill.schema.columns import Schema

_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Exported:
    """What a version says of itself."""

    manifest: ExportManifest
    #: As ``data.positive``.
    positive: str | list[str] | None
    #: When its newest file was changed, in Unix seconds.
    data_time: float

    @property
    def label(self) -> str:
        """The label's column, and the values that count as 1."""
        name = self.manifest.schema.label
        if isinstance(self.positive, list):
            return f"{name} in {', '.join(self.positive)}"
        return f"{name} {self.positive}" if self.positive else name


def incomparable(candidate: Exported, champion: Exported) -> Finding | None:
    """The hold for a candidate that should not even be compared with the champion."""
    same_column = candidate.manifest.schema.label == champion.manifest.schema.label
    if not same_column or label_meaning(candidate.positive) != label_meaning(champion.positive):
        return Finding(
            "label",
            "hold",
            f"Its label is {candidate.label}, and the champion's is {champion.label}, so their "
            "scores mean different things.",
            "Change that back, or run `clickmill promote` once the model's callers expect it.",
        )
    if _is_older(candidate, champion):
        return Finding("older data", "hold", "Its data is older than the champion's.")
    return None


def interface_changes(
    candidate: Schema, champion: Schema, limits: PromotionConfig
) -> list[Finding]:
    """A hold if the champion's callers could not call the candidate, unless they are ready."""
    changes = [*_changes(candidate, champion)]
    if not changes:
        return []
    evidence = f"It {', and '.join(changes)}."
    if limits.allow_new_columns:
        remedy = "promotion.allow_new_columns is set."
        return [Finding("inputs and outputs", "note", evidence, remedy)]
    remedy = "Once its callers have changed too, set promotion.allow_new_columns."
    return [Finding("inputs and outputs", "hold", evidence, remedy)]


def _changes(ours: Schema, theirs: Schema) -> Iterator[str]:
    """What callers would notice. Those of model.pt give columns by their places, and hash ids."""
    shared = shared_features(ours, theirs)
    added = [name for name in ours.inputs if name not in theirs.inputs]
    if ours.clock and ours.clock.column not in added:
        added += [name for name in ours.calendar if name not in theirs.features]
    reformed = {*ours.features} - shared
    lists = ours.layout.lists
    slots = {name: (lists[name], theirs.layout.lists[name]) for name in lists if name in shared}
    changes = {
        "needs new inputs": added,
        "takes inputs in another form": [n for n in theirs.features if n in reformed],
        "drops inputs": [name for name in theirs.features if name not in ours.features],
        "takes more ids of lists": [name for name, (new, old) in slots.items() if new > old],
        "takes fewer ids of lists": [name for name, (new, old) in slots.items() if new < old],
        "takes the other end of lists": sorted(shared & ({*ours.keep_last} ^ {*theirs.keep_last})),
    }
    yield from (f"{what} ({', '.join(names)})" for what, names in changes.items() if names)
    if [n for n in ours.features if n in shared] != [n for n in theirs.features if n in shared]:
        yield "takes its columns in another order"
    if has_other_calendar(ours, theirs):
        yield "takes the hour and weekday of another time zone"
    if ours.slots and theirs.slots and ours.id_rule != theirs.id_rule:
        yield f"takes ids by the rule {ours.id_rule}, not {theirs.id_rule}"
    # Callers read the outputs by their places, so a model with several may add more at the end.
    kept = ours.labels[1 : len(theirs.labels)] == theirs.labels[1:]
    if not kept or (len(theirs.labels) == 1 and len(ours.labels) > 1):
        yield f"has other outputs ({', '.join(ours.labels)} in place of {', '.join(theirs.labels)})"


def _is_older(candidate: Exported, champion: Exported) -> bool:
    new, old = candidate.manifest, champion.manifest
    if new.newest_time is not None and old.newest_time is not None:
        # A stored champion may have ended its data at a stray time, which no night would reach.
        never = max(new.newest_time / 1e6 + YEAR_AHEAD * _DAY_SECONDS, time.time())
        return new.newest_time < old.newest_time < never * 1e6
    # Fixed validation and test files come last, and say nothing about the age of the rest.
    fixed = {file.digest for file in new.data if file.role != "data"}
    our_files = [file for file in new.data if file.role == "data"]
    their_files = [f for f in old.data if f.role == "data" and f.digest not in fixed]
    if not their_files:
        return False
    our_day, their_day = our_files[-1].date, their_files[-1].date
    if our_day and their_day and our_day != their_day:
        return our_day < their_day
    ours, theirs = ([file.digest for file in files] for files in (our_files, their_files))
    # Where one side's files include the other's newest, content decides; copies get new dates.
    written_earlier = candidate.data_time < champion.data_time
    return theirs[-1] not in ours and (ours[-1] in theirs or written_earlier)
