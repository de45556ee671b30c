"""MLflow's pages after a rollback, in a real browser, and its records after real kills.

Screenshots go to the tests' temporary folder.
"""

import re
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from playwright.sync_api import expect

from clickmill.core.errors import UserError
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.registry import lock, versions
from clickmill.storage.workspace import Workspace
from clickmill_cli import servers
from tests.browser import browser_page
from tests.commands import User
from tests.flows.in_process import flows_of

REASON = "p99 <b>rose</b> & *stays* @ops :smile: [x](y)"
#: The command, which sends itself a signal after its Nth call of these methods in a registration.
KILLED_COMMAND = """
import itertools, os, sys
from mlflow import MlflowClient
from clickmill_cli import main

number, nth, *methods = sys.argv.pop(1).split()
calls, begun = itertools.count(1), []

def wrap(name, method):
    def call(*args, **options):
        result = method(*args, **options)
        if name == "set_registered_model_tag":
            begun.append(name)
        if begun and name in methods and next(calls) == int(nth):
            os.kill(os.getpid(), int(number))
        return result
    setattr(MlflowClient, name, call)

for name in {*methods, "set_registered_model_tag"}:
    wrap(name, getattr(MlflowClient, name))
main()
"""
WRITES = (
    "set_tag log_batch log_text log_artifact set_terminated create_model_version "
    "set_model_version_tag set_registered_model_alias update_model_version update_registered_model"
)


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("pages"))
    for day in (1, 2):
        write_criteo(user.folder / f"day_2030-01-0{day}.tsv", 12_000, day=day)
    return user


@pytest.fixture(scope="module")
def night(user, prefect):
    """Runs the recipe of a name on the days up to this one. All names share the trained models."""

    def run(name, day, *settings, **choices):
        lenient = "promotion.max_calibration_loss=0.5", "promotion.max_auc_loss=0.1"
        with flows_of(user, prefect) as run_flow:
            data = user.folder / f"day_2030-01-0[1-{day}].tsv"
            return run_flow(data, f"name={name}", *lenient, *settings, **choices)

    return run


def test_every_page_gives_today_s_state_first_after_a_rollback(user, night):
    night("ctr", 1)
    unconsidered, promoting = night("ctr", 2), night("ctr", 2, promote=True)
    assert (unconsidered["promoted"], promoting["promoted"]) == (False, True)
    with pytest.raises(UserError):
        night("ctr", 2, "train.warm_start=models:/absent/1")
    (user.workdir / "logs").mkdir(exist_ok=True)
    listener, settings = (
        servers.listen("127.0.0.1", 0, ""),
        {"CLICKMILL_WORKDIR": str(user.workdir)},
    )
    with servers.running("mlflow", listener, Workspace(user.workdir), settings) as server:
        user.run("rollback", "ctr", "--reason", REASON)
        assert "Rolled back on" in Path(promoting["report"]).read_text()
        server.wait_until_ready()
        with browser_page() as page:
            look_around(page, server.address, user, promoting["mlflow_run_id"])


