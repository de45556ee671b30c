"""Moving the champion by hand: ``promote`` and ``rollback``."""

from mlflow import MlflowClient

from clickmill.core.errors import UserError
from clickmill.operations.registry import aliases, references, runs, versions
from clickmill.operations.registry.aliases import CHAMPION, Move
from clickmill.operations.registry.lock import locked
from clickmill.operations.registry.pages import record_decision


def promote(client: MlflowClient, reference: str, reason: str) -> tuple[str, Move | None]:
    """Returns the model's name, and no move if the version is the champion already."""
    target = references.resolve(client, reference, default_alias=aliases.CHALLENGER)
    name = client.get_experiment(target.run.info.experiment_id).name
    number = target.version.version if target.version else target.run.data.tags.get(runs.VERSION)
    if number is None:
        raise UserError(f"Run {target.run_id} registered no version, so there is none to promote.")
    with locked(client, name) as lock:
        if versions.aliases(client, name).get(CHAMPION) == int(number):
            return name, None
        _check_servable(client, name, int(number))
        move = aliases.set_champion(lock, int(number), reason)
        decision = f"promoted to champion by {move.user}: {move.reason}"
        record_decision(client, name, int(number), decision)
    return name, move


def rollback(client: MlflowClient, name: str, reason: str) -> Move:
    """Go back to the champion before this one, and keep this one from returning by itself."""
    if not versions.list_versions(client, name):
        raise UserError(f"There is no registered model {name}. `clickmill runs` lists them.")
    with locked(client, name) as lock:
        line = aliases.succession(client, name)
        if len(line) < 2:
            raise UserError(f"{name} has no earlier champion to go back to.")
        *_, former, current = line
        _check_servable(client, name, former)
        lock.renew()
        # First, so that no crash can leave the version free to come back by itself.
        client.set_model_version_tag(name, str(current), versions.ROLLED_BACK, reason[:2000])
        move = aliases.set_champion(lock, former, reason, rollback=True)
        decision = f"rolled back by {move.user}: {move.reason}"
        record_decision(client, name, current, decision)
    return move


def _check_servable(client: MlflowClient, name: str, number: int) -> None:
    if versions.FREED in versions.get_version(client, name, number).tags:
        raise UserError(
            f"The files of version {number} of {name} were freed by `clickmill gc`, so it cannot "
            "serve. Choose another version for `clickmill promote`."
        )
