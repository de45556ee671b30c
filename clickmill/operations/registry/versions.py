"""Registers and looks up model versions in MLflow, and keeps each one's record and alias moves."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry import ModelVersion
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_MODELS
from pydantic import TypeAdapter

from clickmill.core.errors import UserError
from clickmill.formats import upgrade
from clickmill.operations.registry.client import (
    FORMAT,
    VERSION_FORMAT,
    check_format,
    equals,
    every,
    ignoring,
    is_denied,
    tag_equals,
)
from clickmill.operations.registry.lock import Lock, locked

CHAMPION = "champion"
CHALLENGER = "challenger"
EXPORT = "clickmill.export_id"
DECISION = "clickmill.decision"
#: Holds the version's ``Record``. MLflow's table of versions gives every tag a line.
RECORD = "clickmill.record"
#: Read it with ``rollback_reason``.
ROLLED_BACK = "clickmill.rolled_back"
FREED = "clickmill.freed"
#: ``ENDED + alias``, on the model: the version whose alias a user lacked the rights to delete.
ENDED = "clickmill.ended."
#: What a version's tag can hold in MySQL. That is room for some 200 moves.
_MOST_RECORD_BYTES = 65_000


@dataclass(frozen=True)
class Move:
    """One change of the version that an alias names, as the log of moves keeps it."""

    time: float
    alias: str
    #: None when the alias was taken away.
    version: int | None
    previous: int | None
    #: None for a move that was made outside clickmill; ``time`` is then when it was noticed.
    user: str | None
    reason: str
    run_id: str | None = None
    rollback: bool = False


@dataclass(frozen=True)
class Record:
    """What clickmill keeps about a version. It changes only under the model's lock."""

    #: When its newest input file was changed, in Unix seconds.
    data_time: float
    #: The earlier version that this one has not clearly beaten, and that its successors must meet.
    best: int | None = None
    #: The moves that gave it an alias, or took one away for good.
    moves: tuple[Move, ...] = ()
    #: A move to it that was begun and not logged. It was made if the alias names this version.
    begun: Move | None = None

    def to_json(self) -> str:
        """The tag's value. The oldest moves are left out if it would be too long."""
        fields = asdict(self)
        while len((text := json.dumps(fields, ensure_ascii=False)).encode()) > _MOST_RECORD_BYTES:
            fields["moves"] = fields["moves"][1:]
        return text


_RECORDS = TypeAdapter(Record)


def list_versions(client: MlflowClient, name: str, *filters: str) -> list[ModelVersion]:
    """A model's versions, oldest first."""
    found = every(client.search_model_versions, " and ".join([equals("name", name), *filters]))
    return sorted(found, key=lambda version: int(version.version))


def get_version(client: MlflowClient, name: str, number: int) -> ModelVersion:
    """A model's version. Raises ``UserError`` if there is none of that number."""
    with ignoring("DOES_NOT_EXIST"):
        return client.get_model_version(name, str(number))
    raise UserError(f"There is no version {number} of {name}. `clickmill runs` lists them.")


def best_before(client: MlflowClient, name: str, number: int) -> int:
    """The best version up to this one, which a successor must also keep up with."""
    return record_of(get_version(client, name, number)).best or number


def aliases(client: MlflowClient, name: str) -> dict[str, int]:
    """The version that each alias of a model names now."""
    with ignoring("DOES_NOT_EXIST"):
        model = client.get_registered_model(name)
        held = model.aliases.items()
        return {a: int(v) for a, v in held if model.tags.get(ENDED + a) != str(v)}
    return {}


def register(
    client: MlflowClient, name: str, export_id: str, held_by: str, data_time: float, run_id: str
) -> ModelVersion:
    """The version of the export that the run ``held_by`` holds, created unless it exists.

    A new version belongs to ``run_id``, because the holder may have been killed or have failed.
    """
    source = f"runs:/{held_by}/export"
    with locked(client, name) as lock:
        for version in list_versions(client, name, tag_equals(EXPORT, export_id)):
            if FREED not in version.tags and version.source == source:
                return version
        tags = {FORMAT: str(VERSION_FORMAT), EXPORT: export_id, RECORD: Record(data_time).to_json()}
        # The table of runs fills its Models column only for a run with this tag.
        logged = {"run_id": run_id, "artifact_path": "export", "flavors": {"python_function": {}}}
        logged["utc_time_created"] = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
        client.set_tag(run_id, MLFLOW_LOGGED_MODELS, json.dumps([logged]))
        lock.renew()
        return client.create_model_version(name, source, run_id, tags)


def record_of(version: ModelVersion) -> Record:
    """A version's record. Raises ``UserError`` if it is damaged, or of a later format."""
    what = f"Version {version.version} of {version.name}"
    if FORMAT in version.tags:
        check_format(version.tags, what, VERSION_FORMAT)
    try:
        return _RECORDS.validate_json(upgrade.version_tags(version.tags)[RECORD])
    except (ValueError, TypeError, KeyError):
        raise UserError(
            f"{what} has a damaged tag {RECORD}. Undo the edit in MLflow, or empty the tag, "
            "which loses that version's log of alias moves: rollbacks will step over it."
        ) from None


def change_record(lock: Lock, number: int, **fields: Any) -> None:
    """Set fields of a version's record, and bring its other tags to the present format."""
    version = get_version(lock.client, lock.name, number)
    record = replace(record_of(version), **fields)
    tags = {**upgrade.version_tags(version.tags), RECORD: record.to_json()}
    if FORMAT in tags:
        tags[FORMAT] = str(VERSION_FORMAT)
    for key, value in tags.items():
        if value != version.tags.get(key):
            lock.client.set_model_version_tag(lock.name, str(number), key, value)
    for key in version.tags.keys() - tags.keys():
        remove_tag(lock, version, key)


def set_decision(client: MlflowClient, name: str, number: int, decision: str) -> None:
    """Store the latest decision about a version."""
    client.set_model_version_tag(name, str(number), DECISION, decision)


def remove_tag(lock: Lock, version: ModelVersion, key: str) -> None:
    """Delete a version's tag. That needs MANAGE rights, so for other users it is emptied."""
    if version.tags.get(key):
        try:
            lock.client.delete_model_version_tag(lock.name, str(version.version), key)
        except MlflowException as error:
            if not is_denied(error):
                raise
            lock.client.set_model_version_tag(lock.name, str(version.version), key, "")


def rollback_reason(version: ModelVersion) -> str | None:
    """Why a version was rolled back. None if it was not, or has been the champion again since."""
    if CHAMPION in version.aliases:
        return None
    return upgrade.version_tags(version.tags).get(ROLLED_BACK) or None


def history(client: MlflowClient, name: str, alias: str | None = None) -> list[Move]:
    """The logged moves of one alias or of all, oldest first."""
    moves = moves_of(list_versions(client, name), aliases(client, name))
    return [move for move in moves if alias in (None, move.alias)]


def moves_of(known: Iterable[ModelVersion], held: Mapping[str, int]) -> list[Move]:
    """The moves in these versions' records, oldest first. ``held`` is as ``aliases`` gives it."""
    moves: list[Move] = []
    for record in map(record_of, known):
        moves += record.moves
        if record.begun and held.get(record.begun.alias) == record.begun.version:
            moves.append(record.begun)
    return sorted(moves, key=lambda move: move.time)
