"""Proposing histories and click rates for a log with a user, an item and a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.data.init.event_time import DAY, TimeColumn

#: A row sees only earlier days, so in a shorter log too few training rows would have a past.
_FEWEST_DAYS = 3
_OPPOSITES = {">=": "<", ">": "<=", "<=": ">", "<": ">="}
LabelTest = int | str | list[str | int]


@dataclass(frozen=True)
class ProposedPast:
    """The user's histories of items, and the click rates of both."""

    user: str
    item: str
    #: By history, the test of the label that its events meet.
    histories: Mapping[str, LabelTest]
    #: Why the recipe has them only as comments, if it does.
    objection: str | None


def propose_past(
    ids: Sequence[SampledColumn],
    time: TimeColumn | None,
    positive: str | list[str] | None,
    labels: SampledColumn,
    taken: Sequence[str],
) -> ProposedPast | None:
    """``ids`` are the recipe's categories, the log's own first. ``taken`` are all the columns."""
    users = [column for column in ids if names.is_person(column.name) and column.distinct > 1]
    items = [column for column in ids if names.is_item(column.name) and column.distinct > 1]
    if not (time and users and items):
        return None
    # Of a track, its album and its artist, the track is what was shown.
    item = max(items, key=lambda column: column.distinct)
    used = {*map(names.plain, taken)}
    histories: dict[str, LabelTest] = {}
    for name, test in zip(
        ("clicked_items", "skipped_items"), _tests(positive, labels), strict=True
    ):
        while names.plain(name) in used:
            name = f"past_{name}"
        histories |= {name: test} if test else {}
    objection = None
    if time.span < _FEWEST_DAYS * DAY:
        objection = f"the log spans less than {_FEWEST_DAYS} days"
    elif users[0].distinct > 0.99 * len(users[0].text):
        objection = "hardly any user occurs twice in the sample"
    return ProposedPast(users[0].name, item.name, histories, objection)


def _tests(
    positive: str | list[str] | None, labels: SampledColumn
) -> tuple[LabelTest, LabelTest | None]:
    """The tests that the label meets in clicks, and in the other rows."""
    if isinstance(positive, str):
        sign, limit = positive.split()
        return positive, f"{_OPPOSITES[sign]} {limit}"
    if positive:
        return [*positive], f"!= {positive[0]}" if len(positive) == 1 else None
    if labels.share(r"(?i)^\s*(t|f|y|n|yes|no)\s*$") > 0:
        return ["t", "y", "yes", 1], ["f", "n", "no", 0]
    return 1, "!= 1"
