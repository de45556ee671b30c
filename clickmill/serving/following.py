"""Follows a model alias: loads the version that it names, and swaps in each new one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from clickmill.core.errors import ClickmillError, DamagedError, UserError
from clickmill.scorer.conversion import BadInput
from clickmill.scorer.lookups import GivenRows
from clickmill.scorer.names import Names
from clickmill.scorer.scorer import Scorer
from clickmill.scorer.skew import RunningCounts
from clickmill.serving.loading import check_examples, open_export

POLL_SECONDS = 2.0
#: A version that could not be opened is fetched again after this time.
RETRY_SECONDS = 60.0
#: A column counts as sent by callers once every request has had it for this time.
COLUMN_SECONDS = 60.0
#: A poll that has taken longer than this is reported as a problem.
SLOW_POLL_SECONDS = 5.0
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    """The model version that a URI resolves to. A folder or a run has no number."""

    number: int | None = None
    run_id: str | None = None


class ModelSource(Protocol):
    """Where a server's model comes from. Failures are ``ClickmillError``."""

    def wanted(self) -> Version:
        """The version that the model's URI resolves to at present."""

    def rollback_reason(self, version: Version) -> str | None:
        """Why the version was rolled back, or None if it was not. Call ``wanted`` first."""

    def last_served(self) -> Version | None:
        """The version of which a copy was kept."""

    def copy_of(self, version: Version) -> AbstractContextManager[str]:
        """A local copy of the version's export. It counts as served unless the block raises."""


@dataclass(frozen=True)
class Served:
    """The loaded model. A request reads it once, so its scores and its version always match."""

    version: Version
    scorer: Scorer
    tally: RunningCounts


class _NeedsColumns(ClickmillError):
    """A new version requires columns that callers do not send."""

    def __init__(self, columns: set[str]) -> None:
        super().__init__(
            f"it needs {', '.join(sorted(columns))}, which callers have not been sending. It is "
            f"swapped in once they have for {COLUMN_SECONDS:.0f} s, or when the server restarts."
        )
        self.columns = columns


class _RefusesValues(ClickmillError):
    """A new version rejects this worker's last request. Another worker may be serving its copy."""


