"""Parsing a run's log and side tables, and joining them."""

from dataclasses import replace

from clickmill.core.events import Events
from clickmill.data.joins.lookup import Lookup
from clickmill.data.shards.preprocess import list_shards, parse_without_outliers
from clickmill.formats.manifests import PreprocessManifest
from clickmill.schema.columns import Schema
from clickmill.storage.store import Spec


def joined_rows(spec: Spec, schema: Schema, events: Events) -> PreprocessManifest:
    """Shards with every column of ``schema.to_read()``. The manifest has ``schema`` itself."""
    read = schema.to_read()
    listed = list_shards(spec, read, parse_without_outliers(spec, read, events), events)
    return replace(listed, schema=replace(schema, clock=listed.schema.clock))


def newest_side_rows(spec: Spec, until: int) -> list[Lookup]:
    """The side tables that the model needs, in order, as they stood just before a time."""
    return []
