"""The sources of features that an event's own row lacks: joins, and the log's past."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Condition:
    """A test of one column's raw values. A missing value never meets it."""

    column: str
    #: A sign, a space and a value, as in ">= 4" or "!= 3", or else the values that meet it.
    test: str | tuple[str, ...]

    @classmethod
    def all_of(cls, where: Mapping[str, str | Sequence[str]]) -> tuple[Self, ...]:
        """The conditions of a recipe's ``where``, by column."""
        return tuple(
            cls(name, test if isinstance(test, str) else (*test,))
            for name, test in sorted(where.items())
        )

    @property
    def stored(self) -> str:
        """The shards' column of int8 that is 1 in the rows that meet it, and otherwise 0."""
        return f"where({self})"

    def __str__(self) -> str:
        test = self.test if isinstance(self.test, str) else f"in {[*self.test]}"
        return f"{self.column} {test}"


@dataclass(frozen=True)
class HistorySpec:
    """A multi-hot feature: the ``of`` of the last events with the same ``by``, newest first."""

    name: str
    of: str
    by: str
    last: int
    where: tuple[Condition, ...] = ()
    #: Whether it reaches up to the event itself, and not only to the night before.
    fresh: bool = False


@dataclass(frozen=True)
class Past:
    """The features that are computed from a log's earlier events."""

    histories: tuple[HistorySpec, ...] = ()
    #: The columns whose ids each get two dense features, which ``rate_features`` names.
    click_rates: tuple[str, ...] = ()
    #: A row sees the events that happened more than so long before its day began.
    delay_hours: float = 0.0

    @property
    def dense(self) -> tuple[str, ...]:
        return tuple(name for column in self.click_rates for name in rate_features(column))

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.dense, *(history.name for history in self.histories))

    @property
    def fresh(self) -> tuple[str, ...]:
        """The features that reach up to the event: fresh histories, and the rates of their keys."""
        own = [history for history in self.histories if history.fresh]
        rated = (name for name in self.click_rates if name in {history.by for history in own})
        return (*(n for name in rated for n in rate_features(name)), *(each.name for each in own))

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns of ids by which events are grouped."""
        return tuple(dict.fromkeys([*(each.by for each in self.histories), *self.click_rates]))

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return tuple(dict.fromkeys(each for history in self.histories for each in history.where))


def rate_features(column: str) -> tuple[str, str]:
    """The names of an id's earlier impressions, and of their click rate."""
    return f"impressions({column})", f"click_rate({column})"


@dataclass(frozen=True)
class Joined:
    """The columns that one of ``data.joins`` gave a run's rows."""

    #: The table's name in messages and metrics.
    name: str
    on: tuple[str, ...]
    columns: tuple[str, ...]
