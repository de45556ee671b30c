"""Each id's newest histories and click rate, for an export to carry."""

import tempfile
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from clickmill.data.histories.earlier import Earlier, Moment
from clickmill.data.histories.event_log import EventLog
from clickmill.data.histories.partitions import local_threads, partitioned
from clickmill.data.histories.summaries import newest_summary
from clickmill.data.joins.engine import connected
from clickmill.data.joins.lookup import Lookup
from clickmill.storage.store import Spec, Store


def newest_past(spec: Spec, until: int) -> list[Lookup]:
    """Each id's histories and click rate, from the events before a time less the label delay.

    Fresh features reach up to the time itself.
    """
    log = EventLog.load(spec.inputs["preprocess"])
    return [
        Lookup(
            name=f"past({grouping.name})",
            keys=(grouping.name,),
            columns=(*grouping.columns.names,),
            batches=partial(_batches, Store(spec.store), log, number, until),
            unmatched=grouping.unmatched(),
            until=until if grouping.is_fresh else until - log.cuts.delay,
        )
        for number, grouping in enumerate(log.groupings)
    ]


def _batches(store: Store, log: EventLog, number: int, until: int) -> Iterator[pa.RecordBatch]:
    grouping, cut = log.groupings[number], until - log.cuts.delay
    end = until if grouping.is_fresh else cut
    moment = Moment(cut, end)
    is_category = grouping.name in log.rows.schema.sparse
    key_type = grouping.id_type if is_category else "int64"
    with tempfile.TemporaryDirectory(prefix="clickmill-") as scratch, connected() as engine:
        with local_threads() as pool:
            parts = partitioned(log, newest_summary(store, log, cut), end, {}, scratch, pool)
        for partition in range(parts.count):
            totals = Earlier.of(engine, parts, number, partition, moment).totals_at(moment)
            if len(totals):
                features = grouping.features(totals)
                yield features.add_column(0, grouping.name, totals["key"].cast(key_type))
