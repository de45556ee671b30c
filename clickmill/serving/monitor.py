"""The server's Prometheus metrics."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

from clickmill.scorer.lookups import LookupCounts, LookupEntry
from clickmill.scorer.skew import RunningCounts
from clickmill.serving.following import Follower, Served

_PREFIX = "clickmill"
_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)
_SCORES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_SCORES_PER_REQUEST = 8
#: The denominator of each share.
_SHARES = {"missing": "rows", "unknown": "ids"}


class Monitor:
    """Counts a worker's requests, scores and inputs, shared in ``PROMETHEUS_MULTIPROC_DIR``."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace=_PREFIX, registry=registry)
        gauge = partial(Gauge, namespace=_PREFIX, registry=registry, multiprocess_mode="liveall")

        def histogram(name: str, text: str, label: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, [label], _PREFIX, registry=registry, buckets=buckets)

        self._requests = counter("requests", "Answers, errors among them.", ["route", "status"])
        self._seconds = histogram("request_seconds", "Time to an answer.", "route", _SECONDS)
        self._rows = counter("rows", "Rows that were scored.", ["version"])
        self._scores = histogram("score", "Up to 8 scores of each request.", "label", _SCORES)
        self._version = gauge("model_version", "The version that is served; 0 if it has none.")
        self._stale = gauge("model_stale", "1 while the alias cannot be followed.")
        self._rolled_back = gauge("model_rolled_back", "1 if the served version was rolled back.")
        about = "Sampled rows, those missing, ids, and those unknown."
        self._counts = counter("column_values", about, ["column", "kind"])
        self._shares = {}
        for kind in _SHARES:
            about = f"Share of {kind} values: in this version's requests, and on validation rows."
            self._shares[kind] = gauge(f"{kind}_share", about, ["column", "source"])
        about = "Geometric mean of a dense feature's non-zero sizes, by source as the shares are."
        self._sizes = gauge("typical_size", about, ["column", "source"])
        self._sized: set[str] = set()
        self._lookups = counter("lookups", "Rows that took stored values.", ["table"])
        self._misses = counter("lookup_misses", "Those whose key the table lacks.", ["table"])
        about = "Rows that did not send a fresh feature, and got the stored one."
        self._fallbacks = counter("history_fallbacks", about, ["column"])
        about = "Time since the moment up to which a table holds events."
        self._ages = gauge("lookup_age_seconds", about, ["table"])
        self._aged: set[str] = set()
        self._lock = threading.Lock()
        self._counted: tuple[object, dict[str, dict[str, int]]] = None, {}

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def scored(self, served: Served, scores: Mapping[str, np.ndarray]) -> None:
        for label, values in scores.items():
            histogram = self._scores.labels(label)
            for value in values[:: len(values) // _SCORES_PER_REQUEST + 1].tolist():
                histogram.observe(value)
        self._rows.labels(served.version.number or 0).inc(len(values))

    def looked_up(self, counts: LookupCounts) -> None:
        for table, rows in counts.rows.items():
            self._lookups.labels(table).inc(rows)
            if misses := counts.misses[table]:
                self._misses.labels(table).inc(misses)
        for column, rows in counts.fallbacks.items():
            self._fallbacks.labels(column).inc(rows)

    def refresh(self, follower: Follower) -> None:
        """Update the version and column metrics, which cost too much to update per request."""
        with self._lock:
            served = follower.served
            self._version.set(served.version.number or 0)
            self._stale.set(follower.problem is not None)
            self._rolled_back.set(follower.rolled_back is not None)
            totals, (tally, before) = served.tally.totals(), self._counted
            if tally is not served.tally:
                for column in before:
                    self._publish_shares(column, {}, {})
                before = {}
            for column, counts in totals.items():
                for kind, count in counts.items():
                    earlier = before.get(column, {}).get(kind, 0)
                    self._counts.labels(column, kind).inc(count - earlier)
                self._publish_shares(column, counts, served.tally.validation.get(column, {}))
            self._counted = served.tally, totals
            self._publish_sizes(served.tally)
            self._publish_tables(served.scorer.lookups.entries)

    def text(self) -> bytes:
        """The metrics of all workers."""
        if not (folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
            return generate_latest(self._registry)
        for file in Path(folder).glob("*.db"):
            # A dead worker's counts stay, unless it was killed just as it made their file.
            is_dead = not psutil.pid_exists(int(file.stem.rpartition("_")[2]))
            with suppress(FileNotFoundError):  # Another worker has removed it.
                if is_dead and (file.name.startswith("gauge_") or not file.stat().st_size):
                    file.unlink()
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())
        return generate_latest(registry)

    def _publish_tables(self, tables: Sequence[LookupEntry]) -> None:
        for table in tables:  # A rate needs the counter's zero before its first rise.
            self._lookups.labels(table.name)
            self._misses.labels(table.name)
            for column in table.fresh:
                self._fallbacks.labels(column)
        ages = {t.name: time.time() - t.until / 1e6 for t in tables if t.until is not None}
        self._aged |= ages.keys()  # An earlier version's tables lose their values.
        for name in self._aged:
            self._ages.labels(name).set(ages.get(name, np.nan))

    def _publish_sizes(self, tally: RunningCounts) -> None:
        live = tally.magnitudes()
        self._sized |= live.keys()  # An earlier version's columns lose their values.
        for column in self._sized:
            recorded = tally.validation.get(column, {}).get("magnitude")
            for source, found in (("requests", live.get(column)), ("validation", recorded)):
                self._sizes.labels(column, source).set(found["typical"] if found else np.nan)

    def _publish_shares(
        self, column: str, counts: Mapping[str, int], validation: Mapping[str, float | None]
    ) -> None:
        for kind, whole in _SHARES.items():
            if kind in counts or not counts:
                live = counts[kind] / counts[whole] if counts.get(whole) else None
                for source, share in (("requests", live), ("validation", validation.get(kind))):
                    gauge = self._shares[kind].labels(column, source)
                    gauge.set(np.nan if share is None else share)
