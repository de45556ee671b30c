"""Adding histories and click rates to a run's rows.

Each file's features are a store output, keyed by the files whose events its rows can see. All the
files that lack theirs are computed in one pass, from a summary and the events that follow it.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from clickmill import storage
from clickmill.core.events import Events
from clickmill.data.histories import summaries
from clickmill.data.histories.event_log import EventLog, FileEvents, by_file
from clickmill.data.histories.partitions import partitioned, pool_of_workers
from clickmill.data.histories.rows import PassPlan, Pieces, compute, write_features
from clickmill.data.shards.blocks import Shards
from clickmill.formats.manifests import PreprocessManifest, Shard
from clickmill.storage.store import Output, Spec, Store

KIND = "past"
_FILES_AT_ONCE = 16


def with_past(spec: Spec, joined: PreprocessManifest, events: Events) -> PreprocessManifest:
    """The manifest with the features of its schema's ``past`` added to each shard."""
    log = EventLog.of(spec.folder, joined)
    log.save()
    _note_empty_histories(log, events)
    storage.remove(spec.path(KIND))  # The scratch files of an attempt that was killed.
    used = {file.digest for file in joined.files if file.role != "past"}
    files = [file for file in log.files if file.digest in used]
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        found = pool.map(lambda file: _finished(spec, KIND, log.key_of(file)), files)
        outputs = {file.digest: each for file, each in zip(files, found, strict=True) if each}
    pending = [file for file in files if file.digest not in outputs]
    coming, start = log.next_cut(), None
    summary = _finished(spec, summaries.KIND, summaries.summary_key(log, coming))
    cuts = [log.cuts.at(file.first) for file in pending] + ([] if summary else [coming])
    if cuts and spec.redo is None:
        start = summaries.newest_summary(Store(spec.store), log, min(cuts))
    renews = not summary and (start is None or start.is_due(log))
    if pending or renews:
        with _Pass.begun(spec, log, pending, start, events, coming if renews else 0) as work:
            summary = work.compute(coming if renews else None) or summary
            outputs |= work.publish()
    return _listed(spec, joined, outputs, [summary, start.output if start else None])


