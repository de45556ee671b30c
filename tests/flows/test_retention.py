"""Retention in real runs: Prefect's history, and the size of the work folder."""

import json
import os
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate, LogCreate
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Completed, Failed, Running, Scheduled

from clickmill.core.errors import UserError
from clickmill.operations.history import Expiry
from clickmill.storage.workspace import Journal, Workspace, journals
from flows.pipeline import pipeline
from tasks import prefect_history
from tasks.retention import free_history
from tests.commands import User, eventually
from tests.flows.in_process import as_scheduled
from tests.nights import CHAIN, TIMED, deliver, name_of, shop_day
from tests.servers import free_port

MLFLOW_S_RECORDS = {"mlflow.db", "mlartifacts", "backups"}
LONG_AGO = datetime.now(UTC) - timedelta(days=20)


def options(*settings):
    return [word for each in (*TIMED, *CHAIN, *settings) for word in ("--set", each)]


def size(user):
    """The work folder's bytes on the disk, with those of folders, apart from MLflow's records."""
    parts = [each for each in user.workdir.iterdir() if each.name not in MLFLOW_S_RECORDS]
    return sum(512 * path.stat().st_blocks for part in parts for path in (part, *part.rglob("*")))


def query(user, text):
    with closing(sqlite3.connect(user.workdir / "prefect" / "prefect.db")) as database:
        return [row[0] for row in database.execute(text)]


@pytest.fixture
def client(prefect):
    api = f"{prefect.address('Prefect')}/api"
    with temporary_settings({PREFECT_API_URL: api}), get_client(sync_client=True) as client:
        yield client


def flow_run(client, state, deployment=None, folder=None, name="ctr", when=LONG_AGO):
    """A flow run with a log and an artifact, and with a journal if it has a work folder."""
    due = Scheduled(scheduled_time=when, timestamp=when - timedelta(seconds=1))
    if deployment:
        run = client.create_flow_run_from_deployment(deployment, state=due)
    else:
        run = client.create_flow_run(pipeline, state=due)
    client.set_flow_run_state(run.id, state(timestamp=when), force=True)
    log = LogCreate(name="flow", level=20, message="hello", timestamp=when, flow_run_id=run.id)
    client.create_logs([log])
    client.create_artifact(ArtifactCreate(type="markdown", data="summary", flow_run_id=run.id))
    if folder:
        Journal(folder, str(run.id)).write(name=name, state="finished")
    return str(run.id)


def test_on_a_shared_server_only_the_model_s_own_ended_runs_go(
    client, prefect, tmp_path, monkeypatch
):
    def left(*ids):
        found = prefect.api("flow_runs/filter", {"flow_runs": {"id": {"any_": ids}}})
        return {run["id"] for run in found}

    monkeypatch.setattr(prefect_history, "_PAGE", 2)
    ours, theirs = Workspace(tmp_path / "ours"), Workspace(tmp_path / "theirs")
    flow = client.create_flow(pipeline)
    nightly, other = (client.create_deployment(flow, str(uuid4())) for _ in range(2))
    old = {
        flow_run(client, Completed, nightly, ours),
        flow_run(client, Failed, folder=ours),
        # These found nothing new, or never started, and so have no journal.
        *(flow_run(client, state, nightly) for state in (Completed, Completed, Cancelled)),
    }
    retry = flow_run(client, Running, nightly, ours)
    other_model = flow_run(client, Completed, other, ours, name="other")
    kept = {
        flow_run(client, Completed, folder=theirs),
        flow_run(client, Completed, other),
        flow_run(client, Scheduled, nightly),
        flow_run(client, Completed, nightly, when=datetime.now(UTC) + timedelta(hours=1)),
        *(retry, other_model),
    }
    (ours.runs / "notes").mkdir()

    planned = free_history(Expiry(ours, "ctr", time.time(), dry_run=True), pytest.fail, ())
    assert left(*old, *kept) == old | kept
    assert free_history(Expiry(ours, "ctr", time.time()), pytest.fail, ()) == planned

    assert left(*old, *kept) == kept
    assert sorted(item.what for item in planned) == 5 * ["Prefect run"] + 2 * ["journal"]
    assert {each.flow_run_id for each in journals(ours)} == {retry, other_model, "notes"}
    among = {"artifacts": {"flow_run_id": {"any_": [*old, *kept]}}}
    assert {each["flow_run_id"] for each in prefect.api("artifacts/filter", among)} == kept
    eventually(lambda: not any(map(prefect.logs, old)), seconds=60)
    assert all(map(prefect.logs, kept))


def test_journals_wait_for_a_server_that_is_away(tmp_path):
    workspace, warnings = Workspace(tmp_path), []
    (journal := Journal(workspace, str(uuid4()))).write(name="ctr")
    workspace.logs.mkdir()
    (workspace.logs / "20200101-000000-1.log").write_text("old")
    with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{free_port()}/api"}):
        freed = free_history(Expiry(workspace, "ctr", time.time()), warnings.append, ())
    assert ([item.what for item in freed], journals(workspace)) == (["log"], [journal])
    assert "did not answer" in warnings[0]


