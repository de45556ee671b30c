"""A model that goes on from yesterday's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
from prefect import flow_engine, get_client
from prefect.states import Pending

from clickmill.core.errors import UserError
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.registry import series
from clickmill.operations.registry.aliases import promote
from clickmill_cli import servers
from flows.pipeline import pipeline
from tests.commands import User, eventually
from tests.servers import Up

SETTINGS = ("train.warm_start=models:/criteo@champion", "schedule.min_champion_auc=0.99")


def retry(flow_run_id: str) -> dict:
    """As a worker does after Retry in the UI."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run_id, Pending(), force=True)
        flow_run = client.read_flow_run(flow_run_id)
    try:
        return flow_engine.run_flow(pipeline, flow_run, flow_run.parameters)
    finally:
        servers.deliver_messages()


def test_daily_warm_starts_survive_a_broken_and_a_corrected_day(
    user: User, prefect: Up, run_flow: Callable[..., dict]
) -> None:
    def deliver(day: int, seed: int = 0, rows: int = 12_000) -> None:
        write_criteo(user.folder / "logs" / f"day_{day}", rows, seed, day)

    def parent(result: dict) -> str | None:
        return user.mlflow.get_run(result["mlflow_run_id"]).data.tags.get("clickmill.warm_start")

    def first_loss(result: dict) -> float:
        return user.mlflow.get_metric_history(result["mlflow_run_id"], "train_loss")[0].value

    def is_logged(result: dict, words: str) -> bool:
        return eventually(lambda: words in prefect.logs(result["flow_run_id"]), seconds=60)

    run = partial(run_flow, user.folder / "logs", *SETTINGS)
    deliver(0)
    first = run(promote=True)
    assert parent(first) is None
    assert is_logged(first, "no champion to start from")

    idle = run(promote=True)
    assert "already learnt every training row" in idle["nothing_new"]
    assert prefect.api(f"flow_runs/{idle['flow_run_id']}")["state_name"] == "NothingNew"

    deliver(1, rows=300)
    with pytest.raises(UserError, match="it has 300 rows"):
        run(promote=True)

    deliver(1)
    second = retry(prefect.flow_runs()[-1]["id"])
    point = series.read(user.mlflow, "criteo")[-1]
    assert (point.version, point.rows) == (1, 12_000)
    assert point.auc == pytest.approx(first["test"]["auc"], abs=0.05)
    alarm = f"{point.auc:.4f}"
    assert eventually(lambda: alarm in str(prefect.events("clickmill.model.degraded")), seconds=60)
    assert parent(second) == first["mlflow_run_id"]
    assert first_loss(second) < first_loss(first)
    assert second["rows"]["train"] == 24_000 - 4_800 - first["rows"]["train"]
    assert "known to the champion" in Path(second["report"]).read_text()
    promote(user.mlflow, second["model_uri"], "whatever the verdict was")

    deliver(1, seed=1)
    assert parent(run(until="features")) == first["mlflow_run_id"]

    deliver(0, seed=1)
    assert is_logged(run(until="features"), "no unaffected ancestor")
