"""The recipe's ``[features]`` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from clickmill.config.conditions import Test
from clickmill.config.file_form import Name
from clickmill.config.section import Section
from clickmill.schema.derived import Condition, HistorySpec, Past
from clickmill.scorer.kinds.multi_hot import MAX_SLOTS

TableRows = Annotated[int, Field(ge=2, lt=2**31)]


class HistoryConfig(Section):
    """A list feature from the log's earlier events, newest first."""

    of: Name
    """The category whose ids it lists, and whose table it shares."""
    by: Name
    """The column of ids, such as the user, whose events are listed."""
    where: dict[Name, Test] = Field(default={})
    """List only the events that meet these tests, spelt as in data.where."""
    last: int = Field(default=30, ge=1, le=MAX_SLOTS)
    """How many events it holds at most."""
    fresh: bool = False
    """false: a row sees the events before its day began, less the label delay. true: all strictly
    earlier events, also in the click rate of `by`, and callers then send both."""


class FeaturesConfig(Section):
    """How raw values become model inputs."""

    ids: Literal["vocabulary", "hash"] = "vocabulary"
    """vocabulary: an embedding for each frequent id. hash: ids share a fixed number of
    embeddings."""
    min_count: int | None = Field(default=None, ge=1)
    """An id seen less often in the training rows shares the embedding of unseen ids. Default: from
    2 for few rows to 10 for four million or more."""
    max_ids: PositiveInt | None = None
    """Keep only this many ids of a column, the most frequent ones."""
    max_ids_by_column: dict[str, PositiveInt] = Field(default={})
    """Columns with another limit than max_ids."""
    drop_stale_ids: bool = False
    """In a warm start, free the embeddings of ids that no training row holds."""
    hash_rows: TableRows = 100_000
    """Rows of each table in hash mode."""
    hash_rows_by_column: dict[str, TableRows] = Field(default={})
    """Columns whose table has another size than hash_rows."""
    number_buckets: int = Field(default=32, ge=0, le=256)
    """Each dense feature is also embedded, in up to this many buckets. 0: none."""
    bucket_edges: Literal["quantiles", "log_squared"] = "quantiles"
    """quantiles: equally full buckets. log_squared: floor(ln² x) for x above 2, as in the BARS
    benchmark; needs number_buckets = 256, the last of which takes all above."""
    calendar: list[Literal["hour", "weekday"]] = Field(default=[])
    """Sparse features to derive from data.time, on the clock of data.timezone."""
    click_rates: list[Name] = Field(default=[])
    """Columns of ids that each get two dense features: the id's impressions before the row's day
    began, less the label delay, and their click rate."""
    histories: dict[Name, HistoryConfig] = Field(default={})
    """Lists of earlier events' ids, each under [features.histories.NAME]."""
    shared_tables: dict[str, str] = Field(default={})
    """Columns that use another's vocabulary and table, as in { watch_seq = "video_id" }."""
    pooling: dict[str, Literal["sum", "mean", "sqrt", "attention"]] = Field(default={})
    """By list, how its embeddings become one. sqrt: their sum over the square root of their number.
    attention: the category whose table the list shares attends over it. Default: sum, and for a
    history sqrt."""
    multi_hot_sizes: list[Annotated[int, Field(ge=1, le=1000)]] = Field(default=[])
    """MLPerf's synthetic load: for each sparse feature, how many embedding indices an id looks
    up."""
    multi_hot_distribution: Literal["uniform", "pareto"] = "uniform"
    """How those further indices are spread over the table."""

    @property
    def table_owners(self) -> dict[str, str]:
        """By feature, the other one whose table it reads: ``shared_tables``, and the histories."""
        shared = self.shared_tables
        return shared | {name: shared.get(h.of, h.of) for name, h in self.histories.items()}

    @property
    def poolings(self) -> dict[str, str]:
        """``pooling``, with the histories' default. Any other list's is the sum."""
        return dict.fromkeys(self.histories, "sqrt") | self.pooling

    def keyed(self) -> dict[str, Any]:
        return super().keyed() | {"shared_tables": self.table_owners, "pooling": self.poolings}

    def past(self, delay_hours: float) -> Past | None:
        """The histories and click rates, if there are any."""
        histories = tuple(
            HistorySpec(name, each.of, each.by, each.last, Condition.all_of(each.where), each.fresh)
            for name, each in self.histories.items()
        )
        rates = (*dict.fromkeys(self.click_rates),)
        return Past(histories, rates, delay_hours) if histories or rates else None

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if self.bucket_edges == "log_squared" and self.number_buckets not in (0, 256):
            raise ValueError("log_squared makes some 200 buckets, so set number_buckets = 256")
        for name in {*self.shared_tables, *self.shared_tables.values()} & {*self.histories}:
            raise ValueError(
                f"shared_tables names the history {name!r}, which always uses the table of "
                f"{self.histories[name].of!r}; take it out of shared_tables"
            )
        for name, history in self.histories.items():
            if history.of in self.histories:
                raise ValueError(
                    f"histories.{name} lists {history.of!r}, which is a history's name; list a "
                    "category, and give the history a name that no column has"
                )
        for name, owner in self.table_owners.items():
            if owner in self.table_owners:
                raise ValueError(
                    f"in shared_tables, {name!r} uses the table of {owner!r}, which has none of "
                    "its own; name the same owner for all that share a table"
                )
            if name in self.max_ids_by_column | self.hash_rows_by_column:
                raise ValueError(f"{name!r} has no table of its own; set the size of {owner!r}")
            if self.multi_hot_sizes:
                raise ValueError("multi_hot_sizes needs a table for each column; share none")
        return self