def test_a_night_with_nothing_new_frees_history_only_with_retention(user, run_flow):
    (user.workdir / "logs").mkdir()
    (log := user.workdir / "logs" / "20200101-000000-1.log").write_text("old")
    fresh = deliver(user.folder / "logs", 0, shop_day(0))  # Too fresh for a scheduled run.
    with as_scheduled():
        run_flow(fresh, *TIMED)
        assert log.exists()
        run_flow(fresh, *TIMED, "retention.days=0")
    assert not log.exists()


def test_a_run_that_fails_frees_what_is_old_but_not_the_last_day_s_work(user, run_flow):
    def trained(days_ago):
        journal, moment = Journal(Workspace(user.workdir), str(uuid4())), time.time()
        moment -= days_ago * 86_400
        output = journal.store.produce("train", journal.flow_run_id, lambda _: {})
        record = {"format_version": 1, "name": "criteo", "written": moment}
        (journal.folder / "journal.json").write_text(json.dumps(record))
        os.utime(output.path, (moment, moment))
        return output.path

    old, recent = trained(1.5), trained(0.5)
    (broken := user.folder / "day.tsv").write_text("no\tclicks\n")
    for start, stays in (("models:/criteo/1", True), ("models:/criteo@champion", False)):
        with pytest.raises(UserError, match=r"day\.tsv"):
            run_flow(broken, "retention.days=0", f"train.warm_start={start}")
        assert [*map(os.path.exists, (old, recent))] == [stays, True]


def test_gc_frees_a_run_from_the_embedded_prefect_and_from_the_work_folder(user):
    def night(day):
        path = deliver(user.folder / "logs", day, shop_day(day))
        return user.json("run", "--data", path, *options(), "--until", "preprocess")

    def traces(result):
        """The places that know of a run."""
        id = result["flow_run_id"]
        columns = ("flow_run.id", "task_run.flow_run_id", "log.flow_run_id", "events.related")
        columns += ("artifact.flow_run_id", "event_resources.resource_id")
        tables = {
            c for c in columns if id in str(query(user, f"SELECT {c} FROM {c.split('.')[0]}"))
        }
        logs = {"logs" for log in user.workdir.glob("logs/*") if id_of(result) in log.read_text()}
        tags = user.mlflow.get_run(id_of(result)).data.tags
        links = {key for key, value in tags.items() if f"flow-run/{id}" in value}
        return tables | logs | links | {"journal" for _ in user.workdir.glob(f"runs/{id}")}

    def id_of(result):
        return result["mlflow_run_id"]

    first, second = night(0), night(1)
    before = traces(second)
    assert traces(first) >= {"flow_run.id", "log.flow_run_id", "events.related", "logs", "journal"}
    assert traces(first) >= {"clickmill.flow_run_url", "mlflow.note.content"}

    freed = user.json("gc", "--days", 0)["freed"]

    assert traces(first) == set()
    # The newest run keeps its shards, and so all its records but the events.
    assert traces(second) == before - {"events.related", "event_resources.resource_id"}
    kinds = {"preprocess", "parse", "Prefect run", "journal", "digest", "log"}
    assert {item["what"] for item in freed} == kinds
    assert [len(os.listdir(user.workdir / "stages" / s)) for s in ("parse", "digests")] == [1, 2]


@pytest.mark.long
def test_the_work_folder_stops_growing(user):
    """The nights pass within minutes, so none is kept for its age."""
    settings, sizes = options("data.last_days=7", "retention.days=0"), []
    for day in range(30):
        deliver(user.folder / "logs", day, shop_day(day))
        result = user.json("run", "--data", user.folder / "logs", *settings, "--promote")
        sizes.append(size(user))
        print(day + 1, sizes[-1], result["decision"][:30], flush=True)
    assert sizes[29] <= 1.2 * sizes[14]
    assert len(query(user, "SELECT id FROM flow_run")) == len(journals(Workspace(user.workdir))) < 8

    for _ in range(2):
        user.run("rollback", "criteo")
    user.run("predict", "models:/criteo@champion", user.folder / "logs", "--out", "scores.csv")


@pytest.mark.long
def test_a_backfill_stops_growing_and_can_still_be_resumed(tmp_path):
    def backfill(user, nights):
        days = ("--from", name_of(0), "--to", name_of(nights - 1))
        settings = options("data.last_days=7", "retention.days=14")
        return user.json("backfill", "--data", tmp_path / "logs", *days, *settings)["days"]

    for day in range(30):
        deliver(tmp_path / "logs", day, shop_day(day))
    short, long = User(tmp_path / "short"), User(tmp_path / "long")
    backfill(short, 15)
    nights = backfill(long, 30)
    print(size(short), size(long))
    assert size(long) <= 1.2 * size(short)

    again = backfill(long, 30)
    assert again == [night | {"reused": True} for night in nights]