@dataclass(frozen=True)
class _Pass:
    """One pass over the events, which makes the outputs of the pending files."""

    spec: Spec
    log: EventLog
    pending: Sequence[FileEvents]
    pieces: Pieces
    job: PassPlan
    pool: Executor
    events: Events

    @classmethod
    @contextmanager
    def begun(
        cls,
        spec: Spec,
        log: EventLog,
        pending: Sequence[FileEvents],
        start: summaries.Summary | None,
        events: Events,
        until: int,
    ) -> Iterator[Self]:
        """Partition the events that the pending rows see, and any others before ``until``."""
        digests, scratch = {file.digest for file in pending}, spec.path(KIND)
        pieces = Pieces.of([s for s in log.rows.shards if s.digest in digests], log.groupings)
        until = max([until, *map(log.reach, pending)])
        try:
            with pool_of_workers() as pool:
                parts = partitioned(log, start, until, pieces.first_rows, scratch, pool)
                yield cls(
                    spec, log, pending, pieces, PassPlan(parts, pieces.edges, scratch), pool, events
                )
        finally:
            storage.remove(scratch)

    def compute(self, until: int | None) -> Output | None:
        """Compute the pending rows' features. Given an instant, also store its summary."""
        if until is None:
            self._run(self.job)
            return None
        made: list[summaries.SummaryFile] = []

        def build(folder: str) -> dict[str, Any]:
            made.extend(self._run(replace(self.job, summary=(until, folder))))
            return summaries.summary_manifest(until, self.job.events.count, made)

        key = summaries.summary_key(self.log, until)
        summary = Store(self.spec.store).produce(summaries.KIND, key, build, self.spec.redo)
        if not made:  # Another run has made the summary meanwhile.
            self._run(self.job)
        return summary

    def publish(self) -> dict[str, Output]:
        """Store each pending file's features. The outputs are by the files' digests."""
        shards, store, outputs = by_file([*self.pieces.of_shard]), Store(self.spec.store), {}

        def produce(file: FileEvents) -> Output:
            build = partial(self._write, shards[file.digest])
            return store.produce(KIND, self.log.key_of(file), build, self.spec.redo)

        writers, done = ThreadPoolExecutor(_FILES_AT_ONCE), 0
        try:
            for file, output in zip(self.pending, writers.map(produce, self.pending), strict=True):
                outputs[file.digest] = output
                done += sum(shard.rows for shard in shards[file.digest])
                self.events.progress("write histories", done, int(self.pieces.edges[-1]))
        finally:
            writers.shutdown(wait=False, cancel_futures=True)
        return outputs

    def _run(self, job: PassPlan) -> list[summaries.SummaryFile]:
        made, tasks, parts = [], job.events.tasks(), job.events
        for task, files in zip(tasks, self.pool.map(partial(compute, job), tasks), strict=True):
            made += files
            self.events.progress("histories", parts.rows * task.stop // parts.count, parts.rows)
        return made

    def _write(self, shards: Sequence[Shard], folder: str) -> dict[str, Any]:
        pieces = [self.pieces.of_shard[shard] for shard in shards]
        locations = [storage.join(folder, _name(shard)) for shard in shards]
        for _ in self.pool.map(partial(write_features, self.job), pieces, locations):
            pass
        return {"rows": sum(shard.rows for shard in shards)}


def _note_empty_histories(log: EventLog, events: Events) -> None:
    """Note each history of which no event is an entry. Reading ends with the first entries."""
    shards = Shards.listed(log.folder, log.rows)
    for grouping in log.groupings:
        empty, names = dict(enumerate(grouping.histories)), sorted({*grouping.reads.values()})
        for block in shards.walk(reversed(range(len(shards) if empty else 0)), all_columns=False):
            found = grouping.events(shards.columns(block, names))
            has_key = found["key"] >= 0
            empty = {n: h for n, h in empty.items() if (found[f"ids_{n}"][has_key] < 0).all()}
            if not empty:
                break
        for history in empty.values():
            tests = " and ".join(map(str, history.where))
            needs = f"{history.by} and {history.of}" + (f" with {tests}" if tests else "")
            events.note(
                "columns",
                f"The history {history.name} is always empty: no event has {needs}. Check "
                f"features.histories.{history.name} against the values as they are written.",
            )


def _finished(spec: Spec, kind: str, key: str) -> Output | None:
    output = Store(spec.store).find(kind, key)
    return output if output and (spec.redo is None or spec.redo == output.header.redo) else None


def _name(shard: Shard) -> str:
    return f"from-{shard.position}.arrow"


def _listed(
    spec: Spec,
    joined: PreprocessManifest,
    outputs: Mapping[str, Output],
    kept: Sequence[Output | None],
) -> PreprocessManifest:
    """The manifest with the added shards, and without the files that are only the past."""
    folders = {digest: storage.relative(each.path, spec.folder) for digest, each in outputs.items()}
    shards = [
        replace(shard, added=(*shard.added, f"{folders[shard.digest]}/{_name(shard)}"))
        for shard in joined.shards
        if shard.digest in outputs
    ]
    files = [file for file in joined.files if file.digest in outputs]
    more = {
        KIND: [output.id for output in outputs.values()],
        summaries.KIND: [output.id for output in kept if output],
        "parse": [file.output for file in joined.files if file.digest not in outputs],
    }
    uses = {kind: sorted({*joined.uses.get(kind, ()), *ids}) for kind, ids in more.items() if ids}
    rows, clicks = sum(file.rows for file in files), sum(file.clicks for file in files)
    listed = replace(joined, rows=rows, clicks=clicks, files=files, shards=shards)
    return replace(listed, uses=joined.uses | uses)
