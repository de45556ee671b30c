"""Model versions, and the lock under which a name's versions and aliases change."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry import ModelVersion

from clickmill.core.errors import ClickmillError, UserError
from clickmill.registry.client import FORMAT, FORMAT_VERSION, equals, every, ignoring, tag_equals

EXPORT = "clickmill.export_id"
REGISTERED_BY = "clickmill.registered_by"
DATA_TIME = "clickmill.data_time"
DECISION = "clickmill.decision"
ROLLED_BACK = "clickmill.rolled_back"
FREED = "clickmill.freed"
#: A holder without a heartbeat for this long has died.
LOCK_SECONDS = 30
_POLL_SECONDS = 0.2
_HEARTBEAT = "clickmill.heartbeat"


def list_versions(client: MlflowClient, name: str, *filters: str) -> list[ModelVersion]:
    """A model's versions, oldest first."""
    found = every(client.search_model_versions, " and ".join([equals("name", name), *filters]))
    return sorted(found, key=lambda version: int(version.version))


def get_version(client: MlflowClient, name: str, number: int) -> ModelVersion:
    """Raises ``UserError`` if there is none of that number."""
    with ignoring("DOES_NOT_EXIST"):
        return client.get_model_version(name, str(number))
    raise UserError(f"There is no version {number} of {name}. `clickmill runs` lists them.")


def aliases(client: MlflowClient, name: str) -> dict[str, int]:
    """The version that each alias of a model names now."""
    with ignoring("DOES_NOT_EXIST"):
        return {a: int(v) for a, v in client.get_registered_model(name).aliases.items()}
    return {}


def register(
    client: MlflowClient, name: str, export_id: str, held_by: str, data_time: float, run_id: str
) -> ModelVersion:
    """The version of this export, created unless it exists."""
    with locked(client, name) as lock:
        for version in list_versions(client, name, tag_equals(EXPORT, export_id)):
            if FREED not in version.tags and version.run_id == held_by:
                return version
        with ignoring("ALREADY_EXISTS"):
            client.create_registered_model(name)
        tags = {
            FORMAT: str(FORMAT_VERSION),
            EXPORT: export_id,
            DATA_TIME: repr(data_time),
            REGISTERED_BY: run_id,
        }
        lock.renew()
        return client.create_model_version(name, f"runs:/{held_by}/export", held_by, tags)


@contextmanager
def locked(client: MlflowClient, name: str) -> Iterator["Lock"]:
    """Hold a name alone, among all machines that use this registry."""
    lock, done = Lock(client, name), threading.Event()

    def beat() -> None:
        with suppress(LockLost):
            while not done.wait(LOCK_SECONDS / 6):
                with suppress(MlflowException):
                    lock.renew()

    lock.acquire()
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield lock
    finally:
        done.set()
        heart.join()
        with suppress(MlflowException):  # If MLflow is away, the lock lapses by itself.
            lock.release()


class LockLost(ClickmillError):
    """Others took a silent holder for dead. What it decided under the lock may be stale."""


@dataclass(frozen=True)
class Lock:
    """MLflow has no locks, but model names are unique: this is an empty model that comes and goes.

    Its description names its owner. MLflow has no conditional delete either, so the model is
    renamed to a name made of its owner's. Only the first such rename can succeed, so a late one
    cannot hit a successor's lock. For that, a dead holder's model stays under its new name.
    """

    client: MlflowClient
    #: Of the registered model that it guards.
    name: str
    owner: str = field(default_factory=lambda: uuid.uuid4().hex)

    def acquire(self) -> None:
        seen, unchanged = None, 0
        while True:
            # After a clash MLflow looks the model up, and its holder may have let go by then.
            try:
                with ignoring("ALREADY_EXISTS"):
                    self.client.create_registered_model(self._model, {_HEARTBEAT: ""}, self.owner)
            except MlflowException as error:
                if self._model not in error.message or error.get_http_status_code() != 404:
                    raise
            owner, _ = state = self._look()
            if owner == self.owner:
                return
            # Looks are counted, not seconds: a waiter that was suspended has watched nothing.
            seen, unchanged = state, unchanged + 1 if state == seen else 0
            if owner and unchanged * _POLL_SECONDS > LOCK_SECONDS:
                self._set_aside(owner)
            time.sleep(_POLL_SECONDS)

    def renew(self) -> None:
        """Send a heartbeat, or raise ``LockLost``. Call it between deciding and writing."""
        with ignoring("DOES_NOT_EXIST"):
            self.client.set_registered_model_tag(self._model, _HEARTBEAT, uuid.uuid4().hex)
        if self._look()[0] != self.owner:
            raise LockLost(
                f"This process was silent for over {LOCK_SECONDS} s, and another took its lock on "
                f"{self.name} in MLflow. See what `clickmill runs` says now, then try again."
            )

    def release(self) -> None:
        if self._look()[0] == self.owner and (aside := self._set_aside(self.owner)):
            self.client.delete_registered_model(aside)

    @property
    def _model(self) -> str:
        return f"{self.name} (clickmill lock)"

    def _look(self) -> tuple[str | None, str | None]:
        """The owner and its last heartbeat. Release 0.1.0 wrote neither."""
        with ignoring("DOES_NOT_EXIST"):
            model = self.client.get_registered_model(self._model)
            return model.description or str(model.creation_timestamp), model.tags.get(_HEARTBEAT)
        return None, None

    def _set_aside(self, owner: str) -> str | None:
        """End this owner's lock. Returns its new name, or None if another process was first."""
        aside = f"{self.name} (ended clickmill lock {owner})"
        try:
            self.client.rename_registered_model(self._model, aside)
        except MlflowException:
            if self._look()[0] == owner:
                raise
            return None
        return aside
