"""The recipe's ``[features]`` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from clickmill.config.section import Section

TableRows = Annotated[int, Field(ge=2, lt=2**31)]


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
    shared_tables: dict[str, str] = Field(default={})
    """Columns that use another's vocabulary and table, as in { watch_seq = "video_id" }."""
    pooling: dict[str, Literal["sum", "mean", "sqrt"]] = Field(default={})
    """By list, how its embeddings become one. sqrt: their sum over the square root of their number.
    Default: sum."""
    multi_hot_sizes: list[Annotated[int, Field(ge=1, le=1000)]] = Field(default=[])
    """MLPerf's synthetic load: for each sparse feature, how many embedding indices an id looks
    up."""
    multi_hot_distribution: Literal["uniform", "pareto"] = "uniform"
    """How those further indices are spread over the table."""

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if self.bucket_edges == "log_squared" and self.number_buckets not in (0, 256):
            raise ValueError("log_squared makes some 200 buckets, so set number_buckets = 256")
        for name, owner in self.shared_tables.items():
            if owner in self.shared_tables:
                raise ValueError(
                    f"in shared_tables, {name!r} uses the table of {owner!r}, which has none of "
                    "its own; name the same owner for all that share a table"
                )
            if name in self.max_ids_by_column | self.hash_rows_by_column:
                raise ValueError(f"{name!r} has no table of its own; set the size of {owner!r}")
            if self.multi_hot_sizes:
                raise ValueError("multi_hot_sizes needs a table for each column; share none")
        return self
