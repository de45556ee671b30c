"""Moving aliases, in a run or by hand, and the log of every move."""

import json
import time
from dataclasses import asdict, dataclass

from mlflow import MlflowClient, MlflowException

from clickmill.core.errors import UserError
from clickmill.operations.registry import references, runs, versions
from clickmill.operations.registry.client import FORMAT, check_format, is_denied, user
from clickmill.operations.registry.lock import Lock, locked
from clickmill.operations.registry.versions import CHALLENGER, CHAMPION, record_decision

_MOVE = "clickmill.move."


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


def history(client: MlflowClient, name: str, alias: str | None = None) -> list[Move]:
    """The logged moves, oldest first. Each is a tag of the version that it concerns."""
    moves = []
    for version in versions.list_versions(client, name):
        if FORMAT in version.tags:
            check_format(version.tags, f"Version {version.version} of {name}")
        moves += [Move(**json.loads(v)) for k, v in version.tags.items() if k.startswith(_MOVE)]
    return sorted((m for m in moves if alias in (None, m.alias)), key=lambda move: move.time)


def move(
    lock: Lock,
    alias: str,
    version: int | None,
    reason: str,
    run_id: str | None = None,
    rollback: bool = False,
) -> Move:
    """Point an alias of the locked name at a version, or take it away, and log that."""
    client, name = lock.client, lock.name
    previous = versions.aliases(client, name).get(alias)
    earlier = history(client, name, alias)
    # The log's order must not depend on how well the machines' clocks agree.
    now = max([time.time(), *(move.time + 0.002 for move in earlier)])
    lock.renew()
    if previous != (logged := earlier[-1].version if earlier else None) and previous is not None:
        unlogged = Move(now - 0.001, alias, previous, logged, None, "moved outside clickmill")
        _log(client, name, unlogged)
    if version is None:
        try:
            client.delete_registered_model_alias(name, alias)
        except MlflowException as error:
            if not is_denied(error):
                raise
            # Deleting needs MANAGE rights. Without them, a tag hides the alias from us.
            client.set_registered_model_tag(name, versions.ENDED + alias, str(previous))
    else:
        client.set_registered_model_alias(name, alias, str(version))
        client.delete_registered_model_tag(name, versions.ENDED + alias)
    made = Move(now, alias, version, previous, user(), reason[:2000], run_id, rollback)
    _log(client, name, made)
    return made


def set_champion(
    lock: Lock, version: int, reason: str, run_id: str | None = None, rollback: bool = False
) -> Move:
    """Make a version the champion, and take the challenger's alias from it."""
    made = move(lock, CHAMPION, version, reason, run_id, rollback)
    end_challenge(lock, version, run_id)
    return made


def end_challenge(lock: Lock, champion: int, run_id: str | None) -> None:
    """Take the challenger's alias from a version that has become the champion."""
    if versions.aliases(lock.client, lock.name).get(CHALLENGER) == champion:
        move(lock, CHALLENGER, None, "it became the champion", run_id)


def champions(client: MlflowClient, name: str) -> list[int]:
    """The versions that have served, the most recent first."""
    served = [move.version for move in reversed(history(client, name, CHAMPION))]
    current = versions.aliases(client, name).get(CHAMPION)
    return [version for version in dict.fromkeys([current, *served]) if version is not None]


def succession(client: MlflowClient, name: str) -> list[int]:
    """The chain of champions that rollbacks step back through, ending with the present one."""
    line: list[int] = []
    for made in history(client, name, CHAMPION):
        if made.rollback and line[-1:] == [made.previous]:
            line.pop()
        if made.version is not None and line[-1:] != [made.version]:
            line.append(made.version)
    current = versions.aliases(client, name).get(CHAMPION)
    if current is None:
        return []
    return line if line[-1:] == [current] else [*line, current]


def _log(client: MlflowClient, name: str, move: Move) -> None:
    key = f"{_MOVE}{move.alias}.{round(move.time * 1000)}"
    text = json.dumps(asdict(move), ensure_ascii=False)
    client.set_model_version_tag(name, str(move.version or move.previous), key, text)


def promote(client: MlflowClient, reference: str, reason: str) -> tuple[str, Move | None]:
    """Make a version the champion. Returns the model's name, and the move if one was needed."""
    target = references.resolve(client, reference, default_alias=CHALLENGER)
    name = client.get_experiment(target.run.info.experiment_id).name
    number = target.number or int(target.run.data.tags.get(runs.VERSION, 0))
    if not number:
        raise UserError(f"Run {target.run_id} registered no version, so there is none to promote.")
    with locked(client, name) as lock:
        if versions.aliases(client, name).get(CHAMPION) == number:
            return name, None
        _check_servable(client, name, number)
        made = set_champion(lock, number, reason)
        record_decision(client, name, number, f"promoted to champion by {made.user}: {made.reason}")
    return name, made


def rollback(client: MlflowClient, name: str, reason: str) -> Move:
    """Restore the previous champion, and bar the current one from automatic promotion."""
    references.newest_version(client, name)  # Locking would create an unknown model.
    with locked(client, name) as lock:
        if len(champions := succession(client, name)) < 2:
            raise UserError(f"{name} has no earlier champion to go back to.")
        *_, former, current = champions
        _check_servable(client, name, former)
        lock.renew()
        # The tag comes first, so that no crash can leave the version open to promotion.
        client.set_model_version_tag(name, str(current), versions.ROLLED_BACK, reason[:2000])
        made = set_champion(lock, former, reason, rollback=True)
        record_decision(client, name, current, f"rolled back by {made.user}: {made.reason}")
    return made


def _check_servable(client: MlflowClient, name: str, number: int) -> None:
    if versions.FREED in versions.get_version(client, name, number).tags:
        raise UserError(
            f"The files of version {number} of {name} were freed by `clickmill gc`, so it cannot "
            "serve. Choose another version for `clickmill promote`."
        )
