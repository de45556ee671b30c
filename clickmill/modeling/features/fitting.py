"""Fitting the encoder's tensors to the training rows."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pyarrow as pa

from clickmill.config.features import FeaturesConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.features import vocabulary
from clickmill.modeling.features.parent import Parent, shared_features
from clickmill.modeling.features.vector_scaling import fit_vectors
from clickmill.schema.columns import Schema, embedded_features, features_by_table
from clickmill.storage.store import Spec

_SAMPLE_BLOCKS = 256
_SAMPLE_ROWS_PER_BLOCK = 512
_POOLING_POWERS = {"sum": 0.0, "sqrt": 0.5, "mean": 1.0, "attention": 0.0}


@dataclass(frozen=True)
class Fitted:
    """An encoder's tensors, and the tables that it implies."""

    tensors: dict[str, np.ndarray]
    #: The rows of each table: sparse features, then multi-hot, then dense.
    tables: dict[str, int]
    #: By table, the embedding indices whose inherited weights belong to other ids or to none.
    new_indices: dict[str, np.ndarray]
    #: The parent's features that were missing in all its rows, and now have values.
    first_values: list[str]


def fit_encoder(
    spec: Spec, rows: RowSet, new_rows: RowSet, parent: Parent | None, events: Events
) -> Fitted:
    """Fit to ``rows``. In a warm start, only ``new_rows`` of them are going to be learnt."""
    config, schema, fresh, first_values = spec.recipe.features, rows.shards.schema, {}, []
    _check_columns(config, schema)
    readers = features_by_table(schema.slots, config.table_owners)
    owners = [[*readers].index(config.table_owners.get(name, name)) for name in schema.slots]
    aside = ThreadPoolExecutor(1)  # Dense features are fitted while the ids are counted.
    dense = aside.submit(_dense_tensors, config, new_rows, parent)
    aside.shutdown(wait=False)
    if config.ids == "hash":
        tables = _hash_rows(config, schema)
        tensors = {"hash_moduli": np.array([*tables.values()], np.int64)[owners] - 1}
    else:
        old = {}
        if parent:
            shared = shared_features(schema, parent.schema) & readers.keys()
            theirs = zip(parent.schema.slots, vocabulary.read_lookup(parent.tensors), strict=True)
            old = {name: each for name, each in theirs if name in shared}
        fitted = vocabulary.fit_vocabularies(config, rows, old, spec.path("counting"), events)
        tables = {name: each.table_rows for name, each in fitted.items()}
        tensors = vocabulary.build_lookup([*fitted.values()])
        tensors |= {key: tensors[key][owners] for key in ("moduli", "offsets")}
        fresh = {name: vocabulary.new_indices(fitted[name], each) for name, each in old.items()}
        for name, each in old.items():
            if len(fresh[name]) and each.ids.tolist() == ([-1] if name in schema.sparse else []):
                first_values.append(name)
    tensors["list_slots"] = np.array([slots for _, slots in schema.multi_hot], np.int64)
    for kind, own in schema.layout.with_layers.items():
        tensors[f"unencoded.{kind.name}"] = np.array([own[0].place.start, own[-1].place.stop])
    scaling, refitted = dense.result()
    tensors |= scaling | fit_vectors(new_rows, parent.tensors if parent else {})
    if config.multi_hot_sizes:
        sizes = np.array([*tables.values()], np.int64)
        # An id keeps its synthetic indices in a warm start, though its table grows.
        earlier = parent.tensors["multi_hot_rows"] if parent else sizes
        tensors["multi_hot_rows"] = np.minimum(sizes, earlier)
        tensors["multi_hot_sizes"] = np.array(config.multi_hot_sizes, np.int64)
        tensors["multi_hot_pareto"] = np.array([config.multi_hot_distribution == "pareto"])
    if config.number_buckets:
        # One index for missing values, and one more bucket than there are boundaries.
        buckets = np.isfinite(tensors["boundaries"]).sum(axis=1) + 2
        tables |= dict(zip(schema.dense, buckets.tolist(), strict=True))
    features = embedded_features(schema, tables)
    if config.table_owners:
        read = [[*tables].index(config.table_owners.get(name, name)) for name in features]
        tensors["feature_tables"] = np.array(read, np.int64)
    if any(powers := [_POOLING_POWERS[config.poolings.get(name, "sum")] for name in features]):
        tensors["pooling_powers"] = np.array(powers, np.float32)
    if any(attended := [config.pooling.get(name) == "attention" for name in features]):
        tensors["attended"] = np.flatnonzero(attended)
    return Fitted(tensors, tables, fresh, [*first_values, *refitted])


def largest_tables(config: FeaturesConfig, schema: Schema) -> dict[str, int]:
    """The most rows that each table can have, known without any data."""
    tables = hashed_tables(config, schema)
    for name in _hash_rows(config, schema) if config.ids == "vocabulary" else ():
        most = config.max_ids_by_column.get(name, config.max_ids)
        if most is None:
            raise UserError(
                "The size of a vocabulary depends on the data. Give --data PATH, or plan for a "
                "features.max_ids, or for --set features.ids=hash."
            )
        tables[name] = most + 1
    return tables


