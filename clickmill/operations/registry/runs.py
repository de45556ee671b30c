"""Creates and searches MLflow runs, and logs their parameters, metrics and tags."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID

from clickmill import storage
from clickmill.config import shown_settings
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.urls import is_web
from clickmill.operations.registry.client import FORMAT_TAGS, every, ignoring, tag_equals, user
from clickmill.storage.workspace import Workspace

FLOW_RUN = "clickmill.flow_run_id"
FLOW_RUN_LINK = "clickmill.flow_run_url"
TRIGGER = "clickmill.trigger"
DATA = "clickmill.data_fingerprint"
SETTLED = "clickmill.settled"
VERSION = "clickmill.version"
PARENT = MLFLOW_PARENT_RUN_ID
DECISION = "clickmill.decision"
#: The verdict of the run's findings: "stopped", "held" or "passed".
VERDICT = "clickmill.verdict"
#: On an old run that has nothing left to free, so that retention does not list it again.
SWEPT = "clickmill.swept"
ERROR = "clickmill.error"
#: On a run whose model learnt its held-out rows after they were scored.
METRICS_FROM, BEFORE_CATCH_UP = "clickmill.metrics_from", "before catch-up"
#: ``data.as_of``, in Unix seconds.
AS_OF = "clickmill.as_of"
#: The day of a backfill that the run stands for, and a hash of all that it was made from.
BACKFILL_DAY = "clickmill.backfill_day"
BACKFILL_KEY = "clickmill.backfill_key"
#: The version that the backfill's next night starts from, or 0 if none has passed yet.
BACKFILL_PASSED = "clickmill.backfill_passed"
#: The number of a sweep's trial, or "all" on the sweep's own run.
TRIAL = "clickmill.trial"
#: On a run that holds the champion's series: the number of its points.
SERIES = "clickmill.series"
#: The run that a checkpoint was fetched from, by the setting that named it.
STARTED_FROM = {"resume_from": "clickmill.resume_from", "warm_start": "clickmill.warm_start"}
_LONGEST_VALUE = 5000
#: A run's name holds 250 characters.
_LONGEST_TITLE = 120


def experiment_id(client: MlflowClient, workspace: Workspace, name: str) -> str:
    """The experiment of that name, created if need be."""
    if client.get_experiment_by_name(name) is None:
        # A server chooses the place. With only a file, MLflow would choose the current folder.
        is_file = client.tracking_uri.startswith("sqlite:")
        location = (workspace.artifacts / name).as_uri() if is_file else None
        tags = {"mlflow.experimentKind": "custom_model_development"}
        with ignoring("ALREADY_EXISTS"):
            client.create_experiment(name, location, tags)
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage != "active":
        raise UserError(
            f"The MLflow experiment {name} was deleted. Restore it with `mlflow experiments "
            f"restore -x {experiment.experiment_id}`, or choose another name in the recipe."
        )
    location = experiment.artifact_location
    folder = local_folder(location)
    if is_web(client.tracking_uri) and folder and not folder.parent.is_dir():
        raise UserError(
            f"The MLflow server keeps the artifacts of {name} in {location}, which this machine "
            "cannot reach. Run on the server's machine, or use a server with --serve-artifacts."
        )
    return experiment.experiment_id


def local_folder(uri: str) -> Path | None:
    """The path of an artifact URI, or None if the URI is not a local one."""
    parts = urlsplit(uri)
    return Path(unquote(parts.path)) if parts.scheme in ("", "file") else None


def search(client: MlflowClient, name: str, *filters: str) -> Iterator[Run]:
    """An experiment's runs, newest first."""
    if experiment := client.get_experiment_by_name(name):
        yield from every(client.search_runs, [experiment.experiment_id], " and ".join(filters))


def version_of(run: Run) -> int | None:
    """The number of the version that a run registered, or found registered."""
    return int(run.data.tags.get(VERSION, 0)) or None


def open_run(
    client: MlflowClient,
    workspace: Workspace,
    recipe: Recipe,
    title: str,
    tags: dict[str, str],
    suffix: str = "",
) -> Run:
    """A new MLflow run, or the one that an earlier try of the flow run began on the same files.

    Its name is the title, a number such as " #2" if the name is taken without, and the suffix.
    """
    experiment = experiment_id(client, workspace, recipe.name)
    same = [key for key in (FLOW_RUN, DATA, BACKFILL_KEY, TRIAL) if key in tags]
    run = next(search(client, recipe.name, *(tag_equals(key, tags[key]) for key in same)), None)
    if run is None:
        ours = FORMAT_TAGS | {"mlflow.user": user()}
        with storage.lock(workspace.lock(f"run-names-{recipe.name}")):
            name = _unused_name(
                client, recipe.name, title[:_LONGEST_TITLE], suffix[:_LONGEST_TITLE]
            )
            run = client.create_run(experiment, run_name=name, tags=ours | tags)
    else:
        client.update_run(run.info.run_id, status="RUNNING")
        for outdated in {ERROR, SWEPT, VERDICT} & run.data.tags.keys():
            client.delete_tag(run.info.run_id, outdated)
    log_params(client, run.info.run_id, recipe.model_dump(mode="json", exclude_none=True))
    return run


def _unused_name(client: MlflowClient, experiment: str, title: str, suffix: str) -> str:
    pattern = re.sub(r"[^A-Za-z0-9 .:-]+", "%", title)  # MLflow's filters have no escapes.
    alike = search(client, experiment, f"attributes.run_name LIKE '{pattern}%'")
    taken = {run.info.run_name for run in alike}
    titles = chain([title], (f"{title} #{number}" for number in count(2)))
    return next(each + suffix for each in titles if each + suffix not in taken)


def log_params(client: MlflowClient, run_id: str, values: Mapping[str, Any]) -> None:
    """Log the parameters that the run lacks. MLflow refuses to change one, as a retry might."""
    known = client.get_run(run_id).data.params
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in shown_settings(values)}
    params = [Param(key, text[:_LONGEST_VALUE]) for key, text in texts.items() if key not in known]
    client.log_batch(run_id, params=params)


def log_metrics(
    client: MlflowClient, run_id: str, values: Mapping[str, float | None], step: int = 0
) -> None:
    """Log figures by name, except those that are None."""
    now = int(time.time() * 1000)
    metrics = [Metric(key, value, now, step) for key, value in values.items() if value is not None]
    client.log_batch(run_id, metrics=metrics)


def set_tags(client: MlflowClient, run_id: str, tags: Mapping[str, str]) -> None:
    """Set a run's tags, with values cut to the length that MLflow takes."""
    client.log_batch(run_id, tags=[RunTag(k, v[:_LONGEST_VALUE]) for k, v in tags.items()])