def look_around(page, address, user, promoting):
    def begins(page, text, shot):
        """The description whose first paragraph begins so, and is seen without scrolling."""
        first = page.locator("p:first-child", has_text=re.compile(f"^{text}"))
        expect(first).to_be_in_viewport()
        page.screenshot(path=user.folder / f"{shot}.png")
        return first.locator("..")

    def follow(page, link):
        expect(page.get_by_role("link", name=link)).to_be_in_viewport()
        with page.expect_popup() as opened:
            page.get_by_role("link", name=link).click()
        return opened.value

    reason = re.escape(REASON)
    rolled_back = rf"Rolled back on .* by \w+: {reason}\. Version 1 took its place"
    restored = rf"Champion again since .* Version 2 was rolled back by \w+: {reason}"
    page.goto(f"{address}/#/models/ctr?workflowType=machine_learning")
    # In each new browser, MLflow opens a panel that takes a quarter of the screen.
    page.locator("button[data-component-id='mlflow.assistant.chat_panel.close']").click()
    model = begins(page, rf"Version 1 serves\. {restored}", "model")
    expect(model).to_contain_text("Last measured: version 1 on 2030-01-02: AUC 0.")
    rows = page.get_by_test_id("model-version-table").get_by_role("row")
    for row, state in ((rows.nth(1), "Rolled back on"), (rows.nth(2), "Champion again")):
        expect(row.get_by_text(re.compile(f"^{state}"))).to_be_in_viewport()
        # Each tag takes 24 px, and a rolled-back version has a fifth.
        assert row.bounding_box()["height"] < 150 + 24 * state.startswith("Rolled")

    page.get_by_role("link", name="Version 1").click()
    begins(page, restored, "restored")
    page.go_back()
    page.get_by_role("link", name="Version 2").click()
    expect(begins(page, rolled_back, "rolled-back")).not_to_contain_text("promoted")

    run = follow(page, "Open its run")
    assert promoting in run.url
    outcome = begins(run, rf"Version 2 today \(open the report\)\. {rolled_back}", "run")
    expect(outcome).to_contain_text("This run's outcome: promoted to champion")
    report = follow(run, "Open the report")
    state = report.frame_locator("iframe").first.locator("p").first
    expect(state).to_have_text(re.compile(rf"^Version 2 today\. {rolled_back}"))
    expect(state).to_be_in_viewport()
    report.screenshot(path=user.folder / "report.png")

    page.goto(re.sub(r"/runs/\w+", "/runs", run.url))
    names = page.get_by_role("grid").get_by_role("link", name=re.compile(" ctr$"))
    expect(names).to_have_count(4)
    assert len({*names.all_inner_texts()}) == 4
    page.screenshot(path=user.folder / "runs.png")
    names.first.click()
    begins(page, "This run failed: train.warm_start = models:/absent/1: There is no", "failed")


def kill_and_run_again(user, prefect, night, name, sent, nth, methods, next_day):
    """Returns False if the command ended before it came to that call."""
    with flows_of(user, prefect):
        words = ["run", "--data", "day_2030-01-01.tsv", "--set", f"name={name}"]
        command = [sys.executable, "-P", "-c", KILLED_COMMAND, f"{sent:d} {nth} {methods}", *words]
        ended = subprocess.run(command, cwd=user.folder, env=user.env, capture_output=True)
    if ended.returncode == 0:
        return False
    assert ended.returncode == -sent or sent != signal.SIGKILL, ended.stderr

    result, client = night(name, next_day, promote=True), user.mlflow
    known = versions.list_versions(client, name)
    assert result["champion"] == len(known)
    for version in known:
        run = client.get_run(version.run_id)
        report = Path(client.download_artifacts(version.run_id, "report.html")).read_text()
        state = "Champion since" if version is known[-1] else "(Replaced by|Never the champion)"
        assert run.info.status == "FINISHED"
        assert re.search(rf"(?s)Version {version.version} today.</b> {state}.*</html>", report)
        assert re.match(rf"(?s){state}.*Open the report.*Rows: ", version.description)
        assert "This run's outcome" in run.data.tags["mlflow.note.content"]
    assert known[-1].tags["clickmill.decision"].startswith("promoted to champion")
    assert all(move.user for move in versions.history(client, name))
    runs = client.search_runs([run.info.experiment_id])
    assert {each.info.status for each in runs} <= {"FINISHED", "KILLED"}
    return True


@pytest.fixture
def short_lock(monkeypatch):
    """The next run does not wait half a minute for the killed one's lock."""
    monkeypatch.setattr(lock, "LOCK_SECONDS", 0.6)


@pytest.mark.usefixtures("short_lock")
@pytest.mark.parametrize(
    ("sent", "method", "next_day"),
    [
        (signal.SIGKILL, "create_model_version", 2),
        (signal.SIGKILL, "set_registered_model_alias", 1),
        pytest.param(signal.SIGTERM, "create_model_version", 2, marks=pytest.mark.long),
    ],
)
def test_the_next_run_completes_a_killed_registration(user, prefect, night, sent, method, next_day):
    name = f"{method}-{sent:d}"
    assert kill_and_run_again(user, prefect, night, name, sent, 1, method, next_day)


@pytest.mark.long
@pytest.mark.usefixtures("short_lock")
def test_a_kill_after_any_write_of_a_registration_is_repaired(user, prefect, night):
    for nth in count(1):
        kill = signal.SIGKILL, nth, WRITES
        if not kill_and_run_again(user, prefect, night, f"write{nth}", *kill, 1 + nth % 2):
            break
    assert nth > 15