def hashed_tables(config: FeaturesConfig, schema: Schema) -> dict[str, int]:
    """The most rows that each table can have in hash mode, known without any data."""
    _check_columns(config, schema)
    buckets = dict.fromkeys(schema.dense, config.number_buckets + 1)
    return _hash_rows(config, schema) | (buckets if config.number_buckets else {})


def _hash_rows(config: FeaturesConfig, schema: Schema) -> dict[str, int]:
    owners = features_by_table(schema.slots, config.table_owners)
    return dict.fromkeys(owners, config.hash_rows) | config.hash_rows_by_column


def _check_columns(config: FeaturesConfig, schema: Schema) -> None:
    for setting in ("hash_rows_by_column", "max_ids_by_column"):
        if unknown := sorted(getattr(config, setting).keys() - schema.slots.keys()):
            raise UserError(
                f"features.{setting} names {unknown[0]!r}, which is not a column of ids. "
                f"Choose from {', '.join(schema.slots)}."
            )
    if len(config.multi_hot_sizes) not in (0, len(schema.sparse)):
        raise UserError(
            f"features.multi_hot_sizes has {len(config.multi_hot_sizes)} sizes. Give one for each "
            f"of the {len(schema.sparse)} sparse features."
        )
    if not schema.slots and not config.number_buckets:
        raise UserError(
            "The model would have no table: there is no column of ids, and "
            "features.number_buckets is 0. Name such a column, or allow buckets."
        )


def _dense_tensors(
    config: FeaturesConfig, rows: RowSet, parent: Parent | None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The scaling and buckets, and the parent's features that get their first ones."""
    if parent is None:
        return fit_dense(_sample_dense(rows), config), []
    names = rows.shards.schema.dense
    unfitted = fit_dense(np.empty((len(names), 0), np.float32), config)
    inherited = {key: values.copy() for key, values in unfitted.items()}
    for place, name in enumerate(names):
        for key in inherited if name in parent.schema.dense else ():
            inherited[key][place] = parent.tensors[key][parent.schema.dense.index(name)]

    def has_values(tensors: dict[str, np.ndarray]) -> np.ndarray:
        differences = [tensors[key] != values for key, values in unfitted.items()]
        return np.logical_or.reduce(np.column_stack(differences), axis=1)

    if (known := has_values(inherited)).all():
        return inherited, []
    fitted = fit_dense(_sample_dense(rows), config)
    for key in inherited:
        inherited[key][~known] = fitted[key][~known]
    first = compress(names, ~known & has_values(fitted))
    return inherited, [name for name in first if name in parent.schema.dense]


def _sample_dense(rows: RowSet) -> np.ndarray:
    """The first rows of every n-th block, as [dense features, rows].

    A model's scaling and buckets depend on this choice of rows, so it must not change.
    """
    blocks = np.flatnonzero(rows.counts)
    blocks = blocks[:: -(-len(blocks) // _SAMPLE_BLOCKS)]
    most = _SAMPLE_BLOCKS * _SAMPLE_ROWS_PER_BLOCK // len(blocks)
    table = pa.Table.from_batches(
        batch.select(rows.shards.schema.dense).take(picks[:most])
        for batch, picks in rows.selection.read(rows.shards, blocks)
    )
    return np.array([column.to_numpy() for column in table.columns], np.float32)


def fit_dense(sample: np.ndarray, config: FeaturesConfig) -> dict[str, np.ndarray]:
    """``sample`` is [dense features, rows]. A value above a boundary lies in the next bucket."""
    buckets = config.number_buckets
    edges = _quantiles if config.bucket_edges == "quantiles" else _log_squared
    mean, scale = np.zeros(len(sample), np.float32), np.ones(len(sample), np.float32)
    boundaries = np.full((len(sample), max(buckets - 1, 1)), np.inf, np.float32)
    for column, values in enumerate(sample):
        values = np.sort(values[~np.isnan(values)]).astype(np.float64)
        if not len(values):
            continue
        logs = np.sign(values) * np.log1p(np.abs(values))
        mean[column] = logs.mean()
        scale[column] = 1 / logs.std() if logs.std() > 1e-6 else 1
        if buckets:
            cuts = edges(values, buckets)
            cuts = cuts[cuts < values[-1]]  # A bucket above every value would stay untrained.
            boundaries[column, : len(cuts)] = cuts
    return {"mean": mean, "scale": scale} | ({"boundaries": boundaries} if buckets else {})


def _quantiles(values: np.ndarray, buckets: int) -> np.ndarray:
    return np.unique(values[np.arange(1, buckets) * len(values) // buckets])


def _log_squared(values: np.ndarray, buckets: int) -> np.ndarray:
    """The upper ends of the buckets that hold a value. Those beyond the limit become one."""
    levels = np.unique(np.floor(np.log(values[values > 2]) ** 2))
    ends = [np.unique(np.ceil(values[values <= 2])), np.exp(np.sqrt(levels + 1))]
    return np.concatenate(ends)[: buckets - 1]
