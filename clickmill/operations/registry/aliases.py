"""Moving aliases, in a run or by hand, and logging every move."""

import time

from mlflow import MlflowClient, MlflowException

from clickmill.core.errors import UserError
from clickmill.operations.registry import pages, references, runs, versions
from clickmill.operations.registry.client import Warn, is_denied, log_warning, user
from clickmill.operations.registry.lock import Lock, locked
from clickmill.operations.registry.versions import CHALLENGER, CHAMPION, Move, history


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
    previous, log = versions.aliases(client, name).get(alias), history(client, name)
    earlier = [move for move in log if move.alias == alias]
    # The log's order must not depend on how well the machines' clocks agree.
    now = max([time.time(), *(move.time + 0.002 for move in earlier)])
    lock.renew()
    for number in {previous, version}:
        if number and (begun := _record(lock, number).begun) and begun in log:
            _log(lock, begun)  # Its process was killed between the move and the log.
    if previous != (logged := earlier[-1].version if earlier else None) and previous is not None:
        unlogged = Move(now - 0.001, alias, previous, logged, None, "moved outside clickmill")
        _log(lock, unlogged)
    made = Move(now, alias, version, previous, user(), reason[:2000], run_id, rollback)
    if version is None:
        try:
            client.delete_registered_model_alias(name, alias)
        except MlflowException as error:
            if not is_denied(error):
                raise
            # Deleting needs MANAGE rights. Without them, a tag hides the alias from us.
            client.set_registered_model_tag(name, versions.ENDED + alias, str(previous))
    else:
        versions.change_record(lock, version, begun=made)
        client.set_registered_model_alias(name, alias, str(version))
        client.delete_registered_model_tag(name, versions.ENDED + alias)
    _log(lock, made)
    return made


def set_champion(
    lock: Lock, version: int, reason: str, run_id: str | None = None, rollback: bool = False
) -> Move:
    """Make a version the champion. It is then neither the challenger nor rolled back."""
    made = move(lock, CHAMPION, version, reason, run_id, rollback)
    champion = versions.get_version(lock.client, lock.name, version)
    versions.remove_tag(lock, champion, versions.ROLLED_BACK)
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


def _record(lock: Lock, number: int) -> versions.Record:
    return versions.record_of(versions.get_version(lock.client, lock.name, number))


def _log(lock: Lock, move: Move) -> None:
    number = move.version or move.previous
    assert number is not None
    versions.change_record(lock, number, moves=(*_record(lock, number).moves, move), begun=None)


def record_decision(lock: Lock, decisions: dict[int, str], warn: Warn = log_warning) -> None:
    """End a change of aliases: store each version's decision, and rewrite the pages."""
    for number, decision in decisions.items():
        versions.set_decision(lock.client, lock.name, number, decision)
    pages.refresh(lock, warn)


def promote(
    client: MlflowClient, reference: str, reason: str, warn: Warn = log_warning
) -> tuple[str, Move | None]:
    """Make a version the champion. Returns the model's name, and the move if one was needed."""
    target = references.resolve(client, reference, default_alias=CHALLENGER)
    name = client.get_experiment(target.run.info.experiment_id).name
    number = target.number or runs.version_of(target.run)
    if not number:
        raise UserError(f"Run {target.run_id} registered no version, so there is none to promote.")
    with locked(client, name) as lock:
        if versions.aliases(client, name).get(CHAMPION) == number:
            pages.refresh(lock, warn)  # The alias may have been moved in MLflow's UI.
            return name, None
        _check_servable(client, name, number)
        made = set_champion(lock, number, reason)
        record_decision(lock, {number: f"promoted to champion by {made.user}: {made.reason}"}, warn)
    return name, made


def rollback(client: MlflowClient, name: str, reason: str, warn: Warn = log_warning) -> Move:
    """Restore the previous champion, and bar the current one from automatic promotion."""
    references.newest_version(client, name)  # Locking would create an unknown model.
    reason = reason.strip()[:2000] or "rolled back by hand"
    with locked(client, name) as lock:
        if len(champions := succession(client, name)) < 2:
            raise UserError(f"{name} has no earlier champion to go back to.")
        *_, former, current = champions
        _check_servable(client, name, former)
        lock.renew()
        # The tag comes first, so that no crash can leave the version open to promotion.
        versions.change_record(lock, current)  # An earlier format gave the tag another meaning.
        client.set_model_version_tag(name, str(current), versions.ROLLED_BACK, reason)
        made = set_champion(lock, former, reason, rollback=True)
        decisions = {
            current: f"rolled back by {made.user}: {reason}",
            former: f"restored when {made.user} rolled back version {current}: {reason}",
        }
        record_decision(lock, decisions, warn)
    return made


def _check_servable(client: MlflowClient, name: str, number: int) -> None:
    if versions.FREED in versions.get_version(client, name, number).tags:
        raise UserError(
            f"The files of version {number} of {name} were freed by `clickmill gc`, so it cannot "
            "serve. Choose another version for `clickmill promote`."
        )
