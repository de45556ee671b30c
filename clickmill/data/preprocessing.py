"""The preprocess stage: parse the files, join the side tables, and add features of the past."""

from clickmill.core.events import Events
from clickmill.data.histories.deriving import with_past
from clickmill.data.histories.event_log import span_of
from clickmill.data.histories.newest import newest_past
from clickmill.data.joins.joining import joined_rows
from clickmill.data.joins.lookup import Lookup
from clickmill.data.joins.newest import newest_side_rows
from clickmill.data.shards.days import now_of
from clickmill.formats.manifests import PreprocessManifest
from clickmill.schema.columns import Schema
from clickmill.storage.store import Spec


def run(spec: Spec, events: Events) -> PreprocessManifest:
    """List shards with the recipe's columns. Only what the store lacks is made."""
    return rows_with(spec, spec.recipe.columns, events)


def rows_with(spec: Spec, schema: Schema, events: Events) -> PreprocessManifest:
    """As ``run``, with the columns of any schema."""
    joined = joined_rows(spec, schema, events)
    return with_past(spec, joined, events) if schema.past else joined


def newest_lookups(spec: Spec) -> list[Lookup]:
    """What a model needs to score the events that follow the run's rows, given only their keys.

    ``spec`` is that of a later stage, which reads the preprocess output.
    """
    schema, config = spec.manifests.preprocess.schema, spec.recipe.data
    if not (schema.joined or schema.past):
        return []
    now = now_of(config)
    lookups = newest_side_rows(spec, now)
    if schema.past:
        # The events of data.val_paths and data.test_paths have happened too.
        newest = max(span_of(shard)[1] for shard in spec.manifests.preprocess.shards)
        lookups += newest_past(spec, now if config.as_of else newest + 1)
    return lookups
