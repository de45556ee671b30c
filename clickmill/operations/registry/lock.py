"""A distributed lock on a registered model, under which its versions and aliases change.

MLflow has neither locks nor conditional writes, and EDIT rights allow little but tags. So this is
Lamport's bakery algorithm on the model's tags: each contender writes only its own, and waits for
those with a lower ticket. Any contender may evict one whose heartbeat has stopped.
"""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from mlflow import MlflowClient, MlflowException

from clickmill.core.errors import ClickmillError
from clickmill.operations.registry.client import ignoring

#: A contender without a heartbeat for this long has died.
LOCK_SECONDS = 30
_POLL_SECONDS = 0.2
#: Written once, so that a late heartbeat cannot bring back an evicted contender.
_CONTENDER = "clickmill.lock."
#: Holds "NUMBER HEARTBEAT". A contender without this tag is still choosing its number.
_TICKET = "clickmill.ticket."


class LockLost(ClickmillError):
    """The holder missed its heartbeats and was evicted, so what it decided may be stale."""


@contextmanager
def locked(client: MlflowClient, name: str) -> Iterator["Lock"]:
    """Hold the lock on a registered model, which is created if need be."""
    lock, done = Lock(client, name), threading.Event()

    def beat() -> None:
        with suppress(LockLost):
            while not done.wait(LOCK_SECONDS / 6):
                with suppress(MlflowException):
                    lock.renew()

    heart = threading.Thread(target=beat, daemon=True)
    try:
        lock.acquire()
        heart.start()
        yield lock
    finally:
        done.set()
        if heart.ident:
            heart.join()
        with suppress(MlflowException):  # If MLflow is down, the lock lapses by itself.
            lock.release()


@dataclass
class Lock:
    """One contender for a model's lock. Use it through ``locked``."""

    client: MlflowClient
    #: The name of the registered model.
    name: str
    owner: str = field(default_factory=lambda: uuid.uuid4().hex)
    _ticket: int = field(default=0, init=False)

    def acquire(self) -> None:
        self._create_model()
        # Count polls, not seconds: a waiter that was suspended has not seen a heartbeat stop.
        looks: Counter[tuple[str, str]] = Counter()
        while True:
            if self.owner not in (others := self._contenders()):
                self._queue_up()
                continue
            ours = (self._ticket, self.owner)
            ahead = [(o, ticket) for o, ticket in others.items() if (_number(ticket), o) < ours]
            if not ahead:
                return
            looks.update(ahead)
            for owner, ticket in ahead:
                if looks[owner, ticket] * _POLL_SECONDS > LOCK_SECONDS:
                    self._evict(owner)
            time.sleep(_POLL_SECONDS)
            self._beat()

    def renew(self) -> None:
        """Send a heartbeat, or raise ``LockLost``. Call it between deciding and writing."""
        self._beat()
        if self.owner not in self._contenders():
            raise LockLost(
                f"This process was silent for over {LOCK_SECONDS} s, and another took its lock on "
                f"{self.name} in MLflow. See what `clickmill runs` says now, then try again."
            )

    def release(self) -> None:
        self._evict(self.owner)

    def _create_model(self) -> None:
        with ignoring("DOES_NOT_EXIST"):
            self.client.get_registered_model(self.name)
            return
        with ignoring("ALREADY_EXISTS"):
            self.client.create_registered_model(self.name)

    def _queue_up(self) -> None:
        if self._ticket:  # It was evicted while it waited.
            self.release()
            self.owner = uuid.uuid4().hex
        self.client.set_registered_model_tag(self.name, _CONTENDER + self.owner, "1")
        self._ticket = 1 + max(map(_number, self._contenders().values()), default=0)
        self._beat()

    def _beat(self) -> None:
        ticket = f"{self._ticket} {uuid.uuid4().hex}"
        self.client.set_registered_model_tag(self.name, _TICKET + self.owner, ticket)

    def _contenders(self) -> dict[str, str]:
        """Each contender's ticket, by owner."""
        tags = self.client.get_registered_model(self.name).tags
        owners = (key.removeprefix(_CONTENDER) for key in tags if key.startswith(_CONTENDER))
        return {owner: tags.get(_TICKET + owner, "0") for owner in owners}

    def _evict(self, owner: str) -> None:
        for tag in (_CONTENDER, _TICKET):
            self.client.delete_registered_model_tag(self.name, tag + owner)


def _number(ticket: str) -> int:
    return int(ticket.partition(" ")[0])
