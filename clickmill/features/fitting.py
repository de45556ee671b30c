"""Fitting the encoder's tensors to the training rows."""

import numpy as np

from clickmill.data.schema import Schema
from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.features.config import FeaturesConfig
from clickmill.features.counting import frequent_ids
from clickmill.features.rows import RowSet

_SAMPLE_BLOCKS = 256
_SAMPLE_ROWS_PER_BLOCK = 512


def fit_encoder(
    config: FeaturesConfig, rows: RowSet, events: Events
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The encoder's tensors, and the rows of each table: categories first, then numbers."""
    schema = rows.shards.schema
    if config.ids == "hash":
        tables = _hash_rows(config, schema)
        tensors = {"hash_moduli": np.array([*tables.values()], np.int64) - 1}
    else:
        from clickmill.features.lookup import build_lookup

        vocabularies = frequent_ids(rows, config.min_count, events)
        tables = {c: len(ids) + 1 for c, ids in zip(schema.categories, vocabularies, strict=True)}
        tensors = build_lookup(vocabularies)
    tensors |= _fit_numbers(_sample_numbers(rows), config.number_buckets)
    if config.number_buckets:
        # One row for missing values, and one more bucket than there are boundaries.
        buckets = np.isfinite(tensors["boundaries"]).sum(axis=1) + 2
        tables |= dict(zip(schema.numbers, buckets.tolist(), strict=True))
    return tensors, tables


def hashed_tables(config: FeaturesConfig, schema: Schema) -> dict[str, int]:
    """The most rows that each table can have in hash mode, known without any data."""
    buckets = dict.fromkeys(schema.numbers, config.number_buckets + 1)
    return _hash_rows(config, schema) | (buckets if config.number_buckets else {})


def _hash_rows(config: FeaturesConfig, schema: Schema) -> dict[str, int]:
    for name in config.hash_rows_by_column:
        if name not in schema.categories:
            raise UserError(
                f"features.hash_rows_by_column names {name!r}, which is not a categorical "
                f"column. Choose from {', '.join(schema.categories)}."
            )
    return dict.fromkeys(schema.categories, config.hash_rows) | config.hash_rows_by_column


def _sample_numbers(rows: RowSet) -> np.ndarray:
    """Rows spread evenly over the training data, as [numbers, rows]."""
    blocks = np.flatnonzero(rows.counts)
    blocks = blocks[:: -(-len(blocks) // _SAMPLE_BLOCKS)]
    most = _SAMPLE_BLOCKS * _SAMPLE_ROWS_PER_BLOCK // len(blocks)
    spans = [(int(block), 0, min(int(rows.counts[block]), most)) for block in blocks]
    rows.shards.prefetch(blocks)
    return rows.read(spans).dense.T


def _fit_numbers(sample: np.ndarray, buckets: int) -> dict[str, np.ndarray]:
    mean, scale = np.zeros(len(sample), np.float32), np.ones(len(sample), np.float32)
    boundaries = np.full((len(sample), max(buckets - 1, 1)), np.inf, np.float32)
    for column, values in enumerate(sample):
        values = np.sort(values[~np.isnan(values)]).astype(np.float64)
        if not len(values):
            continue
        logs = np.sign(values) * np.log1p(np.abs(values))
        mean[column] = logs.mean()
        scale[column] = 1 / logs.std() if logs.std() > 1e-6 else 1
        cuts = np.unique(values[np.arange(1, buckets) * len(values) // max(buckets, 1)])
        cuts = cuts[cuts < values[-1]]  # A bucket above every training value would stay untrained.
        boundaries[column, : len(cuts)] = cuts
    return {"mean": mean, "scale": scale} | ({"boundaries": boundaries} if buckets else {})
