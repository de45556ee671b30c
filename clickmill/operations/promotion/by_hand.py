"""Moving the champion by hand: ``promote`` and ``rollback``."""

from mlflow import MlflowClient

from clickmill.core.errors import UserError
from clickmill.operations.registry import aliases, references, runs, versions
from clickmill.operations.registry.aliases import CHAMPION, Move
from clickmill.operations.registry.lock import locked
from clickmill.operations.registry.pages import record_decision


def promote(client: MlflowClient, reference: str, reason: str) -> tuple[str, Move | None]:
    """Make a version the champion. Returns the model's name, and the move if one was needed."""
    target = references.resolve(client, reference, default_alias=aliases.CHALLENGER)
    name = client.get_experiment(target.run.info.experiment_id).name
    number = target.number or int(target.run.data.tags.get(runs.VERSION, 0))
    if not number:
        raise UserError(f"Run {target.run_id} registered no version, so there is none to promote.")
    with locked(client, name) as lock:
        if versions.aliases(client, name).get(CHAMPION) == number:
            return name, None
        _check_servable(client, name, number)
        move = aliases.set_champion(lock, number, reason)
        record_decision(client, name, number, f"promoted to champion by {move.user}: {move.reason}")
    return name, move


def rollback(client: MlflowClient, name: str, reason: str) -> Move:
    """Restore the previous champion, and bar the current one from automatic promotion."""
    references.newest_version(client, name)  # Locking would create an unknown model.
    with locked(client, name) as lock:
        if len(champions := aliases.succession(client, name)) < 2:
            raise UserError(f"{name} has no earlier champion to go back to.")
        *_, former, current = champions
        _check_servable(client, name, former)
        lock.renew()
        # The tag comes first, so that no crash can leave the version open to promotion.
        client.set_model_version_tag(name, str(current), versions.ROLLED_BACK, reason[:2000])
        move = aliases.set_champion(lock, former, reason, rollback=True)
        record_decision(client, name, current, f"rolled back by {move.user}: {move.reason}")
    return move


def _check_servable(client: MlflowClient, name: str, number: int) -> None:
    if versions.FREED in versions.get_version(client, name, number).tags:
        raise UserError(
            f"The files of version {number} of {name} were freed by `clickmill gc`, so it cannot "
            "serve. Choose another version for `clickmill promote`."
        )
