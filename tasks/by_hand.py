"""Moving the champion by hand: promote and rollback."""

from mlflow import MlflowClient

from clickmill.errors import UserError
from clickmill.tracking import aliases, references, registry, runs
from clickmill.tracking.aliases import CHAMPION, Move


def promote(client: MlflowClient, reference: str, reason: str) -> tuple[str, Move | None]:
    """Returns the model's name, and no move if the version is the champion already."""
    target = references.resolve(client, reference, default_alias=aliases.CHALLENGER)
    name = client.get_experiment(target.run.info.experiment_id).name
    number = target.version.version if target.version else target.run.data.tags.get(runs.VERSION)
    if number is None:
        raise UserError(f"Run {target.run_id} registered no version, so there is none to promote.")
    with registry.locked(client, name):
        if registry.aliases(client, name).get(CHAMPION) == int(number):
            return name, None
        _check_servable(client, name, int(number))
        move = aliases.crown(client, name, int(number), reason)
        decision = f"promoted to champion by {move.user}: {move.reason}"
        client.set_model_version_tag(name, str(number), registry.DECISION, decision)
    return name, move


def rollback(client: MlflowClient, name: str, reason: str) -> Move:
    if not registry.versions(client, name):
        raise UserError(f"There is no registered model {name}. `clickmill runs` lists them.")
    with registry.locked(client, name):
        line = aliases.succession(client, name)
        if len(line) < 2:
            raise UserError(f"{name} has no earlier champion to go back to.")
        *_, former, current = line
        _check_servable(client, name, former)
        # First, so that no crash can leave the version free to come back by itself.
        client.set_model_version_tag(name, str(current), registry.ROLLED_BACK, reason[:2000])
        move = aliases.crown(client, name, former, reason, rollback=True)
        decision = f"rolled back by {move.user}: {move.reason}"
        client.set_model_version_tag(name, str(current), registry.DECISION, decision)
    return move


def _check_servable(client: MlflowClient, name: str, number: int) -> None:
    if registry.FREED in registry.get_version(client, name, number).tags:
        raise UserError(
            f"The files of version {number} of {name} were freed by `clickmill gc`, so it cannot "
            "serve. Choose another version for `clickmill promote`."
        )
