"""Each id's newest histories and click rate, for an export to carry."""

import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from clickmill.data.histories.event_log import EventLog
from clickmill.data.histories.partitions import local_threads, partitioned
from clickmill.data.histories.summaries import newest_summary
from clickmill.data.histories.windows import Asked, Seen, every_key
from clickmill.data.joins.engine import connected
from clickmill.data.joins.lookup import Lookup
from clickmill.storage.store import Spec, Store


def newest_past(spec: Spec, until: int) -> list[Lookup]:
    """Each id's histories and click rate, from the events before a time less the label delay.

    A fresh history reaches up to the time itself.
    """
    log = EventLog.load(spec.inputs["preprocess"])
    return [
        Lookup(
            name=f"past({grouping.name})",
            keys=(grouping.name,),
            columns=(*grouping.columns.names,),
            batches=partial(_batches, Store(spec.store), log, number, until),
            unmatched=grouping.unmatched(),
            until=until if any(h.fresh for h in grouping.histories) else until - log.cuts.delay,
        )
        for number, grouping in enumerate(log.groupings)
    ]


def _batches(store: Store, log: EventLog, number: int, until: int) -> Iterator[pa.RecordBatch]:
    grouping, cut = log.groupings[number], until - log.cuts.delay
    end = until if any(history.fresh for history in grouping.histories) else cut
    is_category = grouping.name in log.rows.schema.sparse
    key_type = np.dtype(grouping.id_type if is_category else np.int64)
    with tempfile.TemporaryDirectory(prefix="clickmill-") as scratch, connected() as engine:
        with local_threads() as pool:
            parts = partitioned(log, newest_summary(store, log, cut), end, {}, scratch, pool)
        for partition in range(parts.count):
            events, earlier = parts.events(number, partition), parts.earlier(number, partition)
            if len(keys := every_key(earlier, events, end)):
                seen = Seen.of(engine, grouping, earlier, events, Asked.at(keys, cut, until))
                features = grouping.features(seen.totals(slice(None)))
                yield features.add_column(0, grouping.name, pa.array(keys.astype(key_type)))
