"""The Prefect and MLflow UIs, in a real browser. Screenshots go to the test's temporary folder."""

import json
import re
import shutil
import signal
import sqlite3
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import Page, expect

from clickmill.operations.environment import prefect_database
from clickmill.storage.workspace import Workspace
from tests.browser import browser_page
from tests.commands import PROGRAMS, User, eventually, finish
from tests.servers import Up, alive, answers, descendants, up

RECIPE = """
name = "clicks"
data.paths = ["day_0.tsv"]
launch.max_restarts = 0
schedule = { cron = "30 2 1 1 *", quiet_minutes = 0 }
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory: pytest.TempPathFactory, clicks: Path) -> User:
    user = User(tmp_path_factory.mktemp("ui"))
    shutil.copy(clicks, user.folder / "day_0.tsv")
    (user.folder / "clicks.toml").write_text(RECIPE)
    return user


@pytest.fixture(scope="module")
def earlier(user: User) -> dict:
    return user.json("run", "clicks.toml", "--until", "features")


@pytest.fixture(scope="module")
def servers(user: User, earlier: dict) -> Iterator[Up]:
    with up(user, "clicks.toml") as running:
        yield running


@pytest.fixture
def page(servers: Up) -> Iterator[Page]:
    with browser_page() as opened:
        yield opened


def open_form(page: Page, link: str) -> None:
    page.goto(link)
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Custom run").click()
    expect(page.get_by_text("Passes over the training rows. The recipe has 1.")).to_be_visible()


def custom_run(page: Page, servers: Up, user: User, epochs: int, promote: bool = False) -> str:
    open_form(page, servers.links["Recipe clicks"])
    page.get_by_role("textbox").first.fill("more-epochs")
    if promote:
        page.get_by_label("promote").click()
    page.screenshot(path=user.folder / "custom-run.png")
    page.get_by_role("spinbutton", name="train.epochs").fill(str(epochs))
    page.get_by_role("textbox", name="other").fill("seed=7\nmodel.top_layers = [32, 16]")
    submitted = []
    page.on("request", lambda sent: "create_flow_run" in sent.url and submitted.append(sent))

    def submit() -> list:
        # The form has been seen to drop a click that closely follows an edit.
        page.wait_for_timeout(3000)
        if not submitted:
            page.get_by_role("button", name="Submit").click()
        return submitted

    (request,) = eventually(submit, seconds=120)
    assert request.response().ok, request.response().text()
    created = request.response().json()
    assert created["parameters"]["settings"]["train.epochs"] == epochs
    page.goto("about:blank")
    return created["id"]


def open_flow_run(page: Page, servers: Up, flow_run_id: str) -> None:
    page.goto(f"{servers.address('Prefect')}/v2/runs/flow-run/{flow_run_id}")


def choose(page: Page, action: str) -> None:
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=action).click()


def mlflow_runs(user: User, flow_run_id: str) -> list:
    return user.mlflow.search_runs(["1"], f"tags.`clickmill.flow_run_id` = '{flow_run_id}'")


def assert_log_ends_with(servers: Up, flow_run_id: str, cause: str) -> None:
    def is_complete() -> bool:
        only_servers = len(alive(descendants(servers.process))) == 2
        return only_servers and cause in servers.logs(flow_run_id)

    eventually(is_complete, every=1)
    log = servers.logs(flow_run_id)
    assert cause in log.splitlines()[-1]
    assert "Traceback" not in log


def test_earlier_runs_show_up(servers: Up, user: User, earlier: dict) -> None:
    assert servers.api(f"flow_runs/{earlier['flow_run_id']}")["state_name"] == "Completed"
    tasks = servers.api("task_runs/filter", {})
    assert {"features", "close_record"} <= {task["name"].rpartition("-")[0] for task in tasks}
    assert {task["state_name"] for task in tasks} == {"Completed"}
    mlflow = servers.address("MLflow")
    tags = user.mlflow.get_run(earlier["mlflow_run_id"]).data.tags
    assert tags["clickmill.flow_run_url"].startswith(servers.address("Prefect"))
    assert answers(f"{mlflow}/api/2.0/mlflow/runs/get?run_id={earlier['mlflow_run_id']}")


def test_a_failed_custom_run_is_retried_and_leads_to_its_artifacts(
    page: Page, servers: Up, user: User
) -> None:
    flow_run = custom_run(page, servers, user, epochs=2, promote=True)
    for worker in eventually(user.workers, every=0.2):
        worker.kill()
    failed = servers.ended(flow_run)
    assert failed["state_name"] == "Failed"
    assert failed["parameters"]["promote"] is True
    assert [run.info.status for run in mlflow_runs(user, flow_run)] == ["FAILED"]
    (event,) = eventually(lambda: servers.events("clickmill.run.failed"), seconds=60)
    for text in (event["payload"]["message"], failed["state"]["message"]):
        assert re.search("Training failed .* Choose Retry to resume", text)
    assert_log_ends_with(servers, flow_run, "Choose Retry to resume")

    open_flow_run(page, servers, flow_run)
    choose(page, "Retry")
    page.get_by_role("alertdialog").get_by_role("button", name="Retry").click()
    eventually(lambda: servers.api(f"flow_runs/{flow_run}")["state_name"] != "Failed", seconds=60)
    page.goto("about:blank")
    ended = servers.ended(flow_run, tries=2)
    assert ended["state"]["message"].startswith("models:/clicks/1: promoted to champion")
    assert ended["name"] == "more-epochs"
    (run,) = mlflow_runs(user, flow_run)
    assert (run.info.status, run.data.params["train.epochs"]) == ("FINISHED", "2")
    assert (run.data.params["seed"], run.data.params["model.top_layers"]) == ("7", "[32, 16]")
    assert run.info.run_name == "more-epochs"
    assert "train_loss" in servers.logs(flow_run)

    open_flow_run(page, servers, flow_run)
    expect(page.get_by_text("MLflow run:").first).to_be_visible()
    page.screenshot(path=user.folder / "flow-run.png")
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="summary").click()
    expect(page.get_by_role("cell", name="models:/clicks/1")).to_be_visible()
    page.screenshot(path=user.folder / "summary.png")
    report_link = page.get_by_role("link", name="Open the report").get_attribute("href")
    page.get_by_role("link", name="Open the run in MLflow").click()

    back = page.get_by_role("link", name="Open the flow run in Prefect")
    expect(back).to_have_attribute("href", re.compile(f"/v2/runs/flow-run/{flow_run}$"))
    page.screenshot(path=user.folder / "mlflow-run.png")
    page.goto(report_link)
    report = page.frame_locator("iframe").first
    expect(report.get_by_text("Against logistic regression")).to_be_in_viewport()
    assert report.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
    expect(report.locator("svg")).to_have_count(4)
    page.screenshot(path=user.folder / "report.png")
    page.get_by_text("checkpoint", exact=True).click()
    page.get_by_text("checkpoint.json", exact=True).click()
    expect(page.get_by_text("format_version").first).to_be_visible()
    page.screenshot(path=user.folder / "checkpoint.png")


def test_the_printed_links_lead_to_the_runs_and_the_versions(
    page: Page, servers: Up, user: User
) -> None:
    page.goto(servers.links["MLflow"])
    expect(page.get_by_role("grid").get_by_text(re.compile("^train")).first).to_be_visible()
    expect(page.get_by_role("grid").get_by_text("v1").first).to_be_attached()
    page.screenshot(path=user.folder / "mlflow-runs.png")
    page.goto(servers.links["Models"])
    page.get_by_role("button", name="Try it now").click()  # MLflow greets each new browser.
    page.get_by_role("link", name="Version 1").first.click()
    expect(page.get_by_text("Champion since").first).to_be_visible()
    page.screenshot(path=user.folder / "version.png")
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open the report").click()
    expect(opened.value.frame_locator("iframe").first.get_by_text("Decision.")).to_be_visible()
    opened.value.close()


@pytest.mark.parametrize("kind", ["Recipe", "Backfill", "Sweep"])
def test_a_form_fits_in_two_screens(page: Page, servers: Up, user: User, kind: str) -> None:
    open_form(page, servers.links[f"{kind} clicks"])
    submit = page.get_by_role("button", name="Submit").bounding_box()
    assert submit["y"] + submit["height"] <= 1600
    assert not re.search("launch|schedule|retention|import_path", page.inner_text("form"), re.I)
    page.screenshot(path=user.folder / f"{kind.lower()}-form.png")


def test_a_schedule_that_was_edited_runs_the_deployed_recipe(
    page: Page, servers: Up, user: User
) -> None:
    path = servers.deployment("Recipe clicks")
    page.goto(servers.links["Recipe clicks"])
    page.get_by_role("button", name="Open menu").last.click()
    page.get_by_role("menuitem", name="Edit").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("textbox").first).to_have_value("30 2 1 1 *")
    dialog.get_by_role("textbox").first.fill("* * * * *")
    dialog.get_by_role("textbox", name="other").fill("seed=7\nmodel.top_layers=[32, 16]")
    dialog.get_by_role("spinbutton", name="train.epochs").fill("2")
    page.screenshot(path=user.folder / "schedule.png")
    dialog.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Every minute")).to_be_visible()
    page.goto("about:blank")

    night = servers.ended(servers.next_night("Recipe clicks"))
    (schedule,) = servers.api(path)["schedules"]
    servers.api(f"{path}/schedules/{schedule['id']}", {"active": False}, "PATCH")
    assert night["state_type"] == "COMPLETED", night["state"]["message"]
    assert re.fullmatch(r"clicks \d{4}-\d\d-\d\d", night["name"])
    # The champion has the recipe's files and these settings, and no others.
    assert night["state_name"] == "NothingNew"
    assert user.mlflow.get_experiment_by_name("criteo") is None


def test_a_refused_form_is_one_message_and_an_event(servers: Up) -> None:
    forms = {
        "train: decay_start and decay_steps go together; set both or neither": (
            "Sweep",
            {"recipe": {"train": {"decay_start": 5}}},
        ),
        "from_day is missing. Give a day, such as 2030-02-01.": ("Backfill", {}),
        "there is no parameter 'epochs'": ("Recipe", {"epochs": 2}),
    }
    started = {
        cause: servers.start(f"{kind} clicks", form) for cause, (kind, form) in forms.items()
    }

    def announced() -> dict | None:
        found = {e["payload"]["flow_run_id"]: e for e in servers.events("clickmill.run.failed")}
        return found if found.keys() >= {*started.values()} else None

    events = eventually(announced, every=1)
    for cause, flow_run in started.items():
        assert cause in servers.ended(flow_run, tries=0)["state"]["message"]
        assert cause in events[flow_run]["payload"]["message"]
        assert events[flow_run]["resource"]["prefect.resource.id"] == "clickmill.model.clicks"
        assert_log_ends_with(servers, flow_run, cause)


@pytest.mark.long
def test_another_machine_needs_only_the_tracking_uri(
    servers: Up, user: User, tmp_path: Path
) -> None:
    """The other machine is a mount namespace in which the work folder is empty."""
    hide = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', user.workdir]
    if not shutil.which("unshare") or subprocess.run([*hide, "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    user.run("run", "clicks.toml", "--set", "train.epochs=2")
    other = User(tmp_path, {"MLFLOW_TRACKING_URI": servers.address("MLflow")})

    def clickmill(*words: str) -> dict:
        command = [*hide, PROGRAMS / "clickmill", *words, "--json"]
        return json.loads(subprocess.check_output(command, cwd=other.folder, env=other.env))

    assert clickmill("show", "clicks")["recipe"]["train"]["epochs"] == 2
    for kind, file in (("export", "model.pt"), ("checkpoint", "checkpoint.json")):
        (original,) = user.workdir.glob(f"mlartifacts/**/{file}")
        fetched = Path(clickmill("fetch", "clicks@champion", kind)["path"])
        assert (fetched / file).read_bytes() == original.read_bytes()
        assert len(list(fetched.rglob("*"))) == len(list(original.parent.rglob("*")))
    assert not other.workdir.exists()


@pytest.mark.long
def test_cancel_stops_the_workers_and_kills_the_mlflow_run(
    page: Page, servers: Up, user: User
) -> None:
    flow_run = custom_run(page, servers, user, epochs=5000)
    eventually(lambda: "train_loss" in servers.logs(flow_run), every=1)
    open_flow_run(page, servers, flow_run)
    choose(page, "Cancel")
    workers: list[psutil.Process] = user.workers()
    assert workers
    page.get_by_role("alertdialog").get_by_role("button", name="Cancel Flow Run").click()

    eventually(lambda: not alive(workers) and not user.workers(), seconds=10, every=0.2)
    assert servers.ended(flow_run)["state_name"] == "Cancelled"
    eventually(lambda: mlflow_runs(user, flow_run)[0].info.status == "KILLED", seconds=60)
    assert "Crash" not in servers.logs(flow_run)


def test_submit_waits_for_a_busy_database(servers: Up, user: User) -> None:
    """A browser, unlike Prefect's Python client, asks only once."""
    deployment = servers.links["Recipe clicks"].rpartition("/")[2]
    draft = {"state": {"type": "PENDING"}}
    file, _ = prefect_database(Workspace(user.workdir))
    with closing(sqlite3.connect(file, timeout=60)) as writer, ThreadPoolExecutor(1) as browser:
        writer.execute("BEGIN IMMEDIATE")
        reply = browser.submit(servers.api, f"deployments/{deployment}/create_flow_run", draft)
        assert not wait([reply], timeout=2).done, reply.result()
        writer.rollback()
        assert reply.result()["parameters"]["recipe"]["name"] == "clicks"
    assert [run["state_type"] for run in servers.flow_runs()].count("PENDING") == 1


def test_ctrl_c_stops_everything(servers: Up) -> None:
    family = descendants(servers.process)
    assert len(family) >= 2
    servers.process.send_signal(signal.SIGINT)
    finish(servers.process)
    assert alive(family) == []