class SentColumns:
    """The columns that all recent requests had."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        self._lock = threading.Lock()

    def add(self, names: Collection[str]) -> None:
        with self._lock:
            if self._since.keys() != names:
                # The very first request's columns count at once: no request has lacked them.
                now = time.monotonic() if self._since else -math.inf
                self._since = {name: self._since.get(name, now) for name in names}

    def lacking(self, names: set[str]) -> set[str]:
        """The names that some request of the last ``COLUMN_SECONDS`` did not have."""
        settled = time.monotonic() - COLUMN_SECONDS
        with self._lock:
            sent = [name for name, since in self._since.items() if since <= settled]
        return names - Names.of(names).find(sent).keys()


class Follower:
    """Holds the version that a source wants served, or else the last one that could be.

    With ``resume`` it takes another worker's place: it starts from the version that was last
    served, and a newer one must pass the checks of a swap.
    """

    def __init__(
        self, source: ModelSource, threads: int | None = None, resume: bool = False
    ) -> None:
        self._source, self._threads = source, threads
        self.sent = SentColumns()
        #: Reads the latest request that was scored. A new version must be able to read it too.
        self.last_request: Callable[[Scorer], object] | None = None
        #: When the last attempt at a swap ended. During one, it is infinite.
        self.idle_since = 0.0
        self._problem: str | None = None
        self._rollback: tuple[Version, str] | None = None
        self._polling, self._polling_since = threading.Lock(), math.inf
        #: The version that was last refused, when to try it again, and the columns that it needs.
        self._refused: tuple[Version, float, set[str]] | None = None
        if not (resume and self._resume()):
            self._start()

    @property
    def problem(self) -> str | None:
        """Why ``served`` may not be the version to serve."""
        problem = self._problem
        if not problem and time.monotonic() - self._polling_since > SLOW_POLL_SECONDS:
            is_swapping = self.idle_since == math.inf
            problem = "A new version is loading." if is_swapping else "MLflow is slow to answer."
        return " ".join(filter(None, (self.rolled_back, problem))) or None

    @problem.setter
    def problem(self, problem: str | None) -> None:
        self._problem = problem

    @property
    def rolled_back(self) -> str | None:
        """A sentence that says so, if the served version was rolled back."""
        version, sentence = self._rollback or (None, None)
        return sentence if version == self.served.version else None

    def log_problem(self) -> None:
        if problem := self.problem:
            _logger.warning("Still serving version %s. %s", self.served.version.number, problem)

    def poll(self) -> None:
        """Swap in the version that the source names now, if it can be served."""
        with self._polling:
            before, self._polling_since = (self._problem, self.rolled_back), time.monotonic()
            try:
                self._follow()
                self._look_for_rollback()
            finally:
                self._polling_since = math.inf
            if (self._problem, self.rolled_back) != before:
                self.log_problem()

    def _start(self) -> None:
        try:
            self.served = self._open(self._source.wanted(), None)
        except ClickmillError as error:
            if (kept := self._source.last_served()) is None:
                raise
            try:
                self.served = self._open(kept, None)
            except ClickmillError:
                raise error from None
            self._problem = f"Started from the cached copy: {error}"
        self._look_for_rollback()

    def _resume(self) -> bool:
        if (kept := self._source.last_served()) is None:
            return False
        try:
            self.served = self._open(kept, None)
        except ClickmillError:
            return False
        # Requests are waiting, so an MLflow that hangs must not hold the worker back.
        self._problem = "The worker has just started, and MLflow has not answered yet."
        (first := threading.Thread(target=self.poll, name="first poll", daemon=True)).start()
        first.join(POLL_SECONDS)
        return True

    def _look_for_rollback(self) -> None:
        version = self.served.version
        try:
            reason = self._source.rollback_reason(version)
        except ClickmillError as error:
            self._problem = self._problem or f"Cannot look for a rollback: {error}"
            return
        sentence = f"Version {version.number} was rolled back ({reason})."
        self._rollback = None if reason is None else (version, sentence)

    def _follow(self) -> None:
        try:
            wanted = self._source.wanted()
        except ClickmillError as error:
            self._refused = None
            self._problem = f"Cannot look for a new version: {error}"
            return
        if wanted == self.served.version:
            self._problem = self._refused = None
        elif self._is_worth_a_try(wanted):
            self.idle_since = math.inf
            self._refused = wanted, time.monotonic() + RETRY_SECONDS, set()
            try:
                self.served = self._open(wanted, self.served.scorer)
            except ClickmillError as error:
                lacking = error.columns if isinstance(error, _NeedsColumns) else set()
                is_lasting = isinstance(error, DamagedError | UserError | _RefusesValues)
                wait = RETRY_SECONDS if is_lasting else 0
                self._refused = wanted, time.monotonic() + wait, lacking
                self._problem = f"Version {wanted.number} is not served: {error}"
            else:
                self._problem = self._refused = None
                _logger.info("Now serving version %s.", wanted.number)
            finally:
                self.idle_since = time.monotonic()

    def _is_worth_a_try(self, wanted: Version) -> bool:
        if self._refused is None:
            return True
        version, due, lacking = self._refused
        return version != wanted or (time.monotonic() >= due and not self.sent.lacking(lacking))

    def _open(self, version: Version, current: Scorer | None) -> Served:
        with self._source.copy_of(version) as folder:
            scorer = open_export(folder, threads=self._threads)
            new = self._needs(scorer) - self._needs(current) if current else set()
            if lacking := self.sent.lacking(new):
                raise _NeedsColumns(lacking)
            examples = check_examples(scorer, folder)
            try:
                if request := self.last_request:
                    request(scorer)
            except BadInput:  # Its message would quote a caller's value.
                raise _RefusesValues("it refuses values that callers are sending.") from None
            # Warm up: runtimes compile and allocate during their first calls of each shape.
            for rows in (examples[:1], examples[:1] * 200, examples * 50) * 2:
                scorer.tallied(scorer.tally(), GivenRows(*scorer.arrays(rows)))
        return Served(version, scorer, scorer.tally())

    def _needs(self, scorer: Scorer) -> set[str]:
        """The columns that a model needs of today's callers, who may send some stored ones."""
        return {*scorer.columns_needed(self.sent.lacking({*scorer.stored_columns}))}
