"""The embedding tables that features read."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from clickmill.schema.columns import Schema


@dataclass(frozen=True)
class TableSpec:
    """An embedding table: its size, and the features that read it."""

    name: str
    rows: int
    dim: int
    features: tuple[str, ...]
    #: The most embedding indices that one example looks up in it.
    lookups: int = 1


def table_specs(
    schema: Schema,
    rows: Mapping[str, int],
    dim: int,
    synthetic_lookups: Sequence[int] = (),
    shared: Mapping[str, str] | None = None,
) -> tuple[TableSpec, ...]:
    """A spec for each table in ``rows``, in that order. A feature reads the table of its own name.

    ``synthetic_lookups`` is ``features.multi_hot_sizes``: none, or one for each sparse feature.
    ``shared`` is ``features.shared_tables``, whose features read another's table.
    """
    lookups = schema.slots | dict(zip(schema.sparse, synthetic_lookups, strict=False))
    readers = features_by_table(embedded_features(schema, rows), shared or {})
    return tuple(
        TableSpec(name, count, dim, readers[name], sum(lookups.get(f, 1) for f in readers[name]))
        for name, count in rows.items()
    )


def embedded_features(schema: Schema, tables: Container[str]) -> list[str]:
    """The features that read a table, in the network's order. Dense ones need buckets."""
    return [*schema.slots, *(name for name in schema.dense if name in tables)]


def features_by_table(
    features: Iterable[str], shared: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """The features that read each table. A table has the name of the first, which owns it."""
    features = [*features]
    return {
        name: (name, *(other for other in features if shared.get(other) == name))
        for name in features
        if name not in shared
    }
