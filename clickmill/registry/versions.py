"""Model versions, and the lock under which a name's versions and aliases change."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry import ModelVersion

from clickmill.core.errors import UserError
from clickmill.registry.client import (
    FORMAT,
    FORMAT_VERSION,
    already_exists,
    equals,
    every,
    is_missing,
    tag_equals,
)

EXPORT = "clickmill.export_id"
REGISTERED_BY = "clickmill.registered_by"
DATA_TIME = "clickmill.data_time"
DECISION = "clickmill.decision"
ROLLED_BACK = "clickmill.rolled_back"
FREED = "clickmill.freed"
#: A holder needs the lock for a few requests, so one that keeps it this long has died.
LOCK_SECONDS = 30


@contextmanager
def locked(client: MlflowClient, name: str) -> Iterator[None]:
    """Hold a name alone, among all machines that use this registry.

    MLflow has no locks, but model names are unique: the lock is an empty model that comes and goes.
    """
    lock = f"{name} (clickmill lock)"
    seen, since = None, time.monotonic()
    while True:
        try:
            client.create_registered_model(lock)
            break
        except MlflowException as error:
            # After a clash MLflow looks the model up, and its holder may have let go by then.
            if not already_exists(error) and not (is_missing(error) and lock in error.message):
                raise
        with _unless_missing():
            created = client.get_registered_model(lock).creation_timestamp
            if created != seen:
                seen, since = created, time.monotonic()
            elif time.monotonic() - since > LOCK_SECONDS:
                client.delete_registered_model(lock)
        time.sleep(0.2)
    try:
        yield
    finally:
        # If MLflow is away, the lock lapses by itself.
        with suppress(MlflowException):
            client.delete_registered_model(lock)


def list_versions(client: MlflowClient, name: str, *filters: str) -> list[ModelVersion]:
    """A model's versions, oldest first."""
    found = every(client.search_model_versions, " and ".join([equals("name", name), *filters]))
    return sorted(found, key=lambda version: int(version.version))


def get_version(client: MlflowClient, name: str, number: int) -> ModelVersion:
    with _unless_missing():
        return client.get_model_version(name, str(number))
    raise UserError(f"There is no version {number} of {name}. `clickmill runs` lists them.")


def aliases(client: MlflowClient, name: str) -> dict[str, int]:
    with _unless_missing():
        return {a: int(v) for a, v in client.get_registered_model(name).aliases.items()}
    return {}


def register(
    client: MlflowClient, name: str, export_id: str, held_by: str, data_time: float, run_id: str
) -> ModelVersion:
    """The version of this export, created unless it exists."""
    source = f"runs:/{held_by}/export"
    with locked(client, name):
        for version in list_versions(client, name, tag_equals(EXPORT, export_id)):
            if FREED not in version.tags and version.run_id == held_by:
                return version
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if not already_exists(error):
                raise
        tags = {
            FORMAT: str(FORMAT_VERSION),
            EXPORT: export_id,
            DATA_TIME: repr(data_time),
            REGISTERED_BY: run_id,
        }
        return client.create_model_version(name, source, held_by, tags)


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if not is_missing(error):
            raise
